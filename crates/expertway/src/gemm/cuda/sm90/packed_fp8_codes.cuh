// How a warp reads 4-bit weights from a stage, and decodes them to FP8. It has two strips of each of its blocks.
#pragma once
#include "gemm/cuda/common/codes.cuh"
#include "quant/packed/fp8_decoder.cuh"

constexpr u32 kFp8Slices = kScaleK / 32;
// A block's first operands of `wgmma`, by slice.
using Fp8Weights = u32[kFp8Slices][4];

// The second strip is `kGap` after the first.
template <class Cfg, u32 kGap = 1>
struct Fp8CodeReader {
    using Decoder = typename Cfg::Decoder;
    static constexpr u32 kBytes = kByteScales<Decoder>, kStripBytes = kStripOutputs * kCodeBytes<Cfg>;
    const PackedParams& packed;
    u32 codes_offset, scales_offset, checked_offset;
    // The block that was fetched last, by strip.
    u32 words[2][kFp8Slices], groups[2][kFp8Slices / Decoder::kGroupSlices];

    // `strip` is the warp's first, and `groups_offset` says where a stage has its scales.
    EW_DEVICE Fp8CodeReader(const GemmParams& p, u32 strip, u32 groups_offset) : packed(p.packed) {
        const u32 lane = lane_index(), checked = strip / 16 * 16 + lane % 16;
        codes_offset = kept(strip * kStripBytes + lane * 8);
        scales_offset =
            kept(groups_offset + strip * kStripScaleBytes<Cfg> + lane / 4 * (kBytes ? kBytes : packed.scale_bytes()));
        if constexpr (kBytes)
            checked_offset = kept(groups_offset + lane / 16 * kHalfScaleBytes<Cfg> + checked * kStripScaleBytes<Cfg>);
    }

    EW_DEVICE u32 codes(u32 stage, u32 block, u32 strip, u32 slice) const {
        return stage + codes_offset + (block * 8 + strip * kGap) * kStripBytes + slice / 2 * kStripBytes / 2 +
               slice % 2 * 4;
    }
    EW_DEVICE u32 scales(u32 stage, u32 block, u32 strip) const {
        return stage + scales_offset + (block * 8 + strip * kGap) * kStripScaleBytes<Cfg>;
    }

    // The float scales of a block's strips, or with an `offset` their zeros.
    EW_DEVICE void load_scales(float (&values)[2], u32 stage, u32 block, u32 offset = 0) const {
        if constexpr (!kBytes) {
#pragma unroll
            for (u32 i = 0; i < 2; ++i) values[i] = Decoder::scale(packed, scales(stage, block, i) + offset);
        }
    }

    // Whether all the scales of a tile of 128 outputs can be folded into their codes. Each of its warps gets the same
    // answer.
    EW_DEVICE bool folds(u32 stage) const {
        if constexpr (kBytes) {
            u32 outside = 0;
#pragma unroll
            for (u32 i = 0; i < kStripOutputs * kBytes; i += 16) {
                const uint4 four = load_shared(stage + checked_offset + i);
                const u32 all[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
                for (u32 word : all) outside |= outside_folding<Decoder>(word);
            }
            return !__any_sync(kAllLanes, outside & kSigns);
        }
        return true;
    }

    EW_DEVICE void fetch(u32 stage, u32 block) {
#pragma unroll
        for (u32 i = 0; i < 2 * kFp8Slices; ++i) {
            const u32 strip = i / kFp8Slices, slice = i % kFp8Slices;
            if (slice % 2 == 0) {
                const uint2 pair = load_shared_pair(codes(stage, block, strip, slice));
                words[strip][slice] = pair.x, words[strip][slice + 1] = pair.y;
            }
            if (slice % Decoder::kGroupSlices == 0) {
                groups[strip][slice / Decoder::kGroupSlices] =
                    Decoder::load_group(packed, scales(stage, block, strip), kHalfScaleBytes<Cfg>, slice);
            }
        }
    }

    EW_DEVICE void decode(Fp8Weights& weights) const {
#pragma unroll
        for (u32 i = 0; i < 2 * kFp8Slices; ++i) {
            const u32 strip = i % 2, slice = i / 2;
            u32 own[2];
            Decoder::decode_word(own, words[strip][slice], groups[strip][slice / Decoder::kGroupSlices], slice);
            weights[slice][strip] = own[0], weights[slice][strip + 2] = own[1];
        }
    }

    // Decodes one `group` of a block's k-block for a slice of its own, and gives what multiplies each strip's sums.
    EW_DEVICE void decode_alone(u32 (&weights)[4], float (&factors)[2], u32 stage, u32 block, u32 group) const {
#pragma unroll
        for (u32 strip = 0; strip < 2; ++strip) {
            const u32 word = load_shared_word(codes(stage, block, strip, group * 2 / kBytes));
            const u32 scale =
                load_shared_byte(scales(stage, block, strip) + group / kBytes * kHalfScaleBytes<Cfg> + group % kBytes);
            u32 own[2];
            factors[strip] = Decoder::decode_alone(own, word, scale, group % (kBytes / 2));
            weights[strip] = own[0], weights[strip + 2] = own[1];
        }
    }
};

// The small-M kernel's reader of 4-bit weights for Hopper's FP8 tensor cores. Its arithmetic is that of
// `packed_fp8_loop.cuh`.
#pragma once
#include "gemm/cuda/small_m/codes.cuh"
#include "gemm/cuda/small_m/fp8_rows.cuh"
#include "quant/packed/fp8_decoder.cuh"

// That of `interleave.cuh`.
struct InterleavedOrder {
    static EW_DEVICE constexpr u32 input(u32 byte) { return byte % 2 * 16 + byte / 2; }
};

template <class Cfg>
struct PackedWgmmaReader : CodeStrips<Cfg>, Fp8Rows<typename Cfg::Element, InterleavedOrder> {
    using Decoder = typename Cfg::Decoder;
    using Weight = typename Decoder::Weight;
    using Strips = CodeStrips<Cfg>;
    using Cast = Fp8Rows<typename Cfg::Element, InterleavedOrder>;
    using Strips::p;
    static constexpr u32 kBytes = kByteScales<Decoder>;
    // By strip: the bytes of each k-block, or a scale and its zero.
    using Scales = u32[kSmallStrips][2];
    struct Weights {
        typename Strips::Words words;
        u32 scales[2];                        // those of strip `lane % 4`
        u32 checked[2][kBytes ? kBytes : 1];  // the bytes of four outputs of the tiled kernel's warpgroup
    };
    const u8* checked;

    // That warpgroup has the outputs of four tiles of this kernel, and folds its scales only if all of them fit.
    EW_DEVICE PackedWgmmaReader(const GemmParams& params, const SmallTile& tile)
        : Strips(params, tile), Cast(params.k) {
        const u32 lane = lane_index(), block = lane / 16, n_tile = tile.n_tile / 4;
        const u32 first = p.epilogue.gating == Gating::kHalves ? block * p.epilogue.width + n_tile * kSliceN
                                                               : (2 * n_tile + block) * kSliceN;
        const u32 strip = min(first + lane % 16 / 2 * kStripOutputs, p.packed.padded_outputs - kStripOutputs);
        checked = p.packed.scales_of(tile.group) + (strip + lane % 2 * 4) * kBytes;
    }

    EW_DEVICE void load_weights(Weights& weights, u32 chunk) const {
        this->load_codes(weights.words, chunk);
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const u32 row = kBytes ? min(2 * chunk + i, p.packed.k_blocks - 1) : chunk * 4 / p.packed.group_halves;
            const u64 offset = u64{row} * p.packed.scale_row_bytes;
            const bool is_zero = !kBytes && i == 1, exists = !is_zero || p.packed.zeros != Zeros::kSymmetric;
            weights.scales[i] =
                exists ? this->load_scale(this->scales + offset + (is_zero ? p.packed.zeros_offset : 0)) : 0;
            if constexpr (kBytes) load_once<kBytes>(weights.checked[i], checked + offset, evict_normal());
        }
    }

    static EW_DEVICE bool folds(const Weights& weights) {
        u32 outside = 0;
        if constexpr (kBytes) {
#pragma unroll
            for (u32 i = 0; i < 2 * kBytes; ++i) outside |= outside_folding<Decoder>(weights.checked[i % 2][i / 2]);
        }
        return !__any_sync(kAllLanes, outside & kSigns);
    }

    // Adds `own` times its rows' scales, and times a `factor` for each strip.
    template <class Factor>
    EW_DEVICE void promote(SmallSums& sums, const SmallSums& own, const Factor& factor) const {
#pragma unroll
        for (u32 i = 0; i < 8; ++i)
            sums[i / 4][i % 4] = fmaf(own[i / 4][i % 4] * this->row_scales[i % 2], factor(i / 2), sums[i / 4][i % 4]);
    }

    template <class Arrived, class UsedRows, class InTurn>
    EW_DEVICE void multiply_in_turn(SmallSums& sums, const Weights& weights, const typename Cast::Rows& rows,
                                    const Arrived& arrived, const UsedRows& used_rows, const InTurn& in_turn) {
        Scales scales;
#pragma unroll
        for (u32 i = 0; i < 2 * kSmallStrips; ++i)
            scales[i / 2][i % 2] = __shfl_sync(kAllLanes, weights.scales[i % 2], i / 2, 4);
        const bool is_folded = folds(weights);
        arrived();
        this->cast(rows);
        SmallSums own;
#pragma unroll
        for (u32 block = 0; block < 2; ++block) {
            Fp8Operands operands;
#pragma unroll
            for (u32 i = 0; i < 2 * kChunkSlices; ++i) {
                const u32 strip = 2 * block + i % 2, slice = i / 2;
                u32 group = scales[strip][slice / 2], codes[2];
                if constexpr (!kBytes) group = Decoder::group_of_zero(p.packed, scales[strip][1]);
                Decoder::decode_word(codes, weights.words[strip][slice / 2][slice % 2], group, slice);
                operands[slice][i % 2] = codes[0], operands[slice][i % 2 + 2] = codes[1];
            }
            this->template multiply_slices<Weight>(own[block], operands);
            if (block == 0) used_rows();
        }
        if constexpr (kBytes) {
            const auto add_folded = [&] {
#pragma unroll
                for (u32 i = 0; i < 8; ++i)
                    sums[i / 4][i % 4] = fmaf(own[i / 4][i % 4], this->row_scales[i % 2], sums[i / 4][i % 4]);
            };
            if (__syncthreads_and(is_folded)) return in_turn(add_folded);
            SmallSums alone[2 * kBytes];
            float factors[2 * kBytes][kSmallStrips];
            multiply_groups(alone, factors, weights.words, scales);
            in_turn([&] {
                if (is_folded) return add_folded();
#pragma unroll 1
                for (u32 group = 0; group < 2 * kBytes; ++group)
                    promote(sums, alone[group], [&](u32 strip) { return factors[group][strip]; });
            });
        } else {
            // A float zero multiplies the sum of a row's inputs, which weights of 1 give.
            const bool adds_zeros = p.packed.zeros == Zeros::kFloat;
            SmallSums inputs = {};
            if (adds_zeros) {
                Fp8Operands ones;
#pragma unroll
                for (u32 i = 0; i < 4 * kChunkSlices; ++i) ones[i / 4][i % 4] = kEachByte;
                this->template multiply_slices<Weight>(inputs[0], ones);
#pragma unroll
                for (u32 i = 0; i < 4; ++i) inputs[1][i] = inputs[0][i];
            }
            in_turn([&] {
                promote(sums, own, [&](u32 strip) { return p.packed.widen(scales[strip][0]); });
                if (adds_zeros) promote(sums, inputs, [&](u32 strip) { return p.packed.widen(scales[strip][1]); });
            });
        }
    }

    // Multiplies each group by itself, which is right for any scales.
    EW_DEVICE void multiply_groups(SmallSums* sums, float (*factors)[kSmallStrips], const typename Strips::Words& words,
                                   const Scales& scales) const {
#pragma unroll
        for (u32 i = 0; i < 4 * kBytes; ++i) {
            const u32 group = i / 2, block = i % 2, slice = group * 2 / kBytes;
            u32 operands[1][4];
#pragma unroll
            for (u32 strip = 2 * block; strip < 2 * block + 2; ++strip) {
                const u32 scale = scales[strip][group / kBytes] >> group % kBytes * 8 & 0xff;
                u32 codes[2];
                factors[group][strip] =
                    Decoder::decode_alone(codes, words[strip][slice / 2][slice % 2], scale, group % (kBytes / 2));
                operands[0][strip % 2] = codes[0], operands[0][strip % 2 + 2] = codes[1];
            }
            this->template multiply_slices<Weight>(sums[group][block], operands, slice);
        }
    }
};

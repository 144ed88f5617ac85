// The sm90 kernel's main loop for 4-bit weights and FP8 rows. The weights are decoded to FP8 in registers.
//
// A warpgroup takes its two blocks of 64 outputs in turn. A block's sums over a k-block start from zero, and are then
// promoted as in `fp8_loop.cuh`. The next block is decoded while this one is multiplied.
#pragma once
#include "gemm/cuda/common/codes.cuh"
#include "gemm/cuda/sm90/fp8_loop.cuh"
#include "quant/packed/fp8_decoder.cuh"

constexpr u32 kFp8Slices = kScaleK / 32;
// A block's first operands of `wgmma`, by slice.
using Fp8Weights = u32[kFp8Slices][4];

// A warp's two strips of each block, in any stage.
template <class Cfg>
struct Fp8CodeReader {
    using Decoder = typename Cfg::Decoder;
    static constexpr u32 kBytes = kByteScales<Decoder>, kStripBytes = kStripOutputs * kCodeBytes<Cfg>;
    const PackedParams& packed;
    u32 codes_offset, scales_offset;

    EW_DEVICE Fp8CodeReader(const GemmParams& p, u32 warpgroup) : packed(p.packed) {
        const u32 strip = warpgroup * 16 + threadIdx.x / kWarpLanes % 4 * 2;
        codes_offset = strip * kStripBytes + lane_index() * 8;
        scales_offset = kGroupsOffset<Cfg> + strip * kStripScaleBytes<Cfg> +
                        lane_index() / 4 * (kBytes ? kBytes : packed.scale_bytes());
    }

    EW_DEVICE u32 codes(u32 stage, u32 block, u32 strip, u32 part) const {
        return stage + codes_offset + (block * 8 + strip) * kStripBytes + part * kStripBytes / 2;
    }
    EW_DEVICE u32 scales(u32 stage, u32 block, u32 strip) const {
        return stage + scales_offset + (block * 8 + strip) * kStripScaleBytes<Cfg>;
    }

    // Whether all the scales of a warpgroup can be folded into their codes. Each of its warps gets the same answer.
    static EW_DEVICE bool folds(u32 stage, u32 warpgroup) {
        if constexpr (kBytes) {
            const u32 lane = lane_index(), strip = warpgroup * 16 + lane % 16;
            const u32 own =
                stage + kGroupsOffset<Cfg> + lane / 16 * kHalfScaleBytes<Cfg> + strip * kStripScaleBytes<Cfg>;
            u32 outside = 0;
#pragma unroll
            for (u32 i = 0; i < kStripOutputs * kBytes; i += 16) {
                const uint4 four = load_shared(own + i);
                const u32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
                for (u32 word : words)
                    outside |= word - Decoder::kLeastScale * kEachByte | Decoder::kGreatestScale * kEachByte - word;
            }
            return !__any_sync(kAllLanes, outside & kSigns);
        }
        return true;
    }

    EW_DEVICE void decode(Fp8Weights& weights, u32 stage, u32 block) const {
#pragma unroll
        for (u32 strip = 0; strip < 2; ++strip) {
            u32 group;
#pragma unroll
            for (u32 part = 0; part < 2; ++part) {
                const uint2 words = load_shared_pair(codes(stage, block, strip, part));
                if (kBytes || !part)
                    group = Decoder::group(packed, scales(stage, block, strip), kHalfScaleBytes<Cfg>, part);
#pragma unroll
                for (u32 half = 0; half < 2; ++half) {
                    u32 own[2];
                    Decoder::decode_word(own, half ? words.y : words.x, group, half);
                    weights[2 * part + half][strip] = own[0], weights[2 * part + half][strip + 2] = own[1];
                }
            }
        }
    }
};

template <class Cfg, u32 kWidth>
struct PackedFp8Loop {
    using Decoder = typename Cfg::Decoder;
    static constexpr u32 kSums = kWidth / 2, kBytes = kByteScales<Decoder>;
    static constexpr bool kAlternates = kWidth > EW_ALT, kDecodesAhead = kWidth <= EW_AHEAD;
    const Fp8CodeReader<Cfg> reader;
    const Smem<Cfg> smem;
    const u32 warpgroup;
    float sums[kSums];

    EW_DEVICE void take_turn() const {
        if constexpr (kAlternates) Alternation::take(warpgroup);
    }
    EW_DEVICE void pass_turn() const {
        if constexpr (kAlternates) Alternation::pass(warpgroup);
    }

    // Starts the MMAs of `kSlices` slices, from `first` on.
    template <u32 kSlices>
    EW_DEVICE void start(u32 (&weights)[kSlices][4], u32 stage, u32 first = 0) {
        const u64 rows = swizzled_operand(smem.stage(stage) + kRowsOffset<Cfg>) + first * 2;
        pin_accumulators<kSums>(sums);
        pin_words<4 * kSlices>(weights[0]);
        wgmma_begin();
        wgmma_fp8<typename Decoder::Weight, kWidth, false>(sums, weights[0], rows);
#pragma unroll
        for (u32 k = 1; k < kSlices; ++k)
            wgmma_fp8<typename Decoder::Weight, kWidth, true>(sums, weights[k], rows + k * 2);
        wgmma_close_group();
    }

    // Waits for the sums, and calls `add(index, sum, its row's scale)` with each.
    template <class Add>
    EW_DEVICE void promote(u32 stage, const Add& add) {
        const u32 row_scales = smem.row_scales(stage) + lane_index() % 4 * 16;
        uint4 next = load_shared(row_scales);
        wgmma_wait<0>();
        pin_accumulators<kSums>(sums);
#pragma unroll
        for (u32 step = 0; step < kWidth / kRowStep; ++step) {
            const u32 rows[4] = {next.x, next.y, next.z, next.w};
            if (step + 1 < kWidth / kRowStep) next = load_shared(row_scales + (step + 1) * kRowStep * 4);
#pragma unroll
            for (u32 i = 0; i < 8; ++i) add(8 * step + i, sums[8 * step + i], __uint_as_float(rows[i / 4 * 2 + i % 2]));
        }
    }

    // The same into `acc`, with a scale for each strip too.
    EW_DEVICE void promote_scaled(float* acc, u32 stage, const float (&scales)[2]) {
        promote(stage, [&](u32 i, float sum, float row) { acc[i] = fmaf(sum * row, scales[i / 2 % 2], acc[i]); });
    }

    EW_DEVICE void finish_block(float* acc, u32 stage, u32 block) {
        if constexpr (kBytes) {
            promote(stage, [&](u32 i, float sum, float row) { acc[i] = fmaf(sum, row, acc[i]); });
        } else {
            const auto scale = [&](u32 strip) {
                return Decoder::scale(reader.packed, reader.scales(smem.stage(stage), block, strip));
            };
            promote_scaled(acc, stage, {scale(0), scale(1)});
        }
    }

    // Adds each float zero times the sum of a row's inputs, which weights of 1 give.
    EW_DEVICE void add_zeros(Accumulators<Cfg>& acc, u32 stage) {
        Fp8Weights ones;
        float zeros[4];
#pragma unroll
        for (u32 i = 0; i < 4 * kFp8Slices; ++i) ones[i / 4][i % 4] = kEachByte;
        take_turn(), start(ones, stage), pass_turn();
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            zeros[i] = Decoder::scale(reader.packed,
                                      reader.scales(smem.stage(stage), i / 2, i % 2) + 2 * kHalfScaleBytes<Cfg>);
        }
        promote(stage, [&](u32 i, float, float row) {
#pragma unroll
            for (u32 block = 0; block < 2; ++block)
                acc[block][i] = fmaf(sums[i & ~2] * row, zeros[2 * block + i / 2 % 2], acc[block][i]);
        });
    }

    // Multiplies each group of a block by itself, which is right for any scales.
    EW_DEVICE void multiply_groups(float* acc, u32 stage, u32 block) {
        take_turn(), pass_turn();
#pragma unroll 1
        for (u32 group = 0; group < 2 * kBytes; ++group) {
            const u32 part = group / kBytes, slice = group * 2 / kBytes;
            u32 weights[1][4];
            float scales[2];
#pragma unroll
            for (u32 strip = 0; strip < 2; ++strip) {
                u32 own[2];
                const u32 word = load_shared_word(reader.codes(smem.stage(stage), block, strip, part) + slice % 2 * 4);
                Decoder::decode_alone(own, word, group % (kBytes / 2));
                weights[0][strip] = own[0], weights[0][strip + 2] = own[1];
                const u32 scale =
                    reader.scales(smem.stage(stage), block, strip) + part * kHalfScaleBytes<Cfg> + group % kBytes;
                scales[strip] = Decoder::byte_scale(load_shared_byte(scale));
            }
            start(weights, stage, slice);
            promote_scaled(acc, stage, scales);
        }
    }

    EW_DEVICE void run(Accumulators<Cfg>& acc, PipelineState<Cfg>& state, u32 k_blocks) {
#pragma unroll
        for (u32 i = 0; i < kSums; ++i) acc[0][i] = acc[1][i] = sums[i] = 0.0f;
        __builtin_assume(k_blocks > 0);
        Fp8Weights first, second;
        bool folds;
        const auto admit = [&] {
            barrier_wait(smem.full(state.stage), state.phase);
            fence_rows_for_wgmma<Cfg>();
            folds = reader.folds(smem.stage(state.stage), warpgroup);
        };
        const auto decode = [&](Fp8Weights& weights, u32 stage, u32 block) {
            reader.decode(weights, smem.stage(stage), block);
            pin_words<4 * kFp8Slices>(weights[0]);
        };
        admit();
        if constexpr (kDecodesAhead) decode(first, state.stage, 0);
#pragma unroll 1
        for (u32 k_block = 0; k_block < k_blocks; ++k_block) {
            const u32 stage = state.stage;
            const bool has_next = k_block + 1 < k_blocks;
            state.next();
            if (folds) {
                if constexpr (!kDecodesAhead) decode(first, stage, 0);
                take_turn(), start(first, stage), pass_turn();
                // Without a branch after it, the compiler would wait for the MMAs before it decodes.
                if constexpr (kDecodesAhead) decode(second, stage, 1);
                if (has_next) admit();
                finish_block(acc[0], stage, 0);
                if constexpr (!kDecodesAhead) decode(second, stage, 1);
                if constexpr (!kBytes) {
                    if (reader.packed.zeros == Zeros::kFloat) add_zeros(acc, stage);
                }
                take_turn(), start(second, stage), pass_turn();
                if (kDecodesAhead && has_next) decode(first, state.stage, 0);
                finish_block(acc[1], stage, 1);
            } else if constexpr (kBytes) {
                multiply_groups(acc[0], stage, 0), multiply_groups(acc[1], stage, 1);
                if (has_next) admit();
                if (kDecodesAhead && has_next) decode(first, state.stage, 0);
            }
            __syncwarp();
            release<Cfg>(smem.empty(stage));
        }
    }
};

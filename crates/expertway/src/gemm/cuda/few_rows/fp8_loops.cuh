// The main loops for FP8 rows. A k-block's sums start from zero, and are then scaled and added to the accumulators.
#pragma once
#include "gemm/cuda/few_rows/plain_loop.cuh"
#include "gemm/cuda/few_rows/scales.cuh"
#include "gemm/cuda/sm90/packed_fp8_codes.cuh"

// Multiplies `kSlices` slices, from `first` on. If there are fewer `weights`, they repeat. Each accumulator then
// becomes `add(it, its sum, its row's scale, its strip)`.
template <class Weight, u32 kWidth, u32 kSlices, u32 kFirstRow = 0, u32 kGiven, class Add>
EW_DEVICE void multiply_and_promote(const GemmParams& p, float* acc, u32 (&weights)[kGiven][4], u32 stage, u32 first,
                                    const Add& add) {
    // The widest tiles have registers for the sums of only some of their rows at a time.
    constexpr u32 kRows = kWidth > 64 && kWidth - kFirstRow > 32 ? 32 : kWidth - kFirstRow;
    const u64 rows = swizzled_operand(stage + p.few_rows.rows_offset) + kFirstRow * kLineBytes / 16 + first * 2;
    float sums[kRows / 2];
    uint2 scales[kRows / 8];
    const auto load_scales = [&] {
        const u32 own = stage + p.few_rows.row_scales_offset + (kFirstRow + lane_index() % 4 * 2) * 4;
#pragma unroll
        for (u32 i = 0; i < kRows / 8; ++i) scales[i] = load_shared_pair(own + 8 * i * 4);
    };
    pin_words<4 * kGiven>(weights[0]);
    declare_accumulators<kRows / 2>(sums);
    wgmma_begin();
    wgmma_fp8<Weight, kRows, false>(sums, weights[0], rows);
#pragma unroll
    for (u32 k = 1; k < kSlices; ++k) wgmma_fp8<Weight, kRows, true>(sums, weights[k % kGiven], rows + k * 2);
    wgmma_close_group();
    if (kWidth <= 48) load_scales();
    wgmma_wait<0>();
    pin_accumulators<kRows / 2>(sums);
    if (kWidth > 48) load_scales();
#pragma unroll
    for (u32 i = 0; i < kRows / 2; ++i) {
        float& own = acc[kFirstRow / 2 + i];
        own = add(own, sums[i], __uint_as_float(i % 2 ? scales[i / 4].y : scales[i / 4].x), i / 2 % 2);
    }
    if constexpr (kFirstRow + kRows < kWidth)
        multiply_and_promote<Weight, kWidth, kSlices, kFirstRow + kRows>(p, acc, weights, stage, first, add);
}

template <class Cfg>
struct Fp8Loop : LineLoader<Cfg> {
    u32 scales_offset;

    EW_DEVICE Fp8Loop(const GemmParams& p, u32 warp)
        : LineLoader<Cfg>(warp), scales_offset(p.few_rows.weight_scales_offset + warp * 8) {}

    template <u32 kWidth>
    EW_DEVICE void run(const GemmParams& p, float* acc, Stages& stages, u32) const {
        for_each_stage<Cfg>(p, stages, [&](u32 stage) {
            LineWeights weights;
            this->load(weights, stage);
            // A scale for a whole output is applied last.
            const uint2 bits = load_shared_pair(stage + scales_offset);
            const float scales[2] = {p.channel_scales ? 1.0f : __uint_as_float(bits.x),
                                     p.channel_scales ? 1.0f : __uint_as_float(bits.y)};
            const auto add = [&](float old, float sum, float row, u32 strip) {
                return fmaf(row * scales[strip], sum, old);
            };
            multiply_and_promote<E4M3, kWidth, kFp8Slices>(p, acc, weights, stage, 0, add);
        });
    }
};

template <class Cfg>
struct PackedFp8Loop {
    using Weight = typename Cfg::Decoder::Weight;
    static constexpr u32 kBytes = kByteScales<typename Cfg::Decoder>;
    Fp8CodeReader<Cfg, kBlockStrips> reader;

    EW_DEVICE PackedFp8Loop(const GemmParams& p, u32 warp)
        : reader(p, staged_strip<Cfg>(warp, 0), p.few_rows.weight_scales_offset) {}

    template <u32 kWidth>
    EW_DEVICE void run(const GemmParams& p, float* acc, Stages& stages, u32) {
        for_each_stage<Cfg>(p, stages, [&](u32 stage) {
            float scales[2] = {};
            const auto add = [&](float old, float sum, float row, u32 strip) {
                return fmaf(sum * row, scales[strip], old);
            };
            const auto add_folded = [&](float old, float sum, float row, u32 strip) {
                return kBytes ? fmaf(sum, row, old) : add(old, sum, row, strip);
            };
            Fp8Weights weights;
            reader.fetch(stage, 0);
            const bool folds = reader.folds(stage);
            reader.decode(weights);
            pin_words<4 * kFp8Slices>(weights[0]);
            if (__builtin_expect(folds, true)) {
                reader.load_scales(scales, stage, 0);
                multiply_and_promote<Weight, kWidth, kFp8Slices>(p, acc, weights, stage, 0, add_folded);
                if (kBytes || p.packed.zeros != Zeros::kFloat) return;
                // Each float zero multiplies the sum of a row's inputs, which weights of 1 give.
                u32 ones[1][4] = {{kEachByte, kEachByte, kEachByte, kEachByte}};
                reader.load_scales(scales, stage, 0, 2 * kHalfScaleBytes<Cfg>);
                multiply_and_promote<Weight, kWidth, kFp8Slices>(p, acc, ones, stage, 0, add);
            } else if constexpr (kBytes) {
#pragma unroll 1
                for (u32 group = 0; group < 2 * kBytes; ++group) {
                    u32 alone[1][4];
                    reader.decode_alone(alone[0], scales, stage, 0, group);
                    multiply_and_promote<Weight, kWidth, 1>(p, acc, alone, stage, group * 2 / kBytes, add);
                }
            }
        });
    }
};

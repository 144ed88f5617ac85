// The small-M kernel's reader of 4-bit weights for Hopper's FP8 tensor cores. Its arithmetic is that of
// `packed_fp8_loop.cuh`, and its block has the same outputs as a warpgroup there, so the two fold the same scales.
#pragma once
#include "gemm/cuda/small_m/codes.cuh"
#include "gemm/cuda/small_m/fp8_rows.cuh"
#include "quant/packed/fp8_decoder.cuh"

// Adds a chunk's sums times their rows' scales, and if given times a factor for each strip.
struct Promotion {
    SmallSums& sums;
    float rows[2];

    EW_DEVICE void add(const SmallSums& own) const {
#pragma unroll
        for (u32 i = 0; i < 8; ++i) sums[i / 4][i % 4] = fmaf(own[i / 4][i % 4], rows[i % 2], sums[i / 4][i % 4]);
    }

    template <class Factor>
    EW_DEVICE void add(const SmallSums& own, const Factor& factor) const {
#pragma unroll
        for (u32 i = 0; i < 8; ++i)
            sums[i / 4][i % 4] = fmaf(own[i / 4][i % 4] * rows[i % 2], factor(i / 2), sums[i / 4][i % 4]);
    }
};

template <class Cfg>
struct PackedWgmmaReader : CodeStrips<Cfg>, Fp8Rows<typename Cfg::Element, true> {
    using Decoder = typename Cfg::Decoder;
    using Weight = typename Decoder::Weight;
    using Rows = uint4;
    using CodeStrips<Cfg>::p;
    static constexpr u32 kBytes = kByteScales<Decoder>;
    struct Weights {
        typename CodeStrips<Cfg>::Words words;
        u32 scales[2];  // of its output in strip `lane % 4`: the bytes of each k-block, or a scale and its zero
    };

    EW_DEVICE PackedWgmmaReader(const GemmParams& p, const SmallTile& tile)
        : CodeStrips<Cfg>(p, tile), Fp8Rows<typename Cfg::Element, true>(p.k) {}

    EW_DEVICE void load_weights(Weights& weights, u32 chunk) const {
        this->load_codes(weights.words, chunk);
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const u32 row = kBytes ? min(2 * chunk + i, p.packed.k_blocks - 1) : chunk * 4 / p.packed.group_halves;
            const u8* source = this->scales + u64{row} * p.packed.scale_row_bytes;
            const bool is_zero = !kBytes && i == 1, exists = !is_zero || p.packed.zeros != Zeros::kSymmetric;
            weights.scales[i] = exists ? this->load_scale(source + (is_zero ? p.packed.zeros_offset : 0)) : 0;
        }
    }

    // A barrier of the block, which also says whether all its scales can be folded into their codes.
    EW_DEVICE bool folds(const Weights& weights) const {
        u32 outside = 0;
        if constexpr (kBytes) {
            const u32 both = weights.scales[0] | weights.scales[1] << 16;
            outside = kBytes == 2
                          ? outside_folding<Decoder>(both)
                          : outside_folding<Decoder>(weights.scales[0]) | outside_folding<Decoder>(weights.scales[1]);
        }
        return !__syncthreads_or(outside & kSigns);
    }

    template <class Arrived>
    EW_DEVICE void multiply(SmallSums& sums, const Weights& weights, const Rows& next_rows, const Arrived& arrived) {
        u32 scales[kSmallStrips][2], operands[kChunkSlices][2][4];
#pragma unroll
        for (u32 i = 0; i < 2 * kSmallStrips; ++i) {
            scales[i / 2][i % 2] = __shfl_sync(kAllLanes, weights.scales[i % 2], i / 2, 4);
            if (i == 0) arrived();
        }
#pragma unroll
        for (u32 i = 0; i < kSmallStrips * kChunkSlices; ++i) {
            const u32 strip = i / kChunkSlices, slice = i % kChunkSlices;
            u32 group = scales[strip][slice / 2], codes[2];
            if constexpr (!kBytes) group = Decoder::group_of_zero(p.packed, scales[strip][1]);
            Decoder::decode_word(codes, weights.words[strip][slice / 2][slice % 2], group, slice);
            operands[slice][strip / 2][strip % 2] = codes[0], operands[slice][strip / 2][strip % 2 + 2] = codes[1];
        }
        const bool is_folded = folds(weights);
        Promotion promotion = {sums};
        this->load_scales(promotion.rows);
        if constexpr (kBytes) {
            if (!is_folded) return multiply_groups(promotion, weights.words, scales), this->cast_next(next_rows);
        }
        // A float zero multiplies the sum of a row's inputs, which weights of 1 give.
        const bool adds_zeros = !kBytes && p.packed.zeros == Zeros::kFloat;
        SmallSums own = {};
        float inputs[2] = {};
        if (adds_zeros) {
            u32 ones[kChunkSlices][2][4];
#pragma unroll
            for (u32 i = 0; i < 8 * kChunkSlices; ++i) ones[i / 8][i / 4 % 2][i % 4] = kEachByte;
            this->template start_sums<Weight>(own, ones);
            this->await_sums(own);
            inputs[0] = own[0][0] * promotion.rows[0], inputs[1] = own[0][1] * promotion.rows[1];
        }
        this->template start_sums<Weight>(own, operands);
        this->cast_next(next_rows);
        this->await_sums(own);
        if constexpr (kBytes) {
            promotion.add(own);
        } else {
            promotion.add(own, [&](u32 strip) { return p.packed.widen(scales[strip][0]); });
#pragma unroll
            for (u32 i = 0; i < 8 && adds_zeros; ++i)
                sums[i / 4][i % 4] = fmaf(inputs[i % 2], p.packed.widen(scales[i / 2][1]), sums[i / 4][i % 4]);
        }
    }

    // Multiplies each group by itself, which is right for any scales.
    EW_DEVICE void multiply_groups(const Promotion& promotion, const typename CodeStrips<Cfg>::Words& words,
                                   const u32 (&scales)[kSmallStrips][2]) const {
#pragma unroll
        for (u32 group = 0; group < 2 * kBytes; ++group) {
            const u32 slice = group * 2 / kBytes;
            u32 operands[1][2][4];
            float factors[kSmallStrips];
#pragma unroll
            for (u32 strip = 0; strip < kSmallStrips; ++strip) {
                const u32 scale = scales[strip][group / kBytes] >> group % kBytes * 8 & 0xff;
                u32 codes[2];
                factors[strip] =
                    Decoder::decode_alone(codes, words[strip][slice / 2][slice % 2], scale, group % (kBytes / 2));
                operands[0][strip / 2][strip % 2] = codes[0], operands[0][strip / 2][strip % 2 + 2] = codes[1];
            }
            SmallSums own = {};
            this->template start_sums<Weight>(own, operands, slice);
            this->await_sums(own);
            promotion.add(own, [&](u32 strip) { return factors[strip]; });
        }
    }
};

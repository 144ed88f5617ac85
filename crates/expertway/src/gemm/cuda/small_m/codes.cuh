// The small-M kernel's reader of low-bit weights. A chunk is two steps of codes, or four quarters of `kGroupStep`
// inputs.
//
// Lane `l` loads the scales and zeros of its output in strip `l % 4`, and shares them with the rest of its quad.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"

template <class Cfg>
struct PackedReader {
    using T = typename Cfg::Element;
    static constexpr Decoder kDecoder = Cfg::kDecoder;
    static constexpr bool kIsInt4 = kDecoder == Decoder::kInt4 || kDecoder == Decoder::kInt4Mixed;
    static constexpr u32 kInputs = 2 * kPackedStep, kQuarters = kInputs / kGroupStep;
    static constexpr u32 kWords = kCodeBytes<Cfg> / 16, kStripBytes = kStripOutputs * kCodeBytes<Cfg>;
    struct Weights {
        u32 words[kSmallStrips][2][kWords];
        u32 scales[kQuarters];  // MXFP4 has a pair for each step
        u32 zeros[kQuarters];
    };
    using Rows = u32[kInputs / 8];
    // What decodes one strip's codes in one quarter. Each is a pair of `T`, or else a float.
    struct Group {
        u32 scale, zero, offset;
    };

    const GemmParams& p;
    const u8* strips[kSmallStrips];
    const u8* scales;
    u64 policy;

    EW_DEVICE PackedReader(const GemmParams& params, const SmallTile& tile)
        : p(params), policy(weight_policy(p, tile.sole_reader, true)) {
#pragma unroll
        for (u32 i = 0; i < kSmallStrips; ++i) {
            const u64 steps = u64{tile.output(p, i) / kStripOutputs} * p.packed.steps;
            strips[i] = tile.weights(p) + steps * kStripBytes + lane_index() * kWords * 4;
        }
        const u32 bytes = kDecoder == Decoder::kInt4Mixed ? p.packed.scale_bytes() : 2;
        scales = p.packed.scales_of(tile.group) + tile.output(p, lane_index() % 4) * bytes;
    }

    // Whether a quarter can start a group.
    EW_DEVICE bool starts_group(u32 quarter) const {
        return !kIsInt4 || quarter == 0 || p.packed.group_steps % kQuarters;
    }

    EW_DEVICE u32 load_scale(const u8* source) const {
        const bool is_wide = kDecoder == Decoder::kInt4Mixed && p.packed.scales.dtype == DType::kF32;
        return is_wide ? __ldcg(reinterpret_cast<const u32*>(source)) : __ldcg(reinterpret_cast<const u16*>(source));
    }

    // A step past the last repeats that one's codes. Past the inputs, scales and zeros are 0, as the rows are.
    EW_DEVICE void load_weights(Weights& weights, u32 chunk) const {
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const u32 step = min(2 * chunk + half, p.packed.steps - 1);
#pragma unroll
            for (u32 i = 0; i < kSmallStrips; ++i) {
                load_once<kWords>(weights.words[i][half], strips[i] + step * kStripBytes, policy);
            }
            if constexpr (kDecoder == Decoder::kMxfp4) {
                const bool exists = 2 * chunk + half == step;
                weights.scales[half] = exists ? load_scale(scales + u64{step} * p.packed.scale_row_bytes) : 0;
            }
        }
#pragma unroll
        for (u32 quarter = 0; quarter < kQuarters && kIsInt4; ++quarter) {
            if (!starts_group(quarter)) break;
            const u32 index = chunk * kQuarters + quarter;
            const bool exists = index * kGroupStep < p.k, has_zero = exists && p.packed.zeros != Zeros::kSymmetric;
            const u8* source = scales + u64{index / p.packed.group_steps} * p.packed.scale_row_bytes;
            weights.scales[quarter] = exists ? load_scale(source) : 0;
            weights.zeros[quarter] = has_zero ? load_scale(source + p.packed.zeros_offset) : 0;
        }
    }

    EW_DEVICE void load_rows(Rows& rows, const u8* row, u32 chunk) const {
        const u32* pairs = reinterpret_cast<const u32*>(row) + chunk * (kInputs / 2) + lane_index() % 4;
        const u32 eighths = (p.k - chunk * kInputs) / 8;
        if (eighths >= kInputs / 8) {
#pragma unroll
            for (u32 i = 0; i < kInputs / 8; ++i) rows[i] = pairs[4 * i];
        } else {
#pragma unroll
            for (u32 i = 0; i < kInputs / 8; ++i) rows[i] = i < eighths ? pairs[4 * i] : 0;
        }
    }

    EW_DEVICE void share(Group (&groups)[kSmallStrips], const Weights& weights, u32 quarter) const {
        Group own = {};
        if constexpr (kDecoder == Decoder::kMxfp4) {
            own.scale = e8m0_pair(weights.scales[quarter / 2] * kBothHalves, quarter % 2);
        } else if constexpr (kDecoder == Decoder::kInt4Mixed) {
            own.scale = __float_as_uint(mixed_scale<T>(p.packed, weights.scales[quarter]));
            own.zero = __float_as_uint(mixed_scale<T>(p.packed, weights.zeros[quarter]));
        } else {
            own = {weights.scales[quarter] * kBothHalves, weights.zeros[quarter] * kBothHalves};
            own.offset = take_integer_zeros<T>(p.packed, own.zero);
        }
#pragma unroll
        for (u32 strip = 0; strip < kSmallStrips; ++strip) {
            const auto of_strip = [&](u32 word) { return __shfl_sync(kAllLanes, word, strip, 4); };
            groups[strip].scale = of_strip(own.scale);
            if constexpr (kIsInt4) groups[strip].zero = of_strip(own.zero);
            if constexpr (kDecoder == Decoder::kInt4) groups[strip].offset = of_strip(own.offset);
        }
    }

    // This lane's two inputs of one eighth of a step.
    EW_DEVICE u32 decode(const u32 (&words)[kWords], u32 eighth, const Group& group) const {
        if constexpr (kDecoder == Decoder::kFp6) {
            const u32 word = eighth < 6 ? words[eighth / 2 % 3] : fourth_fp6_word(words[0], words[1], words[2]);
            return Minifloat<T>(6, p.packed.exponent_bits).pair(word, eighth % 2);
        } else if constexpr (kDecoder == Decoder::kMxfp4) {
            const u32 word = words[eighth / 4],
                      value = Minifloat<BF16>(4, 2).pair(eighth % 2 ? word : word << 4, eighth / 2 % 2);
            return from_bf16<T>(multiply_pairs<BF16>(value, group.scale));
        } else if constexpr (kDecoder == Decoder::kInt4Mixed) {
            return mixed_pair<T>(p.packed, words[eighth / 4], eighth % 4, __uint_as_float(group.scale),
                                 __uint_as_float(group.zero));
        } else {
            return fma_pairs<T>(int4_pair<T>(words[eighth / 4], eighth % 4, group.offset), group.scale, group.zero);
        }
    }

    template <class Arrived>
    EW_DEVICE void multiply(SmallSums& sums, const Weights& weights, const Rows& rows, const Arrived& arrived) const {
        Group groups[kSmallStrips];
#pragma unroll
        for (u32 k = 0; k < kInputs / 16; ++k) {
            if (kDecoder != Decoder::kFp6 && k % 2 == 0 && starts_group(k / 2)) share(groups, weights, k / 2);
#pragma unroll
            for (u32 block = 0; block < 2; ++block) {
                u32 operand[4];
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    const u32 strip = 2 * block + i % 2;
                    operand[i] = decode(weights.words[strip][k / 4], k % 4 * 2 + i / 2, groups[strip]);
                }
                mma<T>(sums[block], operand, rows[2 * k], rows[2 * k + 1]);
            }
            if (k == 0) arrived();
        }
    }
};

// The small-M kernel's reader of low-bit weights. A chunk is two k-blocks of codes, or four quarters of 32 inputs.
//
// Lane `l` loads the scales and zeros of its output in strip `l % 4`, and shares them with the rest of its quad.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"

template <class Cfg>
struct PackedReader {
    using T = typename Cfg::Element;
    using Decoder = typename Cfg::Decoder;
    using Group = typename Decoder::Group;
    static constexpr bool kPerGroup = Decoder::kScaling == Scaling::kPerGroup, kMayBeF32 = kGroupBytes<Cfg> == 16;
    static constexpr u32 kInputs = 2 * kPackedK, kQuarters = kInputs / kMinGroupSize;
    static constexpr u32 kWords = kCodeBytes<Cfg> / 16, kStripBytes = kStripOutputs * kCodeBytes<Cfg>;
    struct Weights {
        u32 words[kSmallStrips][2][kWords];
        u32 scales[kQuarters];  // bytes have a word for each k-block
        u32 zeros[kQuarters];
    };
    using Rows = u32[kInputs / 8];

    const GemmParams& p;
    const u8* strips[kSmallStrips];
    const u8* scales;
    u64 policy;

    EW_DEVICE PackedReader(const GemmParams& params, const SmallTile& tile)
        : p(params), policy(weight_policy(p, tile.sole_reader, true)) {
#pragma unroll
        for (u32 i = 0; i < kSmallStrips; ++i) {
            const u64 k_blocks = u64{tile.output(p, i) / kStripOutputs} * p.packed.k_blocks;
            strips[i] = tile.weights(p) + k_blocks * kStripBytes + lane_index() * kWords * 4;
        }
        const u32 bytes = kMayBeF32 ? p.packed.scale_bytes() : kByteScales<Decoder> == 4 ? 4 : 2;
        scales = p.packed.scales_of(tile.group) + tile.output(p, lane_index() % 4) * bytes;
    }

    // Whether a quarter can start a group.
    EW_DEVICE bool starts_group(u32 quarter) const {
        return !kPerGroup || quarter == 0 || p.packed.group_halves % kQuarters;
    }

    EW_DEVICE u32 load_scale(const u8* source) const {
        const bool is_word = kByteScales<Decoder> == 4 || kMayBeF32 && p.packed.scales.dtype == DType::kF32;
        return is_word ? __ldcg(reinterpret_cast<const u32*>(source)) : __ldcg(reinterpret_cast<const u16*>(source));
    }

    // A k-block past the last repeats that one's codes. Past the inputs, scales and zeros are 0, as the rows are.
    EW_DEVICE void load_weights(Weights& weights, u32 chunk) const {
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const u32 k_block = min(2 * chunk + half, p.packed.k_blocks - 1);
#pragma unroll
            for (u32 i = 0; i < kSmallStrips; ++i) {
                load_once<kWords>(weights.words[i][half], strips[i] + k_block * kStripBytes, policy);
            }
            if constexpr (kByteScales<Decoder> > 0) {
                const bool exists = 2 * chunk + half == k_block;
                weights.scales[half] = exists ? load_scale(scales + u64{k_block} * p.packed.scale_row_bytes) : 0;
            }
        }
#pragma unroll
        for (u32 quarter = 0; quarter < kQuarters && kPerGroup; ++quarter) {
            if (!starts_group(quarter)) break;
            const u32 index = chunk * kQuarters + quarter;
            const bool exists = index * kMinGroupSize < p.k, has_zero = exists && p.packed.zeros != Zeros::kSymmetric;
            const u8* source = scales + u64{index / p.packed.group_halves} * p.packed.scale_row_bytes;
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
        const Group own = Decoder::group(p.packed, weights.scales, weights.zeros, quarter);
#pragma unroll
        for (u32 strip = 0; strip < kSmallStrips; ++strip) {
            const auto of_strip = [&](u32 word) { return __shfl_sync(kAllLanes, word, strip, 4); };
            groups[strip].scale = of_strip(own.scale);
            if constexpr (Decoder::kGroupWords > 1) groups[strip].zero = of_strip(own.zero);
            if constexpr (Decoder::kGroupWords > 2) groups[strip].offset = of_strip(own.offset);
        }
    }

    template <class Arrived>
    EW_DEVICE void multiply(SmallSums& sums, const Weights& weights, const Rows& rows, const Arrived& arrived) const {
        Group groups[kSmallStrips];
#pragma unroll
        for (u32 k = 0; k < kInputs / 16; ++k) {
            if constexpr (Decoder::kGroupWords > 0) {
                if (k % 2 == 0 && starts_group(k / 2)) share(groups, weights, k / 2);
            }
#pragma unroll
            for (u32 block = 0; block < 2; ++block) {
                u32 operand[4];
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    const u32 strip = 2 * block + i % 2;
                    operand[i] =
                        Decoder::decode_pair(p.packed, weights.words[strip][k / 4], k % 4 * 2 + i / 2, groups[strip]);
                }
                mma<T>(sums[block], operand, rows[2 * k], rows[2 * k + 1]);
            }
            if (k == 0) arrived();
        }
    }
};

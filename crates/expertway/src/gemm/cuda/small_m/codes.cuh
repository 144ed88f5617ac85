// The small-M kernel's reader of low-bit weights. A chunk is two k-blocks of codes, or four quarters of 32 inputs.
//
// Lane `l` loads the scales and zeros of its output in strip `l % 4`, and shares them with the rest of its quad.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"

// Where a lane's codes and scales lie.
template <class Cfg>
struct CodeStrips {
    using Decoder = typename Cfg::Decoder;
    static constexpr bool kPerGroup = Decoder::kScaling == Scaling::kPerGroup, kMayBeF32 = kGroupBytes<Cfg> == 16;
    static constexpr u32 kInputs = 2 * kPackedK, kQuarters = kInputs / kMinGroupSize;
    static constexpr u32 kWords = kCodeBytes<Cfg> / 16, kStripBytes = kStripOutputs * kCodeBytes<Cfg>;
    using Words = u32[kSmallStrips][2][kWords];

    const GemmParams& p;
    const u8* strips[kSmallStrips];
    const u8* scales;
    u64 policy;

    // A strip past the last repeats that one.
    EW_DEVICE CodeStrips(const GemmParams& params, const SmallTile& tile)
        : p(params), policy(weight_policy(p, tile.sole_reader, true)) {
#pragma unroll
        for (u32 i = 0; i < kSmallStrips; ++i) {
            const u64 k_blocks = u64{tile.output(p, i) / kStripOutputs} * p.packed.k_blocks;
            strips[i] = tile.weights(p) + k_blocks * kStripBytes + lane_index() * kWords * 4;
        }
        const u32 bytes = kMayBeF32 ? p.packed.scale_bytes() : kByteScales<Decoder> == 4 ? 4 : 2;
        const u32 output = tile.output(p, lane_index() % 4) / kStripOutputs * kStripOutputs + lane_index() / 4;
        scales = p.packed.scales_of(tile.group) + output * bytes;
    }

    // A k-block past the last repeats that one's codes.
    EW_DEVICE void load_codes(Words& words, u32 chunk) const {
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const u32 k_block = min(2 * chunk + half, p.packed.k_blocks - 1);
#pragma unroll
            for (u32 i = 0; i < kSmallStrips; ++i)
                load_once<kWords>(words[i][half], strips[i] + k_block * kStripBytes, policy);
        }
    }

    EW_DEVICE u32 load_scale(const u8* source) const {
        const bool is_word = kByteScales<Decoder> == 4 || kMayBeF32 && p.packed.scales.dtype == DType::kF32;
        return is_word ? __ldcg(reinterpret_cast<const u32*>(source)) : __ldcg(reinterpret_cast<const u16*>(source));
    }
};

template <class Cfg>
struct PackedReader : CodeStrips<Cfg> {
    using T = typename Cfg::Element;
    using Decoder = typename Cfg::Decoder;
    using Group = typename Decoder::Group;
    using Strips = CodeStrips<Cfg>;
    using Strips::p, Strips::scales, Strips::load_scale, Strips::kPerGroup, Strips::kInputs, Strips::kQuarters;
    using Strips::Strips;
    struct Weights {
        typename Strips::Words words;
        u32 scales[kQuarters];  // bytes have a word for each k-block
        u32 zeros[kQuarters];
    };
    using Rows = u32[kInputs / 8];

    // Whether a quarter can start a group.
    EW_DEVICE bool starts_group(u32 quarter) const {
        return !kPerGroup || quarter == 0 || p.packed.group_halves % kQuarters;
    }

    // Past the inputs, scales and zeros are 0, as the rows are.
    EW_DEVICE void load_weights(Weights& weights, u32 chunk) const {
        this->load_codes(weights.words, chunk);
#pragma unroll
        for (u32 half = 0; half < 2 && kByteScales<Decoder>; ++half) {
            const u32 k_block = 2 * chunk + half;
            const u8* source = scales + u64{k_block} * p.packed.scale_row_bytes;
            weights.scales[half] = k_block < p.packed.k_blocks ? load_scale(source) : 0;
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

    // Gives `take` the first operand of `mma` for each slice of sixteen inputs and each block.
    template <class Arrived, class Take>
    EW_DEVICE void decode(const Weights& weights, const Arrived& arrived, const Take& take) const {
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
                take(k, block, operand);
            }
            if (k == 0) arrived();
        }
    }

    template <class Arrived>
    EW_DEVICE void multiply(SmallSums& sums, const Weights& weights, const Rows& rows, const Arrived& arrived) const {
        decode(weights, arrived, [&](u32 k, u32 block, const u32(&operand)[4]) {
            mma<T>(sums[block], operand, rows[2 * k], rows[2 * k + 1]);
        });
    }

    // The tiled kernels have the same slices, and on Hopper WGMMA adds one just as `mma` does.
    template <class Arrived, class UsedRows, class InTurn>
    EW_DEVICE void multiply_in_turn(SmallSums& sums, const Weights& weights, const Rows& rows, const Arrived& arrived,
                                    const UsedRows& used_rows, const InTurn& in_turn) const {
        u32 operands[kInputs / 16][2][4];
        decode(weights, arrived, [&](u32 k, u32 block, const u32(&operand)[4]) {
#pragma unroll
            for (u32 i = 0; i < 4; ++i) operands[k][block][i] = operand[i];
        });
        pin_words<kInputs / 2>(operands[0][0]);
        in_turn([&] {
#pragma unroll
            for (u32 i = 0; i < kInputs / 8; ++i)
                mma<T>(sums[i % 2], operands[i / 2][i % 2], rows[i & ~1], rows[i | 1]);
        });
        used_rows();
    }
};

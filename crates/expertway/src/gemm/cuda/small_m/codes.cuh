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

    // Each lane of a quad has one strip. Of the quads, four take the scales of each quarter, and four its zeros.
    template <class Touch>
    EW_DEVICE void prefetch(u32 chunk, const Touch& touch) const {
        const u32 quad = lane_index() / 4, offset = 2 * chunk * kStripBytes + quad * 128;
        if (quad * 128 < 2 * kStripBytes && offset < p.packed.k_blocks * kStripBytes)
            touch(of_own_strip(strips) - lane_index() * kWords * 4 + offset);
        if constexpr (kGroupBytes<Cfg> > 0) {
            const u32 index = chunk * kQuarters + quad % kQuarters;
            const bool is_zero = quad >= kQuarters, has_zeros = kPerGroup && p.packed.zeros != Zeros::kSymmetric;
            const u8* row =
                scales + u64{kPerGroup ? index / p.packed.group_halves : index / 2} * p.packed.scale_row_bytes;
            const u64 address = reinterpret_cast<u64>(row + (is_zero ? p.packed.zeros_offset : 0));
            if (index * kMinGroupSize < p.k && (has_zeros || !is_zero))
                touch(reinterpret_cast<const void*>(address & ~3ull));
        }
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

    static constexpr u32 kRowsLead = 0;
    static EW_DEVICE u32 own_row(u32 row_of_quad) { return row_of_quad; }
    EW_DEVICE void start(const u8*) const {}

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

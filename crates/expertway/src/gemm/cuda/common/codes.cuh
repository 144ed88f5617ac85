// Low-bit weights in a stage: how their scales get there, and how a warp decodes them into registers.
//
// Scales follow the rows. For int4 they are `[scales, zeros][half of the k-block][output]`, and for MXFP4
// `[output][half of the k-block]`. FP6's multiply the sums.
#pragma once
#include "gemm/cuda/common/gemm.cuh"

template <class Cfg>
constexpr u32 kStageStrips = kWeightTiles<Cfg> * 2 * kBlockN / kStripOutputs;
// The room for a strip's scales.
template <class Cfg>
constexpr u32 kStripScaleBytes = Cfg::kDecoder == Decoder::kInt4Mixed ? 32 : 16;
template <class Cfg>
constexpr u32 kHalfScaleBytes = kStageStrips<Cfg> * kStripScaleBytes<Cfg>;

// Whether the halves of a k-block can lie in different groups.
EW_DEVICE bool splits_steps(const PackedParams& packed) { return packed.group_steps % 2; }

// A thread copies one strip's scales or zeros, for one half of each k-block.
template <class Cfg>
struct GroupCopier {
    static constexpr bool kIsInt4 = Cfg::kDecoder != Decoder::kMxfp4;
    const u8* source;
    u32 steps_left;  // of `kGroupStep` inputs, before `source` moves to the next group
    u32 k_blocks;    // that have something to read. In the others, and for zeros that there are none of, it stores 0.
    bool is_needed;

    EW_DEVICE GroupCopier(const GemmParams& p, const Tile& tile) {
        if constexpr (!kGroupBytes<Cfg>) return;
        const u32 strip = thread() % kStageStrips<Cfg>, block = strip / 8;
        const u32 output = first_output<Cfg>(p, tile.n_tile + block / 2, block % 2) + strip % 8 * kStripOutputs;
        const u32 bytes = kIsInt4 ? p.packed.scale_bytes() : 2, half = part() % 2;
        const bool exists = part() < 2 || p.packed.zeros != Zeros::kSymmetric;
        source = p.packed.scales_of(tile.group) + min(output, p.packed.padded_outputs - kStripOutputs) * bytes;
        if (part() >= 2 && exists) source += p.packed.zeros_offset;
        steps_left = p.packed.group_steps;
        k_blocks = exists ? (p.k + kPackedStep - 1 - half * kGroupStep) / kPackedStep : 0;
        is_needed = kIsInt4 ? part() < 4 && (!half || splits_steps(p.packed)) : part() == 0;
        if (half) advance(p);
    }

    // K-blocks come in order.
    EW_DEVICE void copy(const GemmParams& p, u32 stage, u32 k_block) {
        if (!is_needed) return;
        const u32 target = stage + kGroupsOffset<Cfg> + thread() * kStripScaleBytes<Cfg>;
        if constexpr (!kIsInt4) {
            copy_async(target, source, 16);
            source += p.packed.scale_row_bytes;
        } else {
            const u8* from = k_block < k_blocks ? source : p.weights.data;
            copy_async(target, from, k_block < k_blocks ? 16 : 0);
            if (Cfg::kDecoder == Decoder::kInt4Mixed && p.packed.scales.dtype == DType::kF32) {
                copy_async(target + 16, from + 16, k_block < k_blocks ? 16 : 0);
            }
            advance(p), advance(p);
        }
    }

    EW_DEVICE void advance(const GemmParams& p) {
        const bool ends = steps_left == 1;
        steps_left = ends ? p.packed.group_steps : steps_left - 1;
        source += ends ? p.packed.scale_row_bytes : 0;
    }

    static EW_DEVICE u32 thread() { return threadIdx.x % kWarpgroupThreads; }
    static EW_DEVICE u32 part() { return thread() / kStageStrips<Cfg>; }
};

// A warp's two strips of each of two blocks. In each k-block `fetch` comes first, and then `decode` in order.
template <class Cfg>
struct CodeReader {
    using T = typename Cfg::Element;
    static constexpr Decoder kDecoder = Cfg::kDecoder;
    static constexpr u32 kWords = kCodeBytes<Cfg> / 16, kStripBytes = kStripOutputs * kCodeBytes<Cfg>;
    const PackedParams& packed;
    u32 codes_offset, groups_offset;
    u32 words[2][2][4];  // by block and strip
    u32 groups[4];       // the scales of each block, then the zeros. The first strip's are the low halves.
    u32 offsets[2];
    u32 groups_address;

    // `tile` says which of the stage's tiles of weights.
    EW_DEVICE CodeReader(const GemmParams& p, u32 tile) : packed(p.packed) {
        const u32 lane = lane_index(), strip = tile * 16 + threadIdx.x / kWarpLanes % 4 * 2;
        codes_offset = strip * kStripBytes + lane * kWords * 4;
        // A transposed load gives each lane its own output of two strips, if they are the matrix's even and odd rows.
        const u32 plane = kDecoder == Decoder::kInt4 ? lane / 16 * 2 * kHalfScaleBytes<Cfg> : 0;
        const u32 own =
            kDecoder == Decoder::kInt4Mixed ? lane / 4 * packed.scale_bytes() : (lane / 8 % 2 * 8 + lane % 2) * 16;
        groups_offset = kGroupsOffset<Cfg> + strip * kStripScaleBytes<Cfg> + plane + own;
    }

    EW_DEVICE void fetch(u32 stage) {
        groups_address = stage + groups_offset;
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u32 address = stage + codes_offset + (i / 2 * 8 + i % 2) * kStripBytes;
            u32(&own)[4] = words[i / 2][i % 2];
            if constexpr (kDecoder == Decoder::kFp6) {
#pragma unroll
                for (u32 word = 0; word < 3; ++word) own[word] = load_shared_word(address + 4 * word);
                own[3] = fourth_fp6_word(own[0], own[1], own[2]);
            } else {
                const uint2 pair = load_shared_pair(address);
                own[0] = pair.x, own[1] = pair.y;
            }
        }
        if constexpr (kDecoder == Decoder::kMxfp4) load_matrices<true>(groups, groups_address);
        if constexpr (kDecoder == Decoder::kInt4) fetch_groups();
    }

    // Gives the first operand of `mma` for each block, and for each slice of sixteen inputs from `first` on.
    template <u32 kSlices>
    EW_DEVICE void decode(u32 (&weights)[kSlices][2][4], u32 first) {
#pragma unroll
        for (u32 k = 0; k < kSlices; ++k) decode_slice(weights[k], first + k);
        if constexpr (kDecoder == Decoder::kMxfp4) finish_mxfp4(weights, first);
    }

    EW_DEVICE void decode_slice(u32 (&weights)[2][4], u32 k) {
        if (k == 2 && kDecoder != Decoder::kMxfp4 && splits_steps(packed)) groups_address += kHalfScaleBytes<Cfg>;
        if constexpr (kDecoder == Decoder::kInt4) {
            if (k == 2) fetch_groups();
        }
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u32 block = i / 2, strip = i % 2;
            u32 pairs[2];
            if constexpr (kDecoder == Decoder::kFp6) {
                const Minifloat<T> small(6, packed.exponent_bits);
                pairs[0] = small.pair(words[block][strip][k], false),
                pairs[1] = small.pair(words[block][strip][k], true);
            } else if constexpr (kDecoder == Decoder::kMxfp4) {
                decode_mxfp4(pairs, block, strip, k);
            } else if constexpr (kDecoder == Decoder::kInt4Mixed) {
                decode_mixed(pairs, block, strip, k);
            } else {
                decode_int4(pairs, block, strip, k);
            }
            weights[block][strip] = pairs[0], weights[block][strip + 2] = pairs[1];
        }
    }

    EW_DEVICE void fetch_groups() {
        load_matrices<true>(groups, groups_address);
#pragma unroll
        for (u32 block = 0; block < 2; ++block) offsets[block] = take_integer_zeros<T>(packed, groups[2 + block]);
    }

    EW_DEVICE void decode_int4(u32 (&pairs)[2], u32 block, u32 strip, u32 k) const {
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const u32 whole =
                int4_pair<T>(words[block][strip][k / 2], k % 2 * 2 + i, repeat_half(offsets[block], strip));
            pairs[i] = fma_pairs<T>(whole, repeat_half(groups[block], strip), repeat_half(groups[2 + block], strip));
        }
    }

    // The scales are of another type than the rows, so the arithmetic is FP32.
    EW_DEVICE void decode_mixed(u32 (&pairs)[2], u32 block, u32 strip, u32 k) const {
        const auto real = [&](u32 plane) {
            const u32 address =
                groups_address + (block * 8 + strip) * kStripScaleBytes<Cfg> + plane * 2 * kHalfScaleBytes<Cfg>;
            return mixed_scale<T>(packed, load_shared_word(address & ~3) >> address % 4 * 8);
        };
        const float scale = real(0), zero = real(1);
#pragma unroll
        for (u32 i = 0; i < 2; ++i)
            pairs[i] = mixed_pair<T>(packed, words[block][strip][k / 2], k % 2 * 2 + i, scale, zero);
    }

    // A scale of up to 1 shares a multiplication with the code's own factor. Larger ones are taken as 1 here.
    EW_DEVICE void decode_mxfp4(u32 (&pairs)[2], u32 block, u32 strip, u32 k) const {
        const Minifloat<BF16> small(4, 2);
        const u32 word = words[block][strip][k / 2], one = power_pair<BF16>(0);
        const u32 factors = __vminu2(exponent_pair(groups[block], k / 2), one) + (small.factor - one);
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            pairs[i] = multiply_pairs<BF16>(small.fields(i ? word : word << 4, k % 2), repeat_half(factors, strip));
        }
    }

    // Applies the scales above 1, which real weights seldom have, and converts BF16 to the rows' type.
    template <u32 kSlices>
    EW_DEVICE void finish_mxfp4(u32 (&weights)[kSlices][2][4], u32 first) const {
        if (__any_sync(kAllLanes, (groups[0] | groups[1]) & 0x80808080)) {
#pragma unroll
            for (u32 i = 0; i < 8 * kSlices; ++i) {
                const u32 k = i / 8, block = i / 4 % 2,
                          scales = e8m0_pair(__vmaxu4(groups[block], 0x7f7f7f7f), (first + k) / 2);
                u32& pair = weights[k][block][i % 4];
                pair = multiply_pairs<BF16>(pair, repeat_half(scales, i % 2));
            }
        }
#pragma unroll
        for (u32 i = 0; i < 8 * kSlices; ++i) {
            u32& pair = weights[i / 8][i / 4 % 2][i % 4];
            pair = from_bf16<T>(pair);
        }
    }
};

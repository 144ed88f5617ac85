// Low-bit weights in a stage: how their scales get there, and how a warp decodes them into registers.
//
// Scales follow the rows. Those of groups are `[scales, zeros][half of the k-block][output]`, and bytes are
// `[packed k-block][output][group]`. A scale for a whole output is not staged, since it multiplies the sums.
#pragma once
#include "gemm/cuda/common/gemm.cuh"

template <class Cfg>
constexpr u32 kStageStrips = kWeightTiles<Cfg> * 2 * kSliceN / kStripOutputs;
// The shared memory of a strip's scales for half a k-block.
template <class Cfg>
constexpr u32 kStripScaleBytes = kGroupBytes<Cfg> == 16 || kByteScales<typename Cfg::Decoder> == 4 ? 32 : 16;
template <class Cfg>
constexpr u32 kHalfScaleBytes = kStageStrips<Cfg> * kStripScaleBytes<Cfg>;

// FP8 rows make a k-block of two packed ones. It then lies in one group, unless scales are bytes.
template <class Cfg>
constexpr u32 kPackedBlocks = kBlockK<Cfg> / kPackedK;

// Whether the halves of a k-block can lie in different groups.
EW_DEVICE bool splits_k_blocks(const PackedParams& packed) { return packed.group_halves % 2; }

// A thread copies one strip's scales or zeros, for one half of each k-block. Bytes go by packed k-blocks.
template <class Cfg>
struct GroupCopier {
    static constexpr bool kPerGroup = Cfg::Decoder::kScaling == Scaling::kPerGroup;
    static constexpr u32 kBytes = kByteScales<typename Cfg::Decoder>, kBlocks = kPackedBlocks<Cfg>;
    const u8* source;
    u32 halves_left;  // the half k-blocks before `source` moves to the next group
    u32 k_blocks;     // those with a value to read. For the others, and for absent zeros, it stores 0.
    bool is_needed;

    EW_DEVICE GroupCopier(const GemmParams& p, const Tile& tile) {
        if constexpr (!kGroupBytes<Cfg>) return;
        const u32 strip = thread() % kStageStrips<Cfg>, block = strip / 8;
        const u32 output = first_output<Cfg>(p, tile.n_tile + block / 2, block % 2) + strip % 8 * kStripOutputs;
        const u32 bytes = kPerGroup ? p.packed.scale_bytes() : kBytes, half = part() % 2;
        const bool exists = part() < 2 || p.packed.zeros != Zeros::kSymmetric;
        source = p.packed.scales_of(tile.group) + min(output, p.packed.padded_outputs - kStripOutputs) * bytes;
        if (part() >= 2 && exists) source += p.packed.zeros_offset;
        halves_left = p.packed.group_halves;
        k_blocks = exists ? (p.k + kPackedK - 1 - half * kMinGroupSize) / kPackedK : 0;
        is_needed = kPerGroup ? part() < 4 && (!half || kBlocks == 1 && splits_k_blocks(p.packed)) : part() < kBlocks;
        if (kPerGroup && half) advance(p);
    }

    // K-blocks come in order.
    EW_DEVICE void copy(const GemmParams& p, u32 stage, u32 k_block) {
        if (!is_needed) return;
        const u32 target = stage + kGroupsOffset<Cfg> + thread() * kStripScaleBytes<Cfg>;
        if constexpr (!kPerGroup) {
            // A packed k-block past the last repeats its scales.
            const bool is_second = kBlocks == 2 && part() == 1 && 2 * k_block + 1 < p.packed.k_blocks;
            const u8* from = source + (is_second ? p.packed.scale_row_bytes : 0);
#pragma unroll
            for (u32 i = 0; i < kStripOutputs * kBytes; i += 16) copy_async(target + i, from + i, 16);
            source += kBlocks * p.packed.scale_row_bytes;
        } else {
            k_block *= kBlocks;
            const u8* from = k_block < k_blocks ? source : p.weights.data;
            copy_async(target, from, k_block < k_blocks ? 16 : 0);
            if (kGroupBytes<Cfg> == 16 && p.packed.scales.dtype == DType::kF32) {
                copy_async(target + 16, from + 16, k_block < k_blocks ? 16 : 0);
            }
#pragma unroll
            for (u32 i = 0; i < 2 * kBlocks; ++i) advance(p);
        }
    }

    EW_DEVICE void advance(const GemmParams& p) {
        const bool ends = halves_left == 1;
        halves_left = ends ? p.packed.group_halves : halves_left - 1;
        source += ends ? p.packed.scale_row_bytes : 0;
    }

    static EW_DEVICE u32 thread() { return threadIdx.x % kWarpgroupThreads; }
    static EW_DEVICE u32 part() { return thread() / kStageStrips<Cfg>; }
};

// A lane's codes of one output in one packed k-block.
template <class Decoder>
EW_DEVICE void load_codes(u32 (&words)[4], u32 address) {
    if constexpr (Decoder::kBits == 6) {
#pragma unroll
        for (u32 word = 0; word < 3; ++word) words[word] = load_shared_word(address + 4 * word);
        words[3] = fourth_word(words[0], words[1], words[2]);
    } else if constexpr (Decoder::kBits == 8) {
        const uint4 four = load_shared(address);
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    } else {
        const uint2 pair = load_shared_pair(address);
        words[0] = pair.x, words[1] = pair.y;
    }
}

// A warp's two strips of each of two blocks. In each k-block `fetch` comes first, and then `decode` in order.
template <class Cfg>
struct CodeReader {
    using Decoder = typename Cfg::Decoder;
    static constexpr u32 kWords = kCodeBytes<Cfg> / 16, kStripBytes = kStripOutputs * kCodeBytes<Cfg>;
    const PackedParams& packed;
    u32 codes_offset, groups_offset;
    u32 words[2][2][4];  // by block and strip
    Decoder decoder;
    u32 groups_address;

    // `tile` says which of the stage's tiles of weights.
    EW_DEVICE CodeReader(const GemmParams& p, u32 tile) : packed(p.packed) {
        const u32 lane = lane_index(), strip = tile * 16 + threadIdx.x / kWarpLanes % 4 * 2;
        codes_offset = strip * kStripBytes + lane * kWords * 4;
        const u32 own = Decoder::lane_offset(packed, lane, kHalfScaleBytes<Cfg>);
        groups_offset = kGroupsOffset<Cfg> + strip * kStripScaleBytes<Cfg> + own;
    }

    EW_DEVICE void fetch(u32 stage) {
        groups_address = stage + groups_offset;
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            load_codes<Decoder>(words[i / 2][i % 2], stage + codes_offset + (i / 2 * 8 + i % 2) * kStripBytes);
        decoder.load_scales(packed, groups_address, 2 * kHalfScaleBytes<Cfg>);
    }

    // Gives the first operand of `mma` for each block, and for each slice of sixteen inputs from `first` on.
    template <u32 kSlices>
    EW_DEVICE void decode(u32 (&weights)[kSlices][2][4], u32 first) {
#pragma unroll
        for (u32 k = 0; k < kSlices; ++k) decode_slice(weights[k], first + k);
        decoder.finish(weights, first, 0);
    }

    EW_DEVICE void decode_slice(u32 (&weights)[2][4], u32 k) {
        // Byte scales hold both halves of a k-block side by side.
        if (k == 2 && !kByteScales<Decoder> && splits_k_blocks(packed)) groups_address += kHalfScaleBytes<Cfg>;
        if constexpr (Decoder::kScaling == Scaling::kPerGroup) {
            if (k == 2) decoder.load_scales(packed, groups_address, 2 * kHalfScaleBytes<Cfg>);
        }
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u32 block = i / 2, strip = i % 2;
            const u32 scale = groups_address + (block * 8 + strip) * kStripScaleBytes<Cfg>;
            u32 pairs[2];
            decoder.decode_slice(pairs, packed, words[block][strip], block, strip, k, scale, 2 * kHalfScaleBytes<Cfg>);
            weights[block][strip] = pairs[0], weights[block][strip + 2] = pairs[1];
        }
    }
};

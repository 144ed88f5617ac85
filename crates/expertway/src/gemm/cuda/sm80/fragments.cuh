// How a warpgroup copies 16-bit or FP8 weights into a stage, and how a warp loads the operands of `mma` from one.
#pragma once
#include "gemm/cuda/common/gemm.cuh"

template <class Cfg>
constexpr bool kHasFp8Weights = Cfg::kMainLoop == MainLoop::kFp8;

// FP8 weights that meet 16-bit rows fill the first half of each line, and are decoded on their way to the registers.
template <class Cfg>
constexpr bool kDecodes = kHasFp8Weights<Cfg> && !kIsFp8<Cfg>;

// Copies one `block` of a k-block. What lies outside the weights is not read, and arrives as zeros.
template <class Cfg>
EW_DEVICE void copy_weights(const GemmParams& p, const Tile& tile, const Extent<Cfg>& extent, u32 stage, u32 k_block,
                            u32 block) {
    constexpr u32 kBytes = kHasFp8Weights<Cfg> ? 1 : 2, kPieceWeights = 16 / kBytes,
                  kPieces = kBlockK<Cfg> / kPieceWeights;
    const u32 piece = threadIdx.x % kPieces, first_line = threadIdx.x % kWarpgroupThreads / kPieces;
    const u32 end = extent.first + extent.count, missing = kIsWgrad16<Cfg> ? extent.missing(k_block) : 0;
    const u32 lines = Cfg::kTransposed ? end : p.n, line_length = Cfg::kTransposed ? p.n : end;
    const u32 output = first_output<Cfg>(p, tile.n_tile, block), input = extent.start(k_block);
    const int line = (Cfg::kTransposed ? input : output) + first_line - missing;
    const u32 column = (Cfg::kTransposed ? output : input) + piece * kPieceWeights;
    // Inputs come in whole pieces, which spares each copy several instructions.
    const u32 bytes = column >= line_length                ? 0
                      : Cfg::kTransposed && !kIsWgrad<Cfg> ? min(line_length - column, kPieceWeights) * kBytes
                                                           : 16;
    const u8* source = p.weights.data + (kIsWgrad<Cfg> ? 0 : tile.group * p.weights.group_stride) +
                       line * p.weights.stride + column * kBytes;
#pragma unroll
    for (u32 i = 0; i < kSliceN; i += kWarpgroupThreads / kPieces) {
        const bool exists = kIsWgrad16<Cfg> ? first_line + i >= missing : line + i < lines;
        copy_async(stage + block * kSliceBytes + swizzled(first_line, piece) + i * kLineBytes,
                   source + i * p.weights.stride, exists ? bytes : 0);
    }
}

// This warp's sixteen outputs of a block, for the inputs of a k-block's MMA `k`: 16 of them, or 32 with FP8 rows.
template <class Cfg>
EW_DEVICE void load_weights(u32 (&weights)[4], u32 block, u32 k) {
    const u32 warp = threadIdx.x / kWarpLanes % 4, lane = lane_index();
    if constexpr (kDecodes<Cfg>) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u32 word =
                load_shared_word(block + swizzled(16 * warp + lane / 4 + i % 2 * 8, k) + i / 2 * 8 + lane / 2 % 2 * 4);
            weights[i] = widen_e4m3<typename Cfg::Element>(word >> lane % 2 * 16);
        }
    } else if constexpr (Cfg::kTransposed) {
        load_matrices<true>(weights, block + swizzled(16 * k + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
    } else {
        load_matrices<false>(weights, block + swizzled(16 * warp + lane % 16, 2 * k + lane / 16));
    }
}

// The sixteen rows from `row` on, for the same inputs.
template <class Cfg>
EW_DEVICE void load_rows(u32 (&rows)[4], u32 stage, u32 row, u32 k) {
    const u32 lane = lane_index(), odd_matrix = lane / 8 % 2, late_matrix = lane / 16;
    const u32 offset = kIsWgrad16<Cfg>
                           ? row / 64 * kSliceBytes + swizzled(16 * k + lane % 16, row % 64 / 8 + late_matrix)
                           : row * kLineBytes + swizzled(late_matrix * 8 + lane % 8, 2 * k + odd_matrix);
    load_matrices<kIsWgrad16<Cfg>>(rows, stage + kRowsOffset<Cfg> + offset);
}

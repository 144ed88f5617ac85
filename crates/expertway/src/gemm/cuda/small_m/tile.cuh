// A warp's tile in the small-M kernel: two blocks of sixteen outputs, each of two strips. Lane `l` reads row `l / 4` of
// the tile, and output `l / 4` of each strip.
//
// A reader cuts the inputs into chunks of `kInputs`. It loads a chunk's `Weights` and `Rows`, and multiplies them. It
// calls `arrived` just after its first use of them.
#pragma once
#include "gemm/cuda/common/gemm.cuh"
#include "ptx/mma.cuh"

constexpr u32 kSmallTileM = 8;
constexpr u32 kSmallBlockN = 2 * kStripOutputs;
constexpr u32 kSmallStrips = 4;

using SmallSums = float[2][4];

struct SmallTile : Tile {
    u32 token;  // of this lane's row, if the kernel sorts the slots itself

    EW_DEVICE u32 first_output(const GemmParams& p, u32 block) const {
        if (p.epilogue.gating == Gating::kHalves) return block * p.epilogue.width + n_tile * kSmallBlockN;
        return (2 * n_tile + block) * kSmallBlockN;
    }

    // Outputs and rows that do not exist repeat the last. Their results are never stored.
    EW_DEVICE u32 output(const GemmParams& p, u32 strip) const {
        return min(first_output(p, strip / 2) + strip % 2 * kStripOutputs + lane_index() / 4, p.n - 1);
    }

    EW_DEVICE u32 source_row(const GemmParams& p) const {
        const u32 row = first_row + min(lane_index() / 4, rows - 1);
        if (p.small_m.slots.rows) return token;
        return p.x.gather ? __ldcg(p.x.gather + row) : row;
    }

    EW_DEVICE const u8* weights(const GemmParams& p) const { return p.weights.data + group * p.weights.group_stride; }
};

EW_DEVICE u32 word_of(const uint4* pieces, u32 index) {
    const uint4& piece = pieces[index / 4];
    return index % 4 == 0 ? piece.x : index % 4 == 1 ? piece.y : index % 4 == 2 ? piece.z : piece.w;
}

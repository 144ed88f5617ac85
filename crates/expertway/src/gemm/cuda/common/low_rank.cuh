// Adds a low-rank product to a tile's sums, with warp-wide MMAs on operands that come straight from global memory.
//
// A lane loads four neighbouring ranks. That gives an MMA its inputs in another order, but the same for both operands.
#pragma once
#include "gemm/cuda/common/gemm.cuh"
#include "ptx/mma.cuh"

// Sixteen ranks of both operands. Rows and outputs that do not exist repeat the last.
template <class T>
struct LowRankStep {
    const u16 *rows, *weights;
    u32 row_stride, rank, last_row, last_output;

    EW_DEVICE uint2 of_row(u32 row) const {
        return *reinterpret_cast<const uint2*>(rows + min(row, last_row) * row_stride);
    }
    EW_DEVICE uint2 of_output(u32 output) const {
        return *reinterpret_cast<const uint2*>(weights + u64{min(output, last_output)} * rank);
    }
    // `top` and `bottom` are of the lines `lane / 4` and eight further on, and `other` is of the other side.
    static EW_DEVICE void add(float* sums, uint2 top, uint2 bottom, uint2 other) {
        mma<T>(sums, {top.x, bottom.x, top.y, bottom.y}, other.x, other.y);
    }
};

// Calls `body` with each `LowRankStep` of a tile, if the GEMM has a low-rank product.
template <class Cfg, class Body>
EW_DEVICE void for_each_low_rank_step(const GemmParams& p, u32 group, u32 first_row, u32 rows, const Body& body) {
    const LowRankParams& low = p.epilogue.low_rank;
    const auto run = [&](auto element) {
#pragma unroll 1
        for (u32 first = 0; first < low.rank; first += 16) {
            const u32 own = first + lane_index() % 4 * 4;
            body(LowRankStep<decltype(element)>{low.rows + u64{first_row} * low.row_stride + own,
                                                low.weights + group * low.group_stride + own, low.row_stride, low.rank,
                                                rows - 1, p.n - 1});
        }
    };
    if (!low.rank) return;
    if constexpr (kIsFp8<Cfg>) {
        p.epilogue.rounds_to_bf16 ? run(BF16{}) : run(F16{});
    } else {
        run(typename Cfg::Element{});
    }
}

// Brings the first ranks of a tile's operands near, so that its epilogue does not wait for them. A warpgroup calls
// this.
template <class Cfg>
EW_DEVICE void prefetch_low_rank(const GemmParams& p, const Tile& tile) {
    const LowRankParams& low = p.epilogue.low_rank;
    if (kIsWgrad<Cfg> || !low.rank) return;
    const u32 thread = threadIdx.x % kWarpgroupThreads;
    const u32 output = min(first_output<Cfg>(p, tile.n_tile, thread / kSliceN) + thread % kSliceN, p.n - 1);
    prefetch_to_l1(low.weights + tile.group * low.group_stride + u64{output} * low.rank);
#pragma unroll
    for (u32 first = 0; first < Cfg::kTileM; first += kWarpgroupThreads)
        prefetch_to_l1(low.rows + u64{tile.first_row + min(first + thread, tile.rows - 1)} * low.row_stride);
}

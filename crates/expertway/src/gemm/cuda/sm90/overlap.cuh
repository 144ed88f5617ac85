// Lets a layer's down GEMM fill the SMs that the last wave of gate/up leaves idle, and an exchange run beside either.
//
// Tiles are claimed in order. A math warp of gate/up raises one counter as it leaves the first half of the rows. The
// down GEMM waits for that counter as it starts, and for the end of gate/up only when it reaches the second half.
#pragma once
#include "gemm/cuda/common/gemm.cuh"
#include "ptx/bulk.cuh"
#include "ptx/counter.cuh"

EW_DEVICE bool is_late(const GemmParams& p, const SwizzleGroup& swizzle) {
    return swizzle.first_row > p.schedule.rows / 2;
}

// Each math warp calls this once.
EW_DEVICE void finish_early_rows(const GemmParams& p) {
    __syncwarp();
    if (p.overlap.finished && !p.overlap.awaited && lane_index() == 0) raise_count(p.overlap.finished);
}

// Makes what gate/up has published visible to both this thread's loads and TMA's.
EW_DEVICE void acquire_rows(const GemmParams& p) {
    await_count(p.overlap.finished, p.overlap.awaited);
    fence_async_proxy();
}

// In place of `follow_previous_kernel`, which the producer must still call before it ends.
EW_DEVICE void await_early_rows(const GemmParams& p) {
    if (p.overlap.pullers) return;
    if (!p.overlap.awaited) return follow_previous_kernel();
    start_next_kernel();
    acquire_rows(p);
}

// Each warp of the producer calls this before it gathers a tile's rows. Once all have arrived, the second launch
// starts.
EW_DEVICE void await_arrival(const GemmParams& p, const Tile& tile) {
    if (!p.overlap.pullers) return;
    const u32* word = p.overlap.arrived + lane_index() % p.overlap.pullers;
    if (__all_sync(kAllLanes, await_count(word, tile.first_row + tile.rows) == ~0u)) start_next_kernel();
    __syncwarp();
}

// A math warp has stored all its tiles before the swizzle group of `row`.
EW_DEVICE void publish_reached(const GemmParams& p, u32 row) {
    constexpr u32 kMathWarps = 2 * kWarpgroupThreads / kWarpLanes;
    __syncwarp();
    if (lane_index() == 0) publish_count(p.overlap.reached + blockIdx.x * kMathWarps + threadIdx.x / kWarpLanes, row);
}

EW_DEVICE void await_late_rows(const GemmParams& p) {
    if (p.overlap.awaited) follow_previous_kernel(), acquire_rows(p);
}

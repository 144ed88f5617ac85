// The warp that claims tiles and loads their weights. It never waits for rows, so its loads go on across tiles, and
// start before the previous GEMM has made this one's rows.
#pragma once
#include "gemm/cuda/few_rows/pipeline.cuh"

// Where a block of a k-block lies in the weights' map.
template <class Cfg>
EW_DEVICE uint3 corner_of(const GemmParams& p, const Tile& tile, u32 block, u32 k_block) {
    const u32 output = first_output_of(p, tile.n_tile, block), input = k_block * kStageK<Cfg>;
    if (kIsPacked<Cfg>) return {k_block * (kStripOutputs * kOutputBytes<Cfg> / 4), output / kStripOutputs, tile.group};
    return {Cfg::kTransposed ? output : input, Cfg::kTransposed ? input : output, tile.group};
}

template <class Cfg>
EW_DEVICE void load_stage(const GemmParams& p, const Tile& tile, u32 k_block, const Stages& stages, u64 policy) {
    constexpr u32 kBoxBytes = kSliceN * kOutputBytes<Cfg>;
    const u32 blocks = 2 * p.few_rows.weight_tiles;
    if (k_block == 0) stages.write_task(FewRowsTask::of(tile));
    barrier_arrive(stages.posted());
    barrier_arrive_expecting(stages.full(), blocks * kBoxBytes);
#pragma unroll
    for (u32 block = 0; block < 4; ++block) {
        if (block == blocks) break;
        copy_box(stages.data + block * kBoxBytes, p.weights_map, corner_of<Cfg>(p, tile, block, k_block), stages.full(),
                 policy);
    }
}

// A claim is a row tile against a `span` of tiles of weights, which is long enough to hide the making of the next.
template <class Cfg>
EW_DEVICE void load_weights(const GemmParams& p, Stages stages) {
    // The k-blocks that are still to be loaded when the next claim is made.
    constexpr u32 kLeadBlocks = 3;
    const Schedule& schedule = p.schedule;
    const u32 k_blocks = divide_up(p.k, kStageK<Cfg>), step = p.few_rows.weight_tiles;
    const bool is_claimant = schedule.tile_counter && lane_index() == 0;
    u32 claimed = 0, work = blockIdx.x;
    // A block that follows another GEMM's may start long after the others, so it has no first tile of its own.
    const u32 assigned = p.overlap.awaited ? 0 : gridDim.x;
    increment_if(is_claimant && !assigned, schedule.tile_counter, claimed);
    if (!assigned) work = __shfl_sync(kAllLanes, claimed, 0);
    for (;;) {
        const SwizzleGroup swizzle = schedule.swizzle_group<false>(work, schedule.table.tile_rows);
        if (!__shfl_sync(kAllLanes, swizzle.rows, 0)) break;
        Tile tile = schedule.tile(work, swizzle, schedule.table.tile_rows);
        tile.n_tile *= p.few_rows.span;
        const u32 end = min(tile.n_tile + p.few_rows.span, divide_up(p.n, 2 * kSliceN));
        const u64 policy = weight_policy(p, tile.sole_reader, kIsPacked<Cfg>);
        u32 before_claim = max(divide_up(end - tile.n_tile, step) * k_blocks, kLeadBlocks) - kLeadBlocks;
        for (; tile.n_tile < end; tile.n_tile += step) {
#pragma unroll 1
            for (u32 k_block = 0; k_block < k_blocks; ++k_block, stages.next()) {
                stages.await_empty();
                if (elect_lane()) load_stage<Cfg>(p, tile, k_block, stages, policy);
                __syncwarp();
                increment_if(is_claimant && before_claim == 0, schedule.tile_counter, claimed);
                --before_claim;
            }
        }
        work = schedule.tile_counter ? assigned + __shfl_sync(kAllLanes, claimed, 0) : work + gridDim.x;
    }
    stages.await_empty();
    if (elect_lane()) stages.write_task({}), barrier_arrive(stages.posted()), barrier_arrive(stages.full());
}

// The dynamic tile scheduler: it hands the tiles to whichever cluster is ready for one. Tiles
// differ in cost, so fixed shares would end at different times, and blocks that share weights or rows in L2 would drift
// apart. A tile's result is the same wherever it is computed.
#pragma once
#include "gemm/cuda/sm90/pipeline.cuh"

// One producer thread of the cluster claims a tile by an atomic increment. It writes the tile's number to every block,
// in the word for the stage where that tile starts. No producer is a whole lap of the stages behind another. Numbers
// only grow, so a word that is above the last number is new.
template <class Cfg>
struct DynamicScheduler {
    // The k-blocks that a tile still has to load when the next is claimed, which hide the time that this takes.
    static constexpr u32 kLeadBlocks = 2;
    u32 claimed = 0;

    static EW_DEVICE bool is_claimant(const Schedule& schedule) {
        return schedule.tile_counter && threadIdx.x % kWarpgroupThreads == 0 && TileScheduler<Cfg>::rank() == 0;
    }

    EW_DEVICE void at_k_block(const Schedule& schedule, u32 k_block, u32 k_blocks) {
        increment_if(is_claimant(schedule) && k_block + kLeadBlocks == max(k_blocks, kLeadBlocks),
                     schedule.tile_counter, claimed);
    }

    // The tile after number `last`. Every loading thread calls this.
    EW_DEVICE u32 next(const GemmParams& p, Smem<Cfg> smem, const PipelineState<Cfg>& state, u32 last) const {
        const Schedule& schedule = p.schedule;
        const u32 clusters = (p.overlap.first_block + gridDim.x + p.overlap.later_blocks) / TileScheduler<Cfg>::kBlocks,
                  word = smem.claim(2 * state.stage + state.phase);
        if (!schedule.tile_counter) return last + clusters;
#pragma unroll
        for (u32 rank = 0; rank < TileScheduler<Cfg>::kBlocks; ++rank) {
            if (is_claimant(schedule)) store_in_block(word, rank, clusters + claimed);
        }
        __syncwarp();
        return await_above(word, last);
    }
};

// Hands the tiles of a wide plan to whichever cluster is ready for one. Tiles differ in cost, so fixed shares would end
// at different times, and blocks that share weights or rows in L2 would drift apart. A tile's result is the same
// wherever it is computed.
#pragma once
#include "gemm/cuda/sm90/pipeline.cuh"

// One loading thread of the cluster claims, and leaves the tile's number in every block, in a word for the place in the
// ring where that tile starts. No loader is a whole turn of the ring behind another. Numbers only grow, so a word that
// is above the last one is new.
template <class Cfg>
struct Claim {
    // The steps that a tile still has to load when the next is claimed, which hide the time that this takes.
    static constexpr u32 kLeadSteps = 2;
    u32 claimed = 0;

    static EW_DEVICE bool is_claimant(const Schedule& schedule) {
        return Cfg::kWide && schedule.claims && threadIdx.x % kWarpgroupThreads == 0 && Work<Cfg>::rank() == 0;
    }

    EW_DEVICE void at_step(const Schedule& schedule, u32 step, u32 steps) {
        increment_if(is_claimant(schedule) && step + kLeadSteps == max(steps, kLeadSteps), schedule.claims, claimed);
    }

    // The tile after number `last`. Every loading thread calls this.
    EW_DEVICE u32 next(const Schedule& schedule, Smem<Cfg> smem, const Cursor<Cfg>& cursor, u32 last) const {
        const u32 clusters = gridDim.x / Work<Cfg>::kBlocks, word = smem.claim(2 * cursor.stage + cursor.parity);
        if (!schedule.claims) return last + clusters;
#pragma unroll
        for (u32 rank = 0; rank < Work<Cfg>::kBlocks; ++rank) {
            if (is_claimant(schedule)) store_in_block(word, rank, clusters + claimed);
        }
        __syncwarp();
        return await_above(word, last);
    }
};

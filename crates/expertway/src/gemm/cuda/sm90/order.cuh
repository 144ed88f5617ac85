// How the two math warpgroups share the tensor cores. Barriers 1, 2 and 6 to 9 are those of their
// epilogues, and with FP8 rows so is 3.
#pragma once
#include "ptx/base.cuh"

// Keeps the tensor cores busy through the epilogues of two warpgroups that share their stages. The second stands still
// before a tile's last `kLead` k-blocks until the first has issued all of its own. It then has the cores while the
// first stores, and the first has them for the next tile while the second stores.
template <class Cfg>
struct Stagger {
    static constexpr u32 kBarrier = 3, kLead = 3;
    static_assert(kLead <= Cfg::kStages, "the first warpgroup would wait for a stage that the second holds");
    u32 pause_block = ~0u, signal_block = ~0u;

    // With no more k-blocks than stages, the first could signal twice before the second has waited once.
    EW_DEVICE Stagger(u32 k_blocks, u32 warpgroup) {
        if (k_blocks <= Cfg::kStages) return;
        if (warpgroup == 0) signal_block = k_blocks - 1;
        if (warpgroup == 1) pause_block = k_blocks - kLead;
    }

    EW_DEVICE bool pauses_before(u32 k_block) const { return k_block == pause_block; }
    static EW_DEVICE void pause() { sync_warpgroup_pair(kBarrier); }
    EW_DEVICE void has_issued(u32 k_block) const {
        if (k_block == signal_block) arrive_in_warpgroup_pair(kBarrier);
    }
};

// Has the two math warpgroups issue MMAs strictly in turn. Each calls `take` and `pass` equally often.
struct Alternation {
    static constexpr u32 kFirstBarrier = 4;

    static EW_DEVICE void take(u32 warpgroup) { sync_warpgroup_pair(kFirstBarrier + warpgroup); }
    static EW_DEVICE void pass(u32 warpgroup) { arrive_in_warpgroup_pair(kFirstBarrier + 1 - warpgroup); }
    static EW_DEVICE void begin(u32 warpgroup) {
        if (warpgroup == 1) pass(warpgroup);
    }
    static EW_DEVICE void end(u32 warpgroup) {
        if (warpgroup == 0) take(warpgroup);
    }
};

// How the two math warpgroups of a wide plan share the tensor cores. Barriers 1, 2 and 6 to 9 are those of their
// epilogues.
#pragma once
#include "ptx/base.cuh"

// Keeps the tensor cores busy through the epilogues of two warpgroups that share their stages. The second stands still
// before a tile's last `kLead` steps until the first has issued all of its own. It then has the cores while the first
// stores, and the first has them for the next tile while the second stores.
template <class Cfg>
struct Stagger {
    static constexpr u32 kBarrier = 3, kLead = Cfg::kWide ? 3 : 0;
    static_assert(kLead <= Cfg::kStages, "the first warpgroup would wait for a stage that the second holds");
    u32 pause_step = ~0u, signal_step = ~0u;

    // With no more steps than stages, the first could signal twice before the second has waited once.
    EW_DEVICE Stagger(u32 steps, u32 warpgroup) {
        if (!kLead || steps <= Cfg::kStages) return;
        if (warpgroup == 0) signal_step = steps - 1;
        if (warpgroup == 1) pause_step = steps - kLead;
    }

    EW_DEVICE bool pauses_before(u32 step) const { return kLead && step == pause_step; }
    static EW_DEVICE void pause() { sync_warpgroup_pair(kBarrier); }
    EW_DEVICE void has_issued(u32 step) const {
        if (kLead && step == signal_step) arrive_in_warpgroup_pair(kBarrier);
    }
};

// Has the two math warpgroups issue products strictly in turn. Each calls `take` and `pass` equally often.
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

// The protocol of `protocol/mod.rs`, with a thread for each peer. A gate opens a half, and the worker after it closes
// it.
//
// The first fault is recorded on the panel and in `failed`, after which no kernel of this rank waits or signals.
#pragma once
#include "exchange/cuda/layout.cuh"
#include "ptx/system.cuh"

// How often a waiting thread reads the panel, which is across the PCIe bus.
constexpr u64 kLookPeriodNs = 100000;
constexpr u64 kLingerNs = 1000000000;

enum class Half { kSend, kReceive };

EW_DEVICE u64& step_number(const Team& team, Half half) {
    return half == Half::kSend ? team.own().progress.sent : team.own().progress.received;
}

// Whether this thread stands for a rank that is not masked.
EW_DEVICE bool is_peer(const Team& team) {
    return threadIdx.x < team.ranks && !team.own().progress.masked[threadIdx.x];
}

// Returns whether any thread of the block has a cause. If so, the highest is recorded, and blames their ranks.
EW_DEVICE bool report(const Team& team, Cause cause) {
    __shared__ u32 worst;
    if (threadIdx.x == 0) worst = 0;
    if (!__syncthreads_or(cause != Cause::kNone)) return false;
    atomicMax(&worst, static_cast<u32>(cause));
    __syncthreads();
    Fault& fault = team.panel->fault;
    if (static_cast<u32>(cause) == worst) {
        fault.blamed[cause == Cause::kEvicted ? load_relaxed_sys(&team.own().evicted_by) - 1 : threadIdx.x] = 1;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        team.own().failed = 1;
        store_release_sys(&fault.kind, worst);
    }
    return true;
}

// Waits until `flag` reaches `needed`. `stop` ends the waits of all threads.
EW_DEVICE Cause await_peer(const Team& team, u32 peer, const u64* flag, u64 needed, const volatile u32& stop) {
    const u64 start = now_ns();
    u64 waited = 0, next_look = kLookPeriodNs;
    Cause cause = Cause::kNone;
    while (cause == Cause::kNone && !stop && load_acquire_sys(flag) < needed) {
        waited = max(now_ns(), start) - start;
        if (waited < next_look) continue;
        next_look = waited + kLookPeriodNs;
        const bool gone = load_acquire_sys(&team.panel->gone[peer]);
        if (load_acquire_sys(flag) >= needed) break;
        if (waited >= load_relaxed_sys(&team.panel->timeout_ns)) cause = Cause::kLate;
        if (gone) cause = Cause::kGone;
        if (load_relaxed_sys(&team.own().evicted_by)) cause = Cause::kEvicted;
        if (load_acquire_sys(&team.panel->gone[team.rank])) cause = Cause::kInterrupted;
    }
    if (waited) team.own().progress.wait_ns[peer] += waited;
    return cause;
}

// Masks `peer` once it is sure to touch no buffer again.
EW_DEVICE Cause evict(const Team& team, u32 peer) {
    Control& theirs = *team.windows[peer];
    store_relaxed_sys(&theirs.evicted_by, team.rank + 1);
    fence_sc_sys();
    const u64 start = now_ns();
    while (load_acquire_sys(&theirs.busy)) {
        const u64 waited = max(now_ns(), start) - start, timeout = load_relaxed_sys(&team.panel->timeout_ns);
        if (load_acquire_sys(&team.panel->gone[peer]) && waited >= min(kLingerNs, timeout / 4)) break;
        if (waited >= timeout) return Cause::kLate;
    }
    team.own().progress.masked[peer] = 1;
    return Cause::kNone;
}

// Waits until this half of the next step may use its buffers, and returns whether it may. The whole block calls this.
EW_DEVICE bool open_half(const Step& step, Half half) {
    __shared__ u32 stop;
    const Team& team = step.team;
    Control& own = team.own();
    const u64 sent = own.progress.sent, received = own.progress.received;
    const bool in_turn = half == Half::kSend ? sent - received < kDepth
                                             : received < sent && own.tickets[received % kDepth] == step.ticket;
    if (threadIdx.x == 0) stop = 0;
    if (__syncthreads_or(own.failed)) return false;

    Cause cause = Cause::kNone;
    if (is_peer(team) && !in_turn) {
        cause = Cause::kOrder;
    } else if (is_peer(team)) {
        const u64* flag = &(half == Half::kSend ? own.done : own.ready)[threadIdx.x];
        const u64 needed = half == Half::kSend ? sent + 1 - min(sent + 1, static_cast<u64>(kDepth)) : received + 1;
        cause = await_peer(team, threadIdx.x, flag, needed, stop);
        if ((cause == Cause::kLate || cause == Cause::kGone) && step.may_mask()) cause = evict(team, threadIdx.x);
        // Every late rank is named, each when its own wait ends.
        if (cause > Cause::kLate) atomicExch(&stop, 1);
    }
    if (report(team, cause)) return false;
    if (!team.masks) return true;
    if (threadIdx.x == 0) {
        store_relaxed_sys(&own.busy, 1);
        fence_sc_sys();
        if (load_relaxed_sys(&own.evicted_by)) {
            store_release_sys(&own.busy, 0);
            cause = Cause::kEvicted;
        }
    }
    return !report(team, cause);
}

// Every thread of the grid calls this after its last access. The last block to finish tells all ranks.
EW_DEVICE void close_half(const Team& team, Half half, u64 number) {
    Control& own = team.own();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && increment_acq_rel_sys(&own.finished_blocks) == gridDim.x - 1)) return;
    if (is_peer(team)) {
        Control& theirs = *team.windows[threadIdx.x];
        store_release_sys(&(half == Half::kSend ? theirs.ready : theirs.done)[team.rank], number + 1);
    }
    if (threadIdx.x == 0) {
        own.finished_blocks = 0;
        step_number(team, half) = number + 1;
        if (team.masks) store_release_sys(&own.busy, 0);
    }
}

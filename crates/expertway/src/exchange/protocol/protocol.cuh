// The protocol of `protocol/mod.rs`, with a thread for each peer. A gate opens a half, and the worker after it closes
// it.
//
// The first fault is recorded on the panel and in `failed`, after which no kernel of this rank waits or signals.
#pragma once
#include "exchange/layout/layout.cuh"
#include "ptx/system.cuh"

// How often a waiting thread reads the panel, which is across the PCIe bus.
constexpr u64 kLookPeriodNs = 100000;
constexpr u64 kLingerNs = 1000000000, kGraceNs = 1000000000;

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
    if (static_cast<u32>(cause) == worst) fault.blamed[threadIdx.x] = 1;
    __syncthreads();
    if (threadIdx.x == 0) {
        team.own().failed = 1;
        store_release_sys(&fault.kind, worst);
    }
    return true;
}

// As `report`, for a cause that thread `thread` has, with the values that explain it.
EW_DEVICE bool report(const Team& team, u32 thread, Cause cause, u32 field, u32 mine, u32 theirs) {
    Fault& fault = team.panel->fault;
    if (threadIdx.x == thread && cause != Cause::kNone) fault.field = field, fault.mine = mine, fault.theirs = theirs;
    return report(team, threadIdx.x == thread ? cause : Cause::kNone);
}

// Waits until `peer` has `arrived`. `stop` ends the waits of all threads.
template <class Arrived>
EW_DEVICE Cause await_peer(const Team& team, u32 peer, const volatile u32& stop, const Arrived& arrived) {
    const u64 start = now_ns();
    u64 waited = 0, next_look = kLookPeriodNs;
    Cause cause = Cause::kNone;
    while (cause == Cause::kNone && !stop && !arrived()) {
        waited = max(now_ns(), start) - start;
        if (waited < next_look) continue;
        next_look = waited + kLookPeriodNs;
        const bool gone = load_acquire_sys(&team.panel->gone[peer]);
        if (arrived()) break;
        if (waited >= load_relaxed_sys(&team.panel->timeout_ns) + team.has_guests() * kGraceNs) cause = Cause::kLate;
        if (gone) cause = Cause::kGone;
        if (load_acquire_sys(&team.panel->gone[team.rank])) cause = Cause::kInterrupted;
    }
    if (waited) team.own().progress.wait_ns[peer] += waited;
    return cause;
}

EW_DEVICE bool is_shut_out_by(const Team& team, u32 peer) {
    return load_relaxed_sys(&team.own().shut_by[peer]) != team.own().progress.admitted[peer];
}

// Tells `peer` that this rank masks it, or no longer does.
EW_DEVICE void toggle_shut(const Team& team, u32 peer) {
    u64* word = &team.windows[peer]->shut_by[team.rank];
    store_release_sys(word, load_relaxed_sys(word) + 1);
}

EW_DEVICE u64 linger_ns(const Team& team) { return min(kLingerNs, load_relaxed_sys(&team.panel->timeout_ns) / 4); }

// Masks `peer` once it is sure to touch no buffer again.
EW_DEVICE Cause evict(const Team& team, u32 peer) {
    toggle_shut(team, peer);
    fence_sc_sys();
    const u64 start = now_ns();
    while (load_acquire_sys(&team.windows[peer]->busy)) {
        const u64 waited = max(now_ns(), start) - start;
        if (load_acquire_sys(&team.panel->gone[peer]) && waited >= linger_ns(team)) break;
        if (waited >= load_relaxed_sys(&team.panel->timeout_ns)) return Cause::kLate;
    }
    team.own().progress.masked[peer] = 1;
    if (team.mask_table) team.mask_table[peer] = 1;
    return Cause::kNone;
}

// Waits until this thread's peer has `arrived` or, if that is allowed, has been masked.
template <class Arrived>
EW_DEVICE Cause wait_for(const Team& team, bool may_mask, u32& stop, const Arrived& arrived) {
    Cause cause = await_peer(team, threadIdx.x, stop, arrived);
    if ((cause == Cause::kLate || cause == Cause::kGone) && may_mask) cause = evict(team, threadIdx.x);
    // Every late rank is named, each when its own wait ends.
    if (cause > Cause::kLate) atomicExch(&stop, 1);
    return cause;
}

// Masks the ranks that the table names. With nothing in flight, also lets the others back in.
EW_DEVICE bool follow_table(const Team& team, bool idle, u64 received, u32& stop) {
    __shared__ u64 furthest;
    Control& own = team.own();
    const u32 peer = threadIdx.x;
    const bool wanted = peer < team.ranks && team.mask_table[peer];
    bool rejoined = idle && peer < team.ranks && !wanted && own.progress.masked[peer];
    if (rejoined) {
        own.progress.masked[peer] = 0;
        store_release_sys(&team.windows[peer]->done[team.rank], received);
        toggle_shut(team, peer);
    }
    if (threadIdx.x == 0) furthest = received;
    __syncthreads();

    Cause cause = Cause::kNone;
    if (is_peer(team) && wanted) {
        // A sound rank gets a moment to receive what it has been sent.
        const u64 end = now_ns() + linger_ns(team);
        while (load_acquire_sys(&own.done[peer]) < received && !load_acquire_sys(&team.panel->gone[peer])) {
            if (now_ns() >= end) break;
        }
        cause = evict(team, peer);
    } else if (is_peer(team) && idle) {
        u64 shut = own.progress.admitted[peer];
        cause = wait_for(team, true, stop, [&] { return (shut = load_acquire_sys(&own.shut_by[peer])) % 2 == 0; });
        if (is_peer(team) && shut != own.progress.admitted[peer]) own.progress.admitted[peer] = shut, rejoined = true;
    }
    if (report(team, cause)) return false;
    if (!__syncthreads_or(rejoined)) return true;
    if (is_peer(team)) atomicMax(&furthest, load_acquire_sys(&own.done[peer]));
    __syncthreads();
    if (is_peer(team)) store_release_sys(&team.windows[peer]->done[team.rank], furthest);
    if (threadIdx.x == 0) own.progress.sent = own.progress.received = furthest, own.progress.rejoined = furthest + 1;
    __syncthreads();
    return true;
}

// Sets `busy`, once no rank that this one relies on has masked it.
EW_DEVICE bool take_lease(const Step& step) {
    const Team& team = step.team;
    while (true) {
        if (threadIdx.x == 0) {
            store_relaxed_sys(&team.own().busy, 1);
            fence_sc_sys();
        }
        __syncthreads();
        const bool matters = team.mask_table ? is_peer(team) : threadIdx.x < team.ranks;
        const bool shut_out = matters && is_shut_out_by(team, threadIdx.x);
        if (!__syncthreads_or(shut_out)) return true;
        if (threadIdx.x == 0) store_release_sys(&team.own().busy, 0);
        __syncthreads();
        Cause cause = Cause::kNone;
        if (shut_out) cause = team.mask_table && step.may_mask() ? evict(team, threadIdx.x) : Cause::kEvicted;
        if (report(team, cause)) return false;
    }
}

// Waits until this half of the next step, whose `number` it sets, may use its buffers, and returns whether it may. The
// whole block calls this.
EW_DEVICE bool open_half(const Step& step, Half half, u64& number) {
    __shared__ u32 stop;
    const Team& team = step.team;
    Control& own = team.own();
    const u64 sent = own.progress.sent, received = own.progress.received;
    const bool in_turn = half == Half::kSend ? sent - received < kDepth
                                             : received < sent && own.tickets[received % kDepth] == step.ticket;
    number = half == Half::kSend ? sent : received;
    if (threadIdx.x == 0) stop = 0;
    // What a host is about to send may be incomplete, if the network has failed or has been stopped.
    if (threadIdx.x == 0 && half == Half::kSend && team.has_guests() &&
        (load_acquire_sys(&team.panel->far_fault.kind) | load_acquire_sys(&team.panel->gone[team.rank]))) {
        own.failed = 1;
    }
    if (__syncthreads_or(own.failed)) return false;
    if (!in_turn) return !report(team, threadIdx.x == team.rank ? Cause::kOrder : Cause::kNone);
    if (team.mask_table) {
        if (!follow_table(team, half == Half::kSend && sent == received, received, stop)) return false;
        number = step_number(team, half);
    }

    Cause cause = Cause::kNone;
    if (is_peer(team)) {
        const u64* flag = &(half == Half::kSend ? own.done : own.ready)[threadIdx.x];
        const u64 needed = half == Half::kSend ? number + 1 - min(number + 1, static_cast<u64>(kDepth)) : number + 1;
        const i64 start = clock64();
        cause = wait_for(team, step.may_mask(), stop, [&] {
            return load_acquire_sys(flag) >= needed || (team.masks && is_shut_out_by(team, threadIdx.x));
        });
        if (half == Half::kReceive && step.waits)
            step.waits[team.members[threadIdx.x]] += (clock64() - start) * team.local_experts;
    }
    return !report(team, cause) && (!team.masks || take_lease(step));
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

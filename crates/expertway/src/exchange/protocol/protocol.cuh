// The protocol of `mod.rs`, with a thread for each peer. A wait kernel opens a phase, and the next worker closes it.
//
// The first fault is recorded on the status block and in `failed`, after which no kernel of this rank waits or signals.
#pragma once
#include "exchange/layout/layout.cuh"
#include "ptx/system.cuh"

// How often a waiting thread reads the status block, which is across the PCIe bus.
constexpr u64 kLookPeriodNs = 100000;
constexpr u64 kLingerNs = 1000000000, kGraceNs = 1000000000;

enum class Phase { kSend, kReceive };

EW_DEVICE u64& step_number(const Comm& comm, Phase phase) {
    return phase == Phase::kSend ? comm.own().progress.sent : comm.own().progress.received;
}

// Whether this thread stands for a rank that is not masked.
EW_DEVICE bool is_peer(const Comm& comm) {
    return threadIdx.x < comm.ranks && !comm.own().progress.masked[threadIdx.x];
}

// Returns whether any thread of the block has a cause. If so, records the highest, and blames the peers that have it.
EW_DEVICE bool report(const Comm& comm, Cause cause) {
    __shared__ u32 worst;
    if (threadIdx.x == 0) worst = 0;
    if (!__syncthreads_or(cause != Cause::kNone)) return false;
    atomicMax(&worst, static_cast<u32>(cause));
    __syncthreads();
    Fault& fault = comm.status->fault;
    if (static_cast<u32>(cause) == worst) fault.blamed[threadIdx.x] = 1;
    __syncthreads();
    if (threadIdx.x == 0) {
        comm.own().failed = 1;
        store_release_sys(&fault.kind, worst);
    }
    return true;
}

// As `report`, for a cause that thread `thread` has, with the values that explain it.
EW_DEVICE bool report(const Comm& comm, u32 thread, Cause cause, u32 field, u32 mine, u32 theirs) {
    Fault& fault = comm.status->fault;
    if (threadIdx.x == thread && cause != Cause::kNone) fault.field = field, fault.mine = mine, fault.theirs = theirs;
    return report(comm, threadIdx.x == thread ? cause : Cause::kNone);
}

// Waits until `peer` has `arrived`. `stop` ends the waits of all threads.
template <class Arrived>
EW_DEVICE Cause await_peer(const Comm& comm, u32 peer, const volatile u32& stop, const Arrived& arrived) {
    const u64 start = now_ns();
    u64 waited = 0, next_look = kLookPeriodNs;
    Cause cause = Cause::kNone;
    while (cause == Cause::kNone && !stop && !arrived()) {
        waited = max(now_ns(), start) - start;
        if (waited < next_look) continue;
        next_look = waited + kLookPeriodNs;
        const bool gone = load_acquire_sys(&comm.status->gone[peer]);
        if (arrived()) break;
        if (waited >= load_relaxed_sys(&comm.status->timeout_ns) + comm.spans_nodes() * kGraceNs) cause = Cause::kLate;
        if (gone) cause = Cause::kGone;
        if (load_acquire_sys(&comm.status->gone[comm.rank])) cause = Cause::kInterrupted;
    }
    if (waited) comm.own().progress.wait_ns[peer] += waited;
    return cause;
}

EW_DEVICE bool is_masked_by(const Comm& comm, u32 peer) {
    return load_relaxed_sys(&comm.own().masked_by[peer]) != comm.own().progress.admitted[peer];
}

// Tells `peer` that this rank masks it, or no longer does.
EW_DEVICE void toggle_mask(const Comm& comm, u32 peer) {
    u64* word = &comm.windows[peer]->masked_by[comm.rank];
    store_release_sys(word, load_relaxed_sys(word) + 1);
}

EW_DEVICE u64 linger_ns(const Comm& comm) { return min(kLingerNs, load_relaxed_sys(&comm.status->timeout_ns) / 4); }

// Masks `peer` once it is sure to touch no buffer again.
EW_DEVICE Cause evict(const Comm& comm, u32 peer) {
    toggle_mask(comm, peer);
    fence_sc_sys();
    const u64 start = now_ns();
    while (load_acquire_sys(&comm.windows[peer]->busy)) {
        const u64 waited = max(now_ns(), start) - start;
        if (load_acquire_sys(&comm.status->gone[peer]) && waited >= linger_ns(comm)) break;
        if (waited >= load_relaxed_sys(&comm.status->timeout_ns)) return Cause::kLate;
    }
    comm.own().progress.masked[peer] = 1;
    if (comm.mask_table) comm.mask_table[peer] = 1;
    return Cause::kNone;
}

// Waits until this thread's peer has `arrived` or, if that is allowed, has been masked.
template <class Arrived>
EW_DEVICE Cause wait_for(const Comm& comm, bool may_mask, u32& stop, const Arrived& arrived) {
    Cause cause = await_peer(comm, threadIdx.x, stop, arrived);
    if ((cause == Cause::kLate || cause == Cause::kGone) && may_mask) cause = evict(comm, threadIdx.x);
    // Every late rank is named, each when its own wait ends.
    if (cause > Cause::kLate) atomicExch(&stop, 1);
    return cause;
}

// Masks the ranks that the table names. With nothing in flight, also lets the others back in.
EW_DEVICE bool follow_table(const Comm& comm, bool idle, u64 received, u32& stop) {
    __shared__ u64 furthest;
    Control& own = comm.own();
    const u32 peer = threadIdx.x;
    const bool wanted = peer < comm.ranks && comm.mask_table[peer];
    bool rejoined = idle && peer < comm.ranks && !wanted && own.progress.masked[peer];
    if (rejoined) {
        own.progress.masked[peer] = 0;
        store_release_sys(&comm.windows[peer]->done[comm.rank], received);
        toggle_mask(comm, peer);
    }
    if (threadIdx.x == 0) furthest = received;
    __syncthreads();

    Cause cause = Cause::kNone;
    if (is_peer(comm) && wanted) {
        // A rank that is still working gets a moment to receive what it has been sent.
        const u64 end = now_ns() + linger_ns(comm);
        while (load_acquire_sys(&own.done[peer]) < received && !load_acquire_sys(&comm.status->gone[peer])) {
            if (now_ns() >= end) break;
        }
        cause = evict(comm, peer);
    } else if (is_peer(comm) && idle) {
        u64 mask_count = own.progress.admitted[peer];
        cause =
            wait_for(comm, true, stop, [&] { return (mask_count = load_acquire_sys(&own.masked_by[peer])) % 2 == 0; });
        if (is_peer(comm) && mask_count != own.progress.admitted[peer])
            own.progress.admitted[peer] = mask_count, rejoined = true;
    }
    if (report(comm, cause)) return false;
    if (!__syncthreads_or(rejoined)) return true;
    if (is_peer(comm)) atomicMax(&furthest, load_acquire_sys(&own.done[peer]));
    __syncthreads();
    if (is_peer(comm)) store_release_sys(&comm.windows[peer]->done[comm.rank], furthest);
    if (threadIdx.x == 0) own.progress.sent = own.progress.received = furthest, own.progress.rejoined = furthest + 1;
    __syncthreads();
    return true;
}

// Sets `busy`, once no rank that this one relies on has masked it.
EW_DEVICE bool take_lease(const Step& step) {
    const Comm& comm = step.comm;
    while (true) {
        if (threadIdx.x == 0) {
            store_relaxed_sys(&comm.own().busy, 1);
            fence_sc_sys();
        }
        __syncthreads();
        const bool matters = comm.mask_table ? is_peer(comm) : threadIdx.x < comm.ranks;
        const bool is_masked = matters && is_masked_by(comm, threadIdx.x);
        if (!__syncthreads_or(is_masked)) return true;
        if (threadIdx.x == 0) store_release_sys(&comm.own().busy, 0);
        __syncthreads();
        Cause cause = Cause::kNone;
        if (is_masked) cause = comm.mask_table && step.may_mask() ? evict(comm, threadIdx.x) : Cause::kEvicted;
        if (report(comm, cause)) return false;
    }
}

// Waits until this phase of the next step may use its buffers, and sets `number` to the step's. Returns false after a
// fault. The whole block calls this.
EW_DEVICE bool open_phase(const Step& step, Phase phase, u64& number) {
    __shared__ u32 stop;
    const Comm& comm = step.comm;
    Control& own = comm.own();
    const u64 sent = own.progress.sent, received = own.progress.received;
    const bool in_order = phase == Phase::kSend ? sent - received < kDepth
                                                : received < sent && own.tickets[received % kDepth] == step.ticket;
    number = phase == Phase::kSend ? sent : received;
    if (threadIdx.x == 0) stop = 0;
    // What a relay rank is about to send may be incomplete, if the network has failed or has been stopped.
    if (threadIdx.x == 0 && phase == Phase::kSend && comm.spans_nodes() &&
        (load_acquire_sys(&comm.status->network_fault.kind) | load_acquire_sys(&comm.status->gone[comm.rank]))) {
        own.failed = 1;
    }
    if (__syncthreads_or(own.failed)) return false;
    if (!in_order) return !report(comm, threadIdx.x == comm.rank ? Cause::kOrder : Cause::kNone);
    if (comm.mask_table) {
        if (!follow_table(comm, phase == Phase::kSend && sent == received, received, stop)) return false;
        number = step_number(comm, phase);
    }

    Cause cause = Cause::kNone;
    if (is_peer(comm)) {
        const u64* flag = &(phase == Phase::kSend ? own.done : own.ready)[threadIdx.x];
        const u64 needed = phase == Phase::kSend ? number + 1 - min(number + 1, static_cast<u64>(kDepth)) : number + 1;
        const i64 start = clock64();
        cause = wait_for(comm, step.may_mask(), stop, [&] {
            return load_acquire_sys(flag) >= needed || (comm.masks && is_masked_by(comm, threadIdx.x));
        });
        if (phase == Phase::kReceive && step.waits)
            step.waits[comm.members[threadIdx.x]] += (clock64() - start) * comm.local_experts;
    }
    return !report(comm, cause) && (!comm.masks || take_lease(step));
}

// Every thread of the grid calls this after its last access. The last block to finish tells all ranks.
EW_DEVICE void close_phase(const Comm& comm, Phase phase, u64 number) {
    Control& own = comm.own();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && increment_acq_rel_sys(&own.finished_blocks) == gridDim.x - 1)) return;
    if (is_peer(comm)) {
        Control& theirs = *comm.windows[threadIdx.x];
        store_release_sys(&(phase == Phase::kSend ? theirs.ready : theirs.done)[comm.rank], number + 1);
    }
    if (threadIdx.x == 0) {
        own.finished_blocks = 0;
        step_number(comm, phase) = number + 1;
        if (comm.masks) store_release_sys(&own.busy, 0);
    }
}

// Holds a stream back until a GEMM on another stream has signalled its rows. See `signals.rs`.
#include "exchange/protocol/protocol.cuh"

struct EW_REPR_C SignalParams {
    Comm comm;
    const u32* signals;
    const int* counts;  // null if every signal is awaited
    u32 experts, blocks, block_rows, threshold;
};

// It runs as one block.
EW_DEVICE void wait_for_signals(const SignalParams& p) {
    __shared__ u32 first_late;
    const Comm& comm = p.comm;
    const u32 total = p.experts * p.blocks;
    if (threadIdx.x == 0) first_late = total;
    if (__syncthreads_or(comm.own().failed)) return;
    const u64 start = now_ns();
    u64 next_look = kLookPeriodNs;
    Cause cause = Cause::kNone;
    for (u32 i = threadIdx.x; i < total && cause == Cause::kNone; i += blockDim.x) {
        if (p.counts && static_cast<int>(i % p.blocks * p.block_rows) >= p.counts[i / p.blocks]) continue;
        while (cause == Cause::kNone && load_acquire_sys(p.signals + i) < p.threshold) {
            const u64 waited = max(now_ns(), start) - start;
            if (waited < next_look) continue;
            next_look = waited + kLookPeriodNs;
            if (waited >= load_relaxed_sys(&comm.status->timeout_ns)) cause = Cause::kUnsignalled;
            if (load_acquire_sys(&comm.status->gone[comm.rank])) cause = Cause::kInterrupted;
        }
        if (cause != Cause::kNone) atomicMin(&first_late, i);
    }
    __syncthreads();
    const u32 late = first_late;
    if (late == total) return;
    // A fault blames the peer of the thread that reports it, and there are fewer peers than threads.
    const bool has_left = load_acquire_sys(&comm.status->gone[comm.rank]);
    report(comm, 0, has_left ? Cause::kInterrupted : Cause::kUnsignalled, late / p.blocks, p.threshold,
           load_acquire_sys(p.signals + late));
}

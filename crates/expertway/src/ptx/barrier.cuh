// Shared-memory barriers that count arrivals and bytes (sm_90 and later). Each is named by its shared address.
#pragma once
#include "ptx/base.cuh"

EW_DEVICE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes initialised barriers visible to the copy engine. A block-wide sync must follow.
EW_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Releases this thread's earlier accesses to whoever passes `barrier_wait`.
EW_DEVICE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives on the barrier at the same address in block `rank` of the cluster.
EW_DEVICE void barrier_arrive_in_block(u32 barrier, u32 rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
        "r"(rank)
        : "memory");
}

// Writes the word at the same address in block `rank` of the cluster, for `await_above`. It orders nothing else.
EW_DEVICE void store_in_block(u32 address, u32 rank, u32 word) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "st.relaxed.cluster.shared::cluster.b32 [remote], %2; }" ::"r"(address),
        "r"(rank), "r"(word)
        : "memory");
}

// Waits until the word at `address` is above `floor`, and returns it.
EW_DEVICE u32 await_above(u32 address, u32 floor) {
    u32 word;
    asm volatile(
        "{ .reg .pred old;\n"
        "WAIT: ld.relaxed.cluster.shared::cta.b32 %0, [%1];\n"
        "setp.le.u32 old, %0, %2;\n"
        "@old bra WAIT; }"
        : "=&r"(word)
        : "r"(address), "r"(floor)
        : "memory");
    return word;
}

// Waits for every thread of the cluster that has not exited.
EW_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Arrives, and keeps the phase open until tensor copies have delivered `bytes` more.
EW_DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once every `copy_async` that this thread has issued has landed.
EW_DEVICE void barrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase with this parity. A new barrier counts as having just ended a phase of parity 1.
EW_DEVICE void barrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra WAIT; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

// Orders ordinary and `copy_async` writes to shared memory that this thread has seen before its later WGMMA reads.
EW_DEVICE void fence_shared_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

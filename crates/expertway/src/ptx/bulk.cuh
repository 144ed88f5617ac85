// Copies of contiguous bytes by the tensor memory accelerator. Addresses and sizes are multiples of 16.
#pragma once
#include "ptx/barrier.cuh"

constexpr bool kHasBulkCopies = EW_ARCH == 90;

// Counts the bytes on `barrier`. The target is spelt `.shared::cluster` as in `copy_box`.
EW_DEVICE void load_bulk(u32 target, const void* source, u32 bytes, u32 barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
        "l"(source), "r"(bytes), "r"(barrier)
        : "memory");
}

EW_DEVICE void prefetch_bulk(const void* source, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

EW_DEVICE void store_bulk(void* target, u32 source, u32 bytes, u64 policy) {
    asm volatile(
        "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;\n"
        "cp.async.bulk.commit_group;" ::"l"(target),
        "r"(source), "r"(bytes), "l"(policy)
        : "memory");
}

// Waits until this thread's bulk stores have read their shared memory.
EW_DEVICE void wait_for_bulk_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Waits until their writes are visible to this thread.
EW_DEVICE void wait_for_bulk_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders bulk copies and ordinary accesses, in both directions. Release and acquire alone order only the latter.
EW_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }

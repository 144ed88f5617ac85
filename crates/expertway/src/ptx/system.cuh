// Accesses that are ordered with those of other GPUs and of the host.
#pragma once
#include "ptx/base.cuh"

// Sees all that happened before the `store_release_sys` whose value it reads.
EW_DEVICE u64 load_acquire_sys(const u64* address) {
    u64 value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
    return value;
}

EW_DEVICE u32 load_acquire_sys(const u32* address) {
    u32 value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

EW_DEVICE u64 load_relaxed_sys(const u64* address) {
    u64 value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
    return value;
}

EW_DEVICE u32 load_relaxed_sys(const u32* address) {
    u32 value;
    asm volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

EW_DEVICE uint4 load_relaxed_sys(const uint4* address) {
    uint4 value;
    asm volatile("ld.relaxed.sys.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(address)
                 : "memory");
    return value;
}

EW_DEVICE void store_release_sys(u64* address, u64 value) {
    asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

EW_DEVICE void store_release_sys(u32* address, u32 value) {
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

EW_DEVICE void store_relaxed_sys(u64* address, u64 value) {
    asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Returns the old value. Each caller sees all that happened before the earlier ones.
EW_DEVICE u32 increment_acq_rel_sys(u32* address) {
    u32 value;
    asm volatile("atom.acq_rel.sys.add.u32 %0, [%1], 1;" : "=r"(value) : "l"(address) : "memory");
    return value;
}

// Of two threads that each store, call this and then load, at least one sees the other's store.
EW_DEVICE void fence_sc_sys() { asm volatile("fence.sc.sys;" ::: "memory"); }

// Real time, which also passes while another process has the GPU.
EW_DEVICE u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

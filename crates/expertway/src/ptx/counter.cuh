// Counters in global memory, by which blocks of one GPU wait for each other's results.
#pragma once
#include "ptx/base.cuh"

// Publishes all that this thread has written or seen to whoever awaits the count.
EW_DEVICE void raise_count(u32* counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// The same, for a counter that only this thread raises.
EW_DEVICE void publish_count(u32* counter, u32 count) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

// A fence must follow before what it publishes is read.
EW_DEVICE u32 peek_count(const u32* counter) {
    u32 value;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

// Returns the count that it has seen.
EW_DEVICE u32 await_count(const u32* counter, u32 count) {
    u32 value;
    do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    } while (value < count);
    return value;
}

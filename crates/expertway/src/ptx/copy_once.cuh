// Per-thread copies into shared memory of data that is read once (sm_80 and later).
#pragma once
#include "ptx/stream.cuh"

// As `copy_async`, of 16 bytes if they `exist`, and otherwise of zeros.
EW_DEVICE void copy_once(u32 target, const void* source, bool exist) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target), "l"(source),
                 "r"(exist ? 16 : 0), "l"(evict_first())
                 : "memory");
}

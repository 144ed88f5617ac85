// L2 policies, and loads of data that is read once (sm_80 and later).
#pragma once
#include "ptx/base.cuh"

// An L2 policy for data that will not be read again.
EW_DEVICE u64 evict_first() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

EW_DEVICE u64 evict_normal() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// Loads `kWords` words. Three are aligned as one is, and are left to L1 to merge. None is `.nc`, since the previous
// kernel may write them after this one has started.
template <u32 kWords>
EW_DEVICE void load_once(u32* words, const u8* source, u64 policy) {
    if constexpr (kWords == 4) {
        asm volatile("ld.global.cg.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(source), "l"(policy));
    } else if constexpr (kWords == 2) {
        asm volatile("ld.global.cg.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
                     : "=r"(words[0]), "=r"(words[1])
                     : "l"(source), "l"(policy));
    } else {
#pragma unroll
        for (u32 i = 0; i < kWords; ++i) {
            asm volatile("ld.global.L1::evict_first.L2::cache_hint.b32 %0, [%1], %2;"
                         : "=r"(words[i])
                         : "l"(source + 4 * i), "l"(policy));
        }
    }
}

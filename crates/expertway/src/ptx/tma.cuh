// Tensor copies (sm_90 and later). The map's type is declared everywhere, so that kernels can share parameters.
#pragma once
#include "ptx/stream.cuh"

struct alignas(64) TensorMap {
    u8 opaque[128];
};

#if EW_ARCH >= 90
EW_DEVICE void prefetch_tensor_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box whose corner is `at`, innermost first, and counts all of its bytes on `barrier`; elements outside the
// tensor arrive as zeros. The target is spelt `.shared::cluster` because compilers before 12.8 reject `.shared::cta`.
EW_DEVICE void copy_box(u32 target, const TensorMap& map, uint3 at, u32 barrier, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
        : "memory");
}

// As `copy_box`, to the same address and barrier in both blocks of a cluster of two.
EW_DEVICE void copy_box_to_pair(u32 target, const TensorMap& map, uint3 at, u32 barrier, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(target),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(static_cast<u16>(3)), "l"(policy)
        : "memory");
}

// True in one lane of a converged warp. Behind this test, the compiler issues a tensor copy without a loop over lanes.
EW_DEVICE bool elect_lane() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}
#endif

// Reductions across a warp.
#pragma once
#include "ptx/base.cuh"

template <class T, class Merge>
EW_DEVICE T across_warp(T value, const Merge& merge) {
#pragma unroll
    for (u32 distance = kWarpLanes / 2; distance; distance /= 2) {
        value = merge(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
}

EW_DEVICE u32 warp_max(u32 value) {
#if EW_ARCH >= 80
    return __reduce_max_sync(kAllLanes, value);
#else
    return across_warp(value, [](u32 a, u32 b) { return max(a, b); });
#endif
}

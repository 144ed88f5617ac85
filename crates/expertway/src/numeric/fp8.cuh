// The cast to FP8 that gives each block of 128 elements its own scale, bit for bit as `fp8.rs` makes it.
#pragma once
#include "numeric/scale.cuh"
#include "ptx/number.cuh"

constexpr u32 kBlockLanes = 16;

// A warp casts two blocks, each lane eight of their values. `scale` becomes what restores the lane's block.
template <class T>
EW_DEVICE uint2 cast_piece(uint4 piece, const ScaleRule& rule, float& scale) {
    float v[8], magnitude = 0.0f;
    unpack_piece<T>(piece, v);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) magnitude = fmaxf(magnitude, fabsf(v[i]));
#pragma unroll
    for (u32 distance = 1; distance < kBlockLanes; distance *= 2) {
        magnitude = fmaxf(magnitude, __shfl_xor_sync(kAllLanes, magnitude, distance));
    }
    const float multiplier = scaling(rule, magnitude, scale);
    const auto pair = [&](u32 i) { return pack_e4m3(v[i] * multiplier, v[i + 1] * multiplier); };
    return make_uint2(pair(0) | pair(2) << 16, pair(4) | pair(6) << 16);
}

// The order of FP8 rows that meet 4-bit weights: in each 32 inputs, the piece of eight from 0 on alternates with that
// from 16 on, and then the piece from 8 on with that from 24 on. That is the order in which a lane's codes are decoded.
#pragma once
#include "numeric/scale.cuh"
#include "ptx/number.cuh"

// Eight neighbouring lanes take a block of 128 inputs. This lane has the piece from here on, and that from 16 further
// on.
EW_DEVICE u32 interleaved_input() { return lane_index() % 8 / 2 * 32 + lane_index() % 2 * 8; }

// Casts this lane's two pieces, which become the 16 bytes from `16 * (lane % 8)` on. `scale` becomes what restores the
// block.
template <class T>
EW_DEVICE uint4 cast_interleaved(uint4 first, uint4 second, const ScaleRule& rule, float& scale) {
    float early[8], late[8], magnitude = 0.0f;
    unpack_piece<T>(first, early), unpack_piece<T>(second, late);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) magnitude = fmaxf(magnitude, fmaxf(fabsf(early[i]), fabsf(late[i])));
#pragma unroll
    for (u32 distance = 1; distance < 8; distance *= 2) {
        magnitude = fmaxf(magnitude, __shfl_xor_sync(kAllLanes, magnitude, distance));
    }
    const float multiplier = scaling(rule, magnitude, scale);
    const auto pair = [&](u32 i) { return pack_e4m3(early[i] * multiplier, late[i] * multiplier); };
    const auto word = [&](u32 i) { return pair(2 * i) | pair(2 * i + 1) << 16; };
    return make_uint4(word(0), word(1), word(2), word(3));
}

// Stores this lane's `codes` in a `block` that has `inputs` inputs, or more. They go back into their natural order,
// unless it is `interleaved`.
EW_DEVICE void store_block(u8* block, u32 inputs, uint4 codes, bool interleaved) {
    const u32 input = interleaved_input();
    if (interleaved) {
        if (input / 32 * 32 < inputs) reinterpret_cast<uint4*>(block)[lane_index() % 8] = codes;
        return;
    }
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
        const u32 bytes = i ? 0x7531 : 0x6420;
        const uint2 piece = {__byte_perm(codes.x, codes.y, bytes), __byte_perm(codes.z, codes.w, bytes)};
        if (input + 16 * i < inputs) *reinterpret_cast<uint2*>(block + input + 16 * i) = piece;
    }
}

// How a tensor's earlier magnitudes predict its scale, as `history.rs` describes and does it.
#pragma once
#include "numeric/scale.cuh"

// Where a checked history lies, and the length of its ring. The default is none.
struct EW_REPR_C HistoryParams {
    static constexpr u32 kExpected = 0, kHitRate = 1, kNext = 2, kRing = 3;
    static constexpr float kLeastHitRate = 0.4f;

    float* floats;  // null without a history
    u32 length;     // of the ring

    // The multiplier to try, or 0 unless it is likely to hold. Threads may disagree, if another stream is recording.
    EW_DEVICE float predict(const ScaleRule& rule) const {
        float scale;
        const float multiplier = scaling(rule, floats[kExpected], scale);
        return floats[kHitRate] > kLeastHitRate ? multiplier : 0.0f;
    }

    // One whole block calls this. `greatest_in_block` is a barrier too.
    template <class Greatest>
    EW_DEVICE void record(const ScaleRule& rule, float magnitude, float multiplier, Greatest greatest_in_block) const {
        // Without the vote the compiler takes the caller's warp to have diverged, and spills registers.
        if (__all_sync(kAllLanes, magnitude == 0.0f || __float_as_uint(magnitude) == kInfinityBits)) return;
        const u32 place = __float2uint_rz(floats[kNext]) % length;
        float most = magnitude;
        for (u32 i = threadIdx.x; i < length; i += blockDim.x)
            most = fmaxf(most, i == place ? 0.0f : floats[kRing + i]);
        most = greatest_in_block(most);
        if (threadIdx.x != 0) return;
        float scale;
        const bool hit = scaling(rule, floats[kExpected], scale) == multiplier;
        floats[kHitRate] = __fmul_rn(0.75f, __saturatef(floats[kHitRate])) + (hit ? 0.25f : 0.0f);
        floats[kRing + place] = magnitude;
        floats[kNext] = place + 1 == length ? 0 : place + 1;
        floats[kExpected] = most;
    }
};

// Routing. A warp takes a token, and each lane keeps a ranking key for every 32nd expert in its registers.
//
// With few tokens its time is that of one warp, whose code comes from memory. So `Cfg` leaves it little to jump over:
// it gives `kScore`, `kRanksLogits`, and `kLaneExperts`, the most experts of a lane.
#include "route/score.cuh"

struct EW_REPR_C RouteParams {
    Array logits;
    Array bias;
    Array ids;
    float* weights;
    u32 tokens;
    u32 experts;
    u32 top_k;
    u32 groups;
    u32 keep_groups;
    u32 group_size;
    u32 inverse_group_size;  // 2^32 over that, rounded up, which divides any expert's number exactly
    u32 renormalize;
    float scale;
};

// Keys order like their values. Below every number comes NaN, and below that whatever can no longer be chosen.
constexpr u32 kExcluded = 0, kNanKey = 1, kSignBit = 0x80000000;

EW_DEVICE u32 key_of(float value) {
    const u32 bits = value == 0.0f ? 0 : __float_as_uint(value);
    return value != value ? kNanKey : bits & kSignBit ? ~bits : bits | kSignBit;
}

EW_DEVICE float value_of(u32 key) { return __uint_as_float(key & kSignBit ? key ^ kSignBit : ~key); }

// Calls `visit(i, index)` for each of a lane's values, with its index among those of the warp.
template <u32 kCount, class Visit>
EW_DEVICE void for_each_held(const Visit& visit) {
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) visit(i, i * kWarpLanes + lane_index());
}

template <u32 kCount>
EW_DEVICE u32 greatest(const u32 (&keys)[kCount]) {
    u32 best = kExcluded;
    for_each_held<kCount>([&](u32 i, u32) { best = max(best, keys[i]); });
    return warp_max(best);
}

// Excludes the first key that is `best`, and returns its index.
template <u32 kCount>
EW_DEVICE u32 take(u32 (&keys)[kCount], u32 best) {
    u32 first = 0;
    for_each_held<kCount>([&](u32 i, u32 index) { first = max(first, keys[i] == best ? ~index : 0); });
    first = ~warp_max(first);
    for_each_held<kCount>([&](u32 i, u32 index) { keys[i] = index == first ? kExcluded : keys[i]; });
    return first;
}

// Excludes the `held` keys of the groups that are not kept. `keys` has the same ones, in shared memory.
template <u32 kCount>
EW_DEVICE void drop_groups(const RouteParams& p, u32 (&held)[kCount], const u32* keys, u32* group_keys) {
    // A group has at least two experts.
    constexpr u32 kGroups = kCount / 2;
    __syncwarp();
#pragma unroll 1
    for (u32 group = lane_index(); group < p.groups; group += kWarpLanes) {
        u32 best = kExcluded, second = kExcluded;
        // Lanes start at different places, and so read different banks.
        u32 place = min(group, p.group_size - 1);
#pragma unroll 8
        for (u32 step = 0; step < p.group_size; ++step, place = (place ? place : p.group_size) - 1) {
            const u32 key = keys[group * p.group_size + place];
            second = max(second, min(best, key)), best = max(best, key);
        }
        group_keys[group] = key_of(value_of(best) + value_of(second));
    }
    u32 own[kGroups];
    for_each_held<kGroups>([&](u32 i, u32 group) { own[i] = group < p.groups ? group_keys[group] : kExcluded; });
#pragma unroll 1
    for (u32 i = 0; i < p.keep_groups; ++i) take(own, greatest(own));
    for_each_held<kGroups>([&](u32 i, u32 group) { group_keys[group] = own[i]; });
    __syncwarp();
    for_each_held<kCount>([&](u32 i, u32 expert) {
        if (group_keys[__umulhi(expert, p.inverse_group_size)] != kExcluded) held[i] = kExcluded;
    });
    __syncwarp();
}

// The bits of a lane's values in a row. Experts that do not exist repeat the last. No load waits for another.
template <u32 kCount>
EW_DEVICE void load_held(u32 (&bits)[kCount], const Array& array, u64 row, u32 experts) {
    for_each_held<kCount>([&](u32 i, u32 expert) {
        const u32 nearest = min(expert, experts - 1);
        bits[i] = array.dtype == DType::kF32 ? array.row<u32>(row)[nearest] : array.row<u16>(row)[nearest];
    });
}

// Scores take much code, so their loops are not unrolled whole, and find the logits' keys in `shared` memory.
template <class Cfg>
EW_DEVICE void route_token(const RouteParams& p, u64 token, u32* shared) {
    constexpr u32 kCount = Cfg::kLaneExperts;
    const u32 lane = lane_index();
    u32 keys[kCount], biases[kCount] = {};
    load_held(keys, p.logits, token, p.experts);
    if (!Cfg::kRanksLogits && p.bias.data) load_held(biases, p.bias, 0, p.experts);
    for_each_held<kCount>([&](u32 i, u32 expert) {
        shared[expert] = keys[i] = expert < p.experts ? key_of(widen_float(keys[i], p.logits.dtype)) : kExcluded;
    });
    float peak = 0.0f, total = 0.0f;
    if constexpr (Cfg::kScore == kSoftmax) {
        peak = value_of(greatest(keys));
#pragma unroll 4
        for (u32 e = lane, i = 0; i < kCount; ++i, e += kWarpLanes)
            total += e < p.experts ? expf(value_of(shared[e]) - peak) : 0.0f;
        total = warp_sum(total);
    }
    if constexpr (!Cfg::kRanksLogits) {
#pragma unroll 4
        for (u32 e = lane, i = 0; i < kCount; ++i, e += kWarpLanes)
            shared[e] = __float_as_uint(score_of(Cfg::kScore, e < p.experts ? value_of(shared[e]) : peak, peak, total));
        for_each_held<kCount>([&](u32 i, u32 expert) {
            const float biased = __uint_as_float(shared[expert]) + widen_float(biases[i], p.bias.dtype);
            shared[expert] = keys[i] = expert < p.experts ? key_of(biased) : kExcluded;
        });
        if (p.groups > 1) drop_groups(p, keys, shared, shared + kCount * kWarpLanes);
    }

    u32 expert = 0, key = 0;
#pragma unroll 1
    for (u32 slot = 0; slot < p.top_k; ++slot) {
        const u32 best = greatest(keys), index = take(keys, best);
        if (slot == lane) expert = index, key = best;
    }
    const float logit = Cfg::kRanksLogits ? value_of(key) : p.logits.real(token, expert);
    float weight = lane < p.top_k ? score_of(Cfg::kScore, logit, peak, total) : 0.0f;
    if (p.renormalize) weight /= warp_sum(weight) + 1e-20f;
    if (lane < p.top_k) {
        p.ids.set_integer(token * p.top_k + lane, expert);
        p.weights[token * p.top_k + lane] = weight * p.scale;
    }
}

template <class Cfg>
EW_DEVICE void route_tokens(const RouteParams& p) {
    constexpr u32 kKeys = Cfg::kLaneExperts * kWarpLanes;
    __shared__ u32 shared[Cfg::kWarps][kKeys + (Cfg::kRanksLogits ? 0 : kKeys / 2)];
    const u32 warp = warp_index();
    follow_previous_kernel();
#pragma unroll 1
    for (u32 token = blockIdx.x * Cfg::kWarps + warp; token < p.tokens; token += gridDim.x * Cfg::kWarps)
        route_token<Cfg>(p, token, shared[warp]);
}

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

// Excludes the `keys` of the groups that are not kept. Both arrays are in shared memory.
template <u32 kCount>
EW_DEVICE void drop_groups(const RouteParams& p, u32* keys, u32* group_keys) {
    const u32 size = p.experts / p.groups;
    __syncwarp();
#pragma unroll 1
    for (u32 group = lane_index(); group < p.groups; group += kWarpLanes) {
        u32 best = kExcluded, second = kExcluded;
        // Lanes start at different places, and so read different banks.
#pragma unroll 4
        for (u32 step = 0, place = min(group, size - 1); step < size; ++step, place = (place ? place : size) - 1) {
            const u32 key = keys[group * size + place];
            second = max(second, min(best, key)), best = max(best, key);
        }
        group_keys[group] = key_of(value_of(best) + value_of(second));
    }
    u32 held[kCount];
    for_each_held<kCount>([&](u32 i, u32 group) { held[i] = group < p.groups ? group_keys[group] : kExcluded; });
#pragma unroll 1
    for (u32 i = 0; i < p.keep_groups; ++i) take(held, greatest(held));
    for_each_held<kCount>([&](u32 i, u32 group) { group_keys[group] = held[i]; });
    __syncwarp();
#pragma unroll 1
    for (u32 e = lane_index(); e < p.experts; e += kWarpLanes) {
        if (group_keys[e / size] != kExcluded) keys[e] = kExcluded;
    }
    __syncwarp();
}

// Scores take much code, so their loops are not unrolled whole, and find the keys in `shared` memory.
template <class Cfg>
EW_DEVICE void route_token(const RouteParams& p, u64 token, u32* shared) {
    constexpr u32 kCount = Cfg::kLaneExperts;
    const u32 lane = lane_index();
    u32 keys[kCount];
    for_each_held<kCount>([&](u32 i, u32 expert) {
        const u32 nearest = min(expert, p.experts - 1);
        keys[i] = p.logits.dtype == DType::kF32 ? p.logits.row<u32>(token)[nearest] : p.logits.row<u16>(token)[nearest];
    });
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
#pragma unroll 1
        for (u32 e = lane; e < p.experts; e += kWarpLanes) {
            const float bias = p.bias.data ? p.bias.real(0, e) : 0.0f;
            shared[e] = key_of(score_of(Cfg::kScore, value_of(shared[e]), peak, total) + bias);
        }
        // A group has at least two experts.
        if (p.groups > 1) drop_groups<kCount / 2>(p, shared, shared + kCount * kWarpLanes);
        for_each_held<kCount>([&](u32 i, u32 expert) { keys[i] = shared[expert]; });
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
    __shared__ u32 shared[Cfg::kWarps][Cfg::kLaneExperts * kWarpLanes * 3 / 2];
    const u32 warp = warp_index();
    follow_previous_kernel();
    for (u32 e = 8 * threadIdx.x; !Cfg::kRanksLogits && p.bias.data && e < p.experts; e += 8 * blockDim.x)
        prefetch_to_l1(p.bias.dtype == DType::kF32 ? p.bias.row<u16>(0) + 2 * e : p.bias.row<u16>(0) + e);
#pragma unroll 1
    for (u32 token = blockIdx.x * Cfg::kWarps + warp; token < p.tokens; token += gridDim.x * Cfg::kWarps)
        route_token<Cfg>(p, token, shared[warp]);
}

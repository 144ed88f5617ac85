// Every router in one kernel, and its gradient in another. A warp takes a token. The router keeps a ranking key for
// each expert in shared memory.
#include "base/array.cuh"
#include "ptx/reduce.cuh"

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
    u32 score;
    u32 renormalize;
    u32 ranks_logits;
    float scale;
};

// The experts that a lane loads at once.
constexpr u32 kBatch = 8;
constexpr u32 kSoftmax = 0, kSigmoid = 1, kSqrtSoftplus = 2;

EW_DEVICE float softplus(float logit) { return fmaxf(logit, 0.0f) + log1pf(expf(-fabsf(logit))); }

// Keys order like their values. Below every number comes NaN, and below that whatever can no longer be chosen.
constexpr u32 kExcluded = 0, kNanKey = 1, kSignBit = 0x80000000, kMinusInfinity = 0xff800000;

EW_DEVICE u32 key_of(float value) {
    const u32 bits = value == 0.0f ? 0 : __float_as_uint(value);
    return value != value ? kNanKey : bits & kSignBit ? ~bits : bits | kSignBit;
}

EW_DEVICE float value_of(u32 key) { return __uint_as_float(key & kSignBit ? key ^ kSignBit : ~key); }

EW_DEVICE float warp_sum(float value) {
    return across_warp(value, [](float a, float b) { return a + b; });
}

// Excludes the greatest of `count` keys, the first of them in a tie, and returns its index.
EW_DEVICE u32 take_best(u32* keys, u32 count) {
    u32 best = kExcluded, place = ~0u;
#pragma unroll 1
    for (u32 first = lane_index(); first < count; first += kBatch * kWarpLanes) {
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const u32 index = first + i * kWarpLanes, key = index < count ? keys[index] : kExcluded;
            if (key > best) best = key, place = index;
        }
    }
    const u32 index = ~warp_max(best == warp_max(best) ? ~place : 0);
    if (index % kWarpLanes == lane_index()) keys[index] = kExcluded;
    __syncwarp();
    return index;
}

EW_DEVICE void drop_groups(const RouteParams& p, u32* keys, u32* group_keys) {
    const u32 size = p.experts / p.groups;
    for (u32 group = lane_index(); group < p.groups; group += kWarpLanes) {
        u32 best = kExcluded, second = kExcluded;
        for (u32 i = 0; i < size; ++i) {
            const u32 key = keys[group * size + i];
            second = max(second, min(best, key));
            best = max(best, key);
        }
        group_keys[group] = key_of(value_of(best) + value_of(second));
    }
    __syncwarp();
    for (u32 i = 0; i < p.keep_groups; ++i) take_best(group_keys, p.groups);
    for (u32 e = lane_index(); e < p.experts; e += kWarpLanes) {
        if (group_keys[e / size] != kExcluded) keys[e] = kExcluded;
    }
    __syncwarp();
}

// Calls `visit(expert, value)` for this lane's experts in a row. The loads of a batch do not wait for each other.
template <class Visit>
EW_DEVICE void for_each_expert(const Array& values, u64 row, u32 experts, const Visit& visit) {
#pragma unroll 1
    for (u32 first = lane_index(); first < experts; first += kBatch * kWarpLanes) {
        u32 bits[kBatch];
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const u32 e = min(first + i * kWarpLanes, experts - 1);
            bits[i] = values.dtype == DType::kF32 ? values.row<u32>(row)[e] : values.row<u16>(row)[e];
        }
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            if (first + i * kWarpLanes < experts) visit(first + i * kWarpLanes, widen_float(bits[i], values.dtype));
        }
    }
}

EW_DEVICE void route_token(const RouteParams& p, u64 token, u32* keys) {
    const u32 lane = lane_index();
    float peak = __uint_as_float(kMinusInfinity), total = 0.0f;
    for_each_expert(p.logits, token, p.experts,
                    [&](u32 e, float logit) { keys[e] = key_of(logit), peak = fmaxf(peak, logit); });
    if (p.score == kSoftmax) {
        peak = across_warp(peak, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll 1
        for (u32 e = lane; e < p.experts; e += kWarpLanes) total += expf(value_of(keys[e]) - peak);
        total = warp_sum(total);
    }
    const auto score = [&](float logit) {
        if (p.score == kSqrtSoftplus) return sqrtf(softplus(logit));
        return p.score == kSigmoid ? 1.0f / (1.0f + expf(-logit)) : expf(logit - peak) / total;
    };
    if (!p.ranks_logits) {
#pragma unroll 1
        for (u32 e = lane; e < p.experts; e += kWarpLanes) {
            keys[e] = key_of(score(value_of(keys[e])) + (p.bias.data ? p.bias.real(0, e) : 0.0f));
        }
    }
    __syncwarp();
    if (__builtin_expect(p.groups > 1, 0)) drop_groups(p, keys, keys + p.experts);

    u32 expert = 0;
#pragma unroll 1
    for (u32 slot = 0; slot < p.top_k; ++slot) {
        const u32 best = take_best(keys, p.experts);
        if (slot == lane) expert = best;
    }
    float weight = lane < p.top_k ? score(p.logits.real(token, expert)) : 0.0f;
    if (p.renormalize) weight /= warp_sum(weight) + 1e-20f;
    if (lane < p.top_k) {
        p.ids.set_integer(token * p.top_k + lane, expert);
        p.weights[token * p.top_k + lane] = weight * p.scale;
    }
}

// Shared memory: `experts + groups` words for each warp.
EW_DEVICE void route_tokens(const RouteParams& p) {
    extern __shared__ u32 words[];
    const u32 warp = warp_index(), block_warps = blockDim.x / kWarpLanes;
    follow_previous_kernel();
    for (u32 e = 8 * threadIdx.x; p.bias.data && e < p.experts; e += 8 * blockDim.x)
        prefetch_to_l1(p.bias.dtype == DType::kF32 ? p.bias.row<u16>(0) + 2 * e : p.bias.row<u16>(0) + e);
    for (u32 token = blockIdx.x * block_warps + warp; token < p.tokens; token += gridDim.x * block_warps) {
        route_token(p, token, words + warp * (p.experts + p.groups));
    }
}

struct EW_REPR_C RouteGradientParams {
    Array logits;
    Array ids;
    Array grads;
    Array out;
    u32 tokens;
    u32 experts;
    u32 top_k;
    u32 score;
    u32 renormalize;
    float scale;
};

// A lane takes a slot. `cpu.rs` explains `pull`, `shared` and the slope of a softplus.
EW_DEVICE void differentiate_token(const RouteGradientParams& p, u64 token) {
    const u32 lane = lane_index();
    float peak = __uint_as_float(kMinusInfinity), total = 0.0f;
    if (p.score == kSoftmax) {
        for (u32 e = lane; e < p.experts; e += kWarpLanes) peak = fmaxf(peak, p.logits.real(token, e));
        peak = across_warp(peak, [](float a, float b) { return fmaxf(a, b); });
        for (u32 e = lane; e < p.experts; e += kWarpLanes) total += expf(p.logits.real(token, e) - peak);
        total = warp_sum(total);
    }
    const i64 id = lane < p.top_k ? p.ids.integer(token * p.top_k + lane) : -1;
    const bool used = id >= 0 && id < p.experts;
    const u32 expert = used ? static_cast<u32>(id) : p.experts;
    const float logit = used ? p.logits.real(token, expert) : 0.0f;
    const float grad = used ? p.grads.real(token, lane) * p.scale : 0.0f;
    float score = !used ? 0.0f : p.score == kSigmoid ? 1.0f / (1.0f + expf(-logit)) : expf(logit - peak) / total;
    if (used && p.score == kSqrtSoftplus) score = sqrtf(softplus(logit));
    const float divisor = p.renormalize ? warp_sum(score) + 1e-20f : 1.0f;
    const float share = score / divisor, mean = warp_sum(grad * share);
    const float shared = p.renormalize ? mean * (1e-20f / divisor) : mean;
    float pull = share * (p.renormalize ? grad - mean : grad);
    if (p.score == kSigmoid) pull /= 1.0f + expf(logit);
    if (p.score == kSqrtSoftplus) pull *= logit < -20.0f ? 0.5f : 0.5f / ((1.0f + expf(-logit)) * softplus(logit));

    for (u32 first = 0; first < p.experts; first += kWarpLanes) {
        const u32 e = min(first + lane, p.experts - 1);
        float sum = p.score != kSoftmax ? 0.0f : 0.0f - expf(p.logits.real(token, e) - peak) / total * shared;
        for (u32 slot = 0; slot < p.top_k; ++slot) {
            const float slot_pull = __shfl_sync(kAllLanes, pull, slot);
            if (__shfl_sync(kAllLanes, expert, slot) == e) sum += slot_pull;
        }
        if (first + lane < p.experts) p.out.set_real(token, e, sum);
    }
}

EW_DEVICE void route_gradient(const RouteGradientParams& p) {
    const u32 warp = warp_index(), block_warps = blockDim.x / kWarpLanes;
    follow_previous_kernel();
    for (u32 token = blockIdx.x * block_warps + warp; token < p.tokens; token += gridDim.x * block_warps) {
        differentiate_token(p, token);
    }
}

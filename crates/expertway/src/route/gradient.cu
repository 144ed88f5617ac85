// The gradient of every router's logits. A warp takes a token.
#include "route/score.cuh"

constexpr u32 kMinusInfinity = 0xff800000;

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
    const float score = used ? score_of(p.score, logit, peak, total) : 0.0f;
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

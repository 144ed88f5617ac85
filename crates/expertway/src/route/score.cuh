// How logits become scores.
#pragma once
#include "base/array.cuh"
#include "ptx/reduce.cuh"

constexpr u32 kSoftmax = 0, kSigmoid = 1, kSqrtSoftplus = 2;

EW_DEVICE float softplus(float logit) { return fmaxf(logit, 0.0f) + log1pf(expf(-fabsf(logit))); }

EW_DEVICE float warp_sum(float value) {
    return across_warp(value, [](float a, float b) { return a + b; });
}

// A softmax needs the greatest of a token's logits, and the `total` of their exponentials relative to that `peak`.
EW_DEVICE float score_of(u32 score, float logit, float peak, float total) {
    if (score == kSqrtSoftplus) return sqrtf(softplus(logit));
    return score == kSigmoid ? 1.0f / (1.0f + expf(-logit)) : expf(logit - peak) / total;
}

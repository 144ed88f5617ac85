// The activations' values and derivatives. `activation.rs` names them, and gives their parameters.
#pragma once
#include "ptx/number.cuh"

enum class Nonlinearity : u32 { kSigmoid, kErf, kRelu2, kSitu, kEnd };

// A gated activation is min(nonlinearity(min(gate, gate_limit)), result_limit) * (clamp(up, up_limit) + up_offset). An
// ungated one is the nonlinearity alone.
struct EW_REPR_C ActivationParams {
    float gate_limit;
    float result_limit;
    float up_limit;
    float up_offset;
    float slope;  // `kSigmoid` is g / (1 + 2^-(slope * g + cubic * g^3))
    float cubic;
    float alpha;  // `kSitu` softly caps the gate at this, and `up` at `up_limit` in place of the clamp
    Nonlinearity nonlinearity;
    u32 is_plain_swiglu;
};

struct Point {
    float value, slope;
};

// cap * tanh(x / cap). Where that rounds to x it is x, as it must be for an infinite cap.
EW_DEVICE Point soft_cap(float x, float cap) {
    const float y = __fdividef(x, cap), t = tanhf(y);
    return {fabsf(y) > 1e-4f ? cap * t : x, fmaf(-t, t, 1.0f)};
}

// The forward pass ignores the slope, and so does not compute it.
template <Nonlinearity kNonlinearity, bool kBackward>
EW_DEVICE Point nonlinearity_at(const ActivationParams& p, float g) {
    if constexpr (kNonlinearity == Nonlinearity::kSigmoid) {
        // Zero times an infinite gate would be NaN, as that gate's gradient is anyway.
        const float fraction = sigmoid_base2(g * (kBackward || p.cubic ? fmaf(p.cubic * g, g, p.slope) : p.slope));
        const float steepness =
            fmaf(-fraction, fraction, fraction) * fmaf(3.0f * p.cubic * g, g, p.slope) * 0.69314718f;
        return {g * fraction, fmaf(g, steepness, fraction)};
    } else if constexpr (kNonlinearity == Nonlinearity::kErf) {
        const float fraction = 0.5f * erfcf(g * -0.70710678f);
        return {g * fraction, fmaf(g, 0.39894228f * __expf(-0.5f * g * g), fraction)};
    } else if constexpr (kNonlinearity == Nonlinearity::kSitu) {
        const Point capped = soft_cap(g, p.alpha);
        const float fraction = sigmoid_base2(g * 1.44269504f);
        return {capped.value * fraction, fraction * fmaf(capped.value, 1.0f - fraction, capped.slope)};
    } else {
        static_assert(kNonlinearity == Nonlinearity::kRelu2, "a nonlinearity has no formula");
        const float positive = at_least(g, 0.0f);
        return {positive * positive, 2.0f * positive};
    }
}

// Without `kGated`, its one input is `gate`.
template <Nonlinearity kNonlinearity, bool kGated>
struct Activation {
    const ActivationParams& p;

    EW_DEVICE float operator()(float gate, float up = 0.0f) const {
        if constexpr (!kGated) return nonlinearity_at<kNonlinearity, false>(p, gate).value;
        return at_most(nonlinearity_at<kNonlinearity, false>(p, at_most(gate, p.gate_limit)).value, p.result_limit) *
               factor(up);
    }

    // Returns the activation, and replaces `gate` and `up` by their gradients, given the activation's. The comparisons
    // are false for a NaN, which so reaches the gradients.
    EW_DEVICE float differentiate(float grad, float& gate, float& up) const {
        const Point point = nonlinearity_at<kNonlinearity, true>(p, kGated ? at_most(gate, p.gate_limit) : gate);
        const bool is_off = kNonlinearity == Nonlinearity::kRelu2 && gate < 0.0f;
        if constexpr (!kGated) {
            gate = is_off ? 0.0f : point.slope * grad;
            return point.value;
        } else {
            const float left = at_most(point.value, p.result_limit), right = factor(up);
            gate = is_off || gate > p.gate_limit || point.value > p.result_limit ? 0.0f : grad * right * point.slope;
            if constexpr (kNonlinearity == Nonlinearity::kSitu) {
                up = grad * left * soft_cap(up, p.up_limit).slope;
            } else {
                up = fabsf(up) > p.up_limit ? 0.0f : grad * left;
            }
            return left * right;
        }
    }

    EW_DEVICE float factor(float up) const {
        if constexpr (kNonlinearity == Nonlinearity::kSitu) return soft_cap(up, p.up_limit).value;
        return at_least(at_most(up, p.up_limit), -p.up_limit) + p.up_offset;
    }
};

// `kSigmoid` with no limits, offset or cubic term, in half the instructions.
struct PlainSwiglu {
    const ActivationParams& p;

    EW_DEVICE float operator()(float gate, float up) const { return gate * sigmoid_base2(gate * p.slope) * up; }

    EW_DEVICE float differentiate(float grad, float& gate, float& up) const {
        const float fraction = sigmoid_base2(gate * p.slope), left = __fmul_rn(gate, fraction), right = up;
        gate = grad * right * fmaf(left, 1.0f - fraction, fraction);
        up = grad * left;
        return left * right;
    }
};

// The nonlinearities that a kernel has code for. The common nonlinearity has GEMM kernels of its own, and all others
// share a second set. So a new activation adds no kernel, and changes none that SwiGLU runs.
enum class Nonlinearities { kNone, kCommon, kOthers, kAll };

template <bool kGated>
constexpr Nonlinearity kCommonNonlinearity = kGated ? Nonlinearity::kSigmoid : Nonlinearity::kRelu2;

// Calls `body` with the `Activation` that `p` names, which must be among `kNonlinearities`. The branches are uniform.
template <Nonlinearities kNonlinearities, bool kGated, u32 kIndex = 0, class Body>
EW_DEVICE void with_activation(const ActivationParams& p, const Body& body) {
    constexpr u32 kCount = static_cast<u32>(Nonlinearity::kEnd),
                  kCommon = static_cast<u32>(kCommonNonlinearity<kGated>);
    // Counting from the common nonlinearity puts it first.
    constexpr Nonlinearity kNonlinearity = static_cast<Nonlinearity>((kCommon + kIndex) % kCount);
    if constexpr (kNonlinearities == Nonlinearities::kOthers && kIndex == 0) {
        with_activation<kNonlinearities, kGated, 1>(p, body);
    } else if constexpr (kNonlinearities == Nonlinearities::kCommon || kIndex + 1 == kCount) {
        body(Activation<kNonlinearity, kGated>{p});
    } else if (p.nonlinearity == kNonlinearity) {
        body(Activation<kNonlinearity, kGated>{p});
    } else {
        with_activation<kNonlinearities, kGated, kIndex + 1>(p, body);
    }
}

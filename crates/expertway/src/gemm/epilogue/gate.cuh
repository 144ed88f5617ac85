// The gated activations.
#pragma once
#include "ptx/number.cuh"

// `kSwiglu` is `kSigmoid` with no limits, offset or cubic term, in half the instructions.
enum class Gate : u32 { kSigmoid, kErf, kSwiglu };

// With g = min(gate, gate_limit), a gated activation is min(g * f(g), result_limit) * (clamp(up, up_limit) +
// up_offset). For Gate::kSigmoid, f(g) = 1 / (1 + 2^-(slope * g + cubic * g^3)).
struct GateParams {
    float gate_limit;
    float result_limit;
    float up_limit;
    float up_offset;
    float slope;
    float cubic;
    Gate gate;
};

template <Gate kGate>
EW_DEVICE float gated(const GateParams& p, float gate, float up) {
    if (kGate == Gate::kSwiglu) return gate * sigmoid_base2(gate * p.slope) * up;
    const float g = at_most(gate, p.gate_limit);
    // Zero times an infinite gate would be NaN.
    const float slope = p.cubic ? fmaf(p.cubic * g, g, p.slope) : p.slope;
    const float fraction = kGate == Gate::kErf ? 0.5f * erfcf(g * -0.70710678f) : sigmoid_base2(g * slope);
    return at_most(g * fraction, p.result_limit) * (at_least(at_most(up, p.up_limit), -p.up_limit) + p.up_offset);
}

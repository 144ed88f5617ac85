// Takes gradients back through the routing weights and the activation, eight values of a row at a time.
//
// Three kernels do that, and all give the same bits. So each adds up a routing weight's gradient in one order: the
// pieces of each 128 columns as a tree, from the farthest pair to the nearest, and then those sums in turn.
#pragma once
#include "base/activation.cuh"

constexpr u32 kSummedColumns = 128;

// For a kernel that takes rows and not slots. All are dense.
struct EW_REPR_C RowGradientParams {
    const uint4* pre_activation;
    uint4* pre_activation_grads;
    const float* row_weights;
    float* partial_sums;  // of each row's weight's gradient: one for each `kSummedColumns`
    u32 interleaved;
};

constexpr u32 kLowHalves = 0x5410, kHighHalves = 0x7632;

// From 16 alternating values to the 8 gates and the 8 ups.
EW_DEVICE void separate(uint4& first, uint4& second) {
    const auto pick = [a = first, b = second](u32 halves) {
        return make_uint4(__byte_perm(a.x, a.y, halves), __byte_perm(a.z, a.w, halves), __byte_perm(b.x, b.y, halves),
                          __byte_perm(b.z, b.w, halves));
    };
    first = pick(kLowHalves), second = pick(kHighHalves);
}

// The inverse of `separate`.
EW_DEVICE void alternate(uint4& first, uint4& second) {
    const auto mix = [](u32 gates, u32 ups, u32 more_gates, u32 more_ups) {
        return make_uint4(__byte_perm(gates, ups, kLowHalves), __byte_perm(gates, ups, kHighHalves),
                          __byte_perm(more_gates, more_ups, kLowHalves),
                          __byte_perm(more_gates, more_ups, kHighHalves));
    };
    const uint4 gates = first, ups = second;
    first = mix(gates.x, ups.x, gates.y, ups.y), second = mix(gates.z, ups.z, gates.w, ups.w);
}

// Replaces `gates` and `ups` by their gradients, and `grads` by the activation times `weight`. Returns this piece's
// part of the weight's gradient.
template <class T, class Function>
EW_DEVICE float differentiate_piece(const Function& activation, float weight, uint4& gates, uint4& ups, uint4& grads) {
    float gate[8], up[8], grad[8], sum = 0.0f;
    unpack_piece<T>(gates, gate), unpack_piece<T>(ups, up), unpack_piece<T>(grads, grad);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        const float result = activation.differentiate(weight * grad[i], gate[i], up[i]);
        sum = fmaf(grad[i], result, sum);
        grad[i] = weight * result;
    }
    gates = pack_piece<T>(gate), ups = pack_piece<T>(up), grads = pack_piece<T>(grad);
    return sum;
}

// The sum over each `kLanes` neighbouring lanes.
template <u32 kLanes>
EW_DEVICE float sum_of_pieces(float sum) {
#pragma unroll
    for (u32 distance = kLanes / 2; distance; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    return sum;
}

// As `with_activation`, with the shorter code for plain SwiGLU.
template <Nonlinearities kNonlinearities, bool kGated, class Body>
EW_DEVICE void with_derivative(const ActivationParams& p, const Body& body) {
    if constexpr (kGated && kNonlinearities == Nonlinearities::kCommon) {
        if (p.is_plain_swiglu) return body(PlainSwiglu{p});
    }
    with_activation<kNonlinearities, kGated>(p, body);
}

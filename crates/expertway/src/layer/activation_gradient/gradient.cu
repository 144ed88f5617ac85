// Takes gradients back through the routing weights and the activation, which it computes again. A warp takes a slot.
#include "base/activation.cuh"
#include "base/array.cuh"

// All are dense.
struct EW_REPR_C ActivationGradientParams {
    const uint4* pre_activation;
    const uint4* grads;
    const int* row_of_slot;
    Array topk_weights;
    uint4* pre_activation_grads;
    uint4* weighted;
    float* topk_weight_grads;
    ActivationParams activation;
    u32 gated;
    u32 interleaved;
    u32 slots;
    u32 rows;
    u32 row_pieces;  // 16-byte pieces in a row of `grads`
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

// Writes this lane's pieces of a row, and returns its part of the weight's gradient.
template <class T, Nonlinearity kNonlinearity, bool kGated>
EW_DEVICE float differentiate_row(const ActivationGradientParams& p, Activation<kNonlinearity, kGated> activation,
                                  u64 row, float weight) {
    constexpr u32 kBatch = 3;
    const u64 narrow = row * p.row_pieces, wide = kGated ? 2 * narrow : narrow;
    // Where a piece's gates lie in a row of `pre_activation`, and how much further on its ups do.
    const u32 spread = p.interleaved ? 2 : 1, to_ups = p.interleaved ? 1 : p.row_pieces;
    float sum = 0.0f;
    for (u32 first = lane_index(); first < p.row_pieces; first += kBatch * kWarpLanes) {
        uint4 gates[kBatch] = {}, ups[kBatch] = {}, grads[kBatch] = {};
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const u32 piece = first + i * kWarpLanes;
            if (piece >= p.row_pieces) continue;
            const uint4* pre_activation = p.pre_activation + wide + piece * spread;
            gates[i] = pre_activation[0];
            if (kGated) ups[i] = pre_activation[to_ups];
            grads[i] = p.grads[narrow + piece];
        }
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const u32 piece = first + i * kWarpLanes;
            if (piece >= p.row_pieces) break;
            if (kGated && p.interleaved) separate(gates[i], ups[i]);
            float gate[8], up[8], grad[8], weighted[8];
            unpack_piece<T>(gates[i], gate), unpack_piece<T>(ups[i], up), unpack_piece<T>(grads[i], grad);
#pragma unroll
            for (u32 j = 0; j < 8; ++j) {
                const float result = activation.differentiate(weight * grad[j], gate[j], up[j]);
                sum = fmaf(grad[j], result, sum);
                weighted[j] = weight * result;
            }
            uint4 gate_grads = pack_piece<T>(gate), up_grads = pack_piece<T>(up);
            if (kGated && p.interleaved) alternate(gate_grads, up_grads);
            uint4* pre_activation_grads = p.pre_activation_grads + wide + piece * spread;
            pre_activation_grads[0] = gate_grads;
            if (kGated) pre_activation_grads[to_ups] = up_grads;
            p.weighted[narrow + piece] = pack_piece<T>(weighted);
        }
    }
    return sum;
}

template <class T, Nonlinearities kNonlinearities>
EW_DEVICE void activation_gradient(const ActivationGradientParams& p) {
    const u32 block_warps = blockDim.x / kWarpLanes;
    follow_previous_kernel();
    for (u32 slot = blockIdx.x * block_warps + warp_index(); slot < p.slots; slot += gridDim.x * block_warps) {
        const int row = p.row_of_slot[slot];
        const float weight = p.topk_weights.real(0, slot);
        float sum = row < 0 ? 0.0f : __int_as_float(0x7fffffff);
        if (static_cast<u32>(row) < p.rows) {
            const auto differentiate = [&](auto activation) { sum = differentiate_row<T>(p, activation, row, weight); };
            if (p.gated) {
                with_activation<kNonlinearities, true>(p.activation, differentiate);
            } else {
                with_activation<kNonlinearities, false>(p.activation, differentiate);
            }
        }
#pragma unroll
        for (u32 distance = kWarpLanes / 2; distance; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
        if (lane_index() == 0) p.topk_weight_grads[slot] = sum;
    }
}

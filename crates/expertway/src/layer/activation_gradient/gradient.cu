// Takes gradients back through the routing weights and the activation, which it computes again. A warp takes a slot.
#include "base/activation_gradient.cuh"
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

// Writes this lane's pieces of a row, and returns the gradient of its weight.
template <class T, bool kGated, class Function>
EW_DEVICE float differentiate_row(const ActivationGradientParams& p, const Function& activation, u64 row,
                                  float weight) {
    constexpr u32 kBatch = 3, kSummedPieces = kSummedColumns / 8;
    const u64 narrow = row * p.row_pieces, wide = kGated ? 2 * narrow : narrow;
    // Where a piece's gates lie in a row of `pre_activation`, and how much further on its ups do.
    const u32 spread = p.interleaved ? 2 : 1, to_ups = p.interleaved ? 1 : p.row_pieces;
    float sum = 0.0f;
    for (u32 first = 0; first < p.row_pieces; first += kBatch * kWarpLanes) {
        uint4 gates[kBatch] = {}, ups[kBatch] = {}, grads[kBatch] = {};
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const u32 piece = first + i * kWarpLanes + lane_index();
            if (piece >= p.row_pieces) continue;
            const uint4* pre_activation = p.pre_activation + wide + piece * spread;
            gates[i] = pre_activation[0];
            if (kGated) ups[i] = pre_activation[to_ups];
            grads[i] = p.grads[narrow + piece];
        }
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const u32 piece = first + i * kWarpLanes + lane_index();
            float own = 0.0f;
            if (piece < p.row_pieces) {
                if (kGated && p.interleaved) separate(gates[i], ups[i]);
                own = differentiate_piece<T>(activation, weight, gates[i], ups[i], grads[i]);
                if (kGated && p.interleaved) alternate(gates[i], ups[i]);
                uint4* pre_activation_grads = p.pre_activation_grads + wide + piece * spread;
                pre_activation_grads[0] = gates[i];
                if (kGated) pre_activation_grads[to_ups] = ups[i];
                p.weighted[narrow + piece] = grads[i];
            }
            own = sum_of_pieces<kSummedPieces>(own);
            sum = sum + __shfl_sync(kAllLanes, own, 0) + __shfl_sync(kAllLanes, own, kSummedPieces);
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
            if (p.gated) {
                with_derivative<kNonlinearities, true>(p.activation, [&](auto activation) {
                    sum = differentiate_row<T, true>(p, activation, row, weight);
                });
            } else {
                with_derivative<kNonlinearities, false>(p.activation, [&](auto activation) {
                    sum = differentiate_row<T, false>(p, activation, row, weight);
                });
            }
        }
        if (lane_index() == 0) p.topk_weight_grads[slot] = sum;
    }
}

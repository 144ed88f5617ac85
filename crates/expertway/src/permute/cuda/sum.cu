// The weighted sum of each token's expert rows, in slot order and in FP32. A warp takes 256 features of one token.
#include "base/array.cuh"
#include "permute/cuda/slots.cuh"

struct EW_REPR_C SumParams {
    const uint4* rows;  // dense
    const int* row_of_slot;
    Array topk_weights;  // all 1 if left out
    Array out;
    float scale;  // multiplies each weight
    u32 tokens;
    u32 top_k;
    u32 row_count;
    u32 row_pieces;    // 16-byte pieces in a row
    u32 starts_early;  // whether the previous kernel writes only `rows`
};

template <class T>
EW_DEVICE void sum_slots(const SumParams& p) {
    constexpr u32 kBatch = 8;
    const u32 lane = lane_index(), spans = divide_up(p.row_pieces, kWarpLanes), block_warps = blockDim.x / kWarpLanes;
    const u64 items = static_cast<u64>(p.tokens) * spans;
    if (!p.starts_early) follow_previous_kernel();
    for (u64 item = blockIdx.x * block_warps + warp_index(); item < items; item += gridDim.x * block_warps) {
        const u64 token = item / spans;
        const u32 piece = (item - token * spans) * kWarpLanes + lane;
        const int named_row = lane < p.top_k ? __ldcg(p.row_of_slot + token * p.top_k + lane) : -1;
        const float given_weight =
            p.topk_weights.data ? p.topk_weights.real<true>(token, min(lane, p.top_k - 1)) : 1.0f;
        // A row that does not exist is not read, and makes the sum NaN.
        const int own_row = static_cast<u32>(named_row) < p.row_count ? named_row : -1;
        const bool is_unused = named_row < 0 && named_row != kInvalidSlot;
        const float own_weight = own_row >= 0 ? given_weight * p.scale : is_unused ? 0.0f : __int_as_float(0x7fffffff);
        follow_previous_kernel();
        // Streaming loads leave in L2 the rows that were written last, until their turn comes.
        float sum[8] = {};
        for (u32 first = 0; first < p.top_k; first += kBatch) {
            uint4 values[kBatch];
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                const int row = __shfl_sync(kAllLanes, own_row, first + i);
                const bool exists = row >= 0 && piece < p.row_pieces;
                values[i] = exists ? __ldcs(p.rows + static_cast<u64>(row) * p.row_pieces + piece) : uint4{};
            }
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i)
                add_piece<T>(sum, __shfl_sync(kAllLanes, own_weight, first + i), values[i]);
        }
        if (piece < p.row_pieces) reinterpret_cast<uint4*>(p.out.row<u16>(token))[piece] = pack_piece<T>(sum);
    }
}

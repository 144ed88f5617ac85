// Counts where a batch's tokens would go. There is a block for each rank and then one for each node, and a thread takes
// a token at a time.
#include "exchange/layout/layout.cuh"

struct EW_REPR_C DispatchLayoutParams {
    Array ids, per_rank, per_node, per_expert, destinations;
    u32 tokens, top_k, ranks, node_ranks, local_experts;
};

EW_DEVICE void get_dispatch_layout(const DispatchLayoutParams& p) {
    constexpr u32 kBatch = 8;
    extern __shared__ u32 slots[];
    __shared__ u32 tokens;
    const bool is_rank = blockIdx.x < p.ranks;
    const u32 index = is_rank ? blockIdx.x : blockIdx.x - p.ranks, span = is_rank ? 1 : p.node_ranks;
    const u32 first = index * span * p.local_experts, end = min((index + 1) * span, p.ranks) * p.local_experts;
    for (u32 i = threadIdx.x; i < p.local_experts; i += blockDim.x) slots[i] = 0;
    if (threadIdx.x == 0) tokens = 0;
    __syncthreads();

    u32 found = 0;
    bool is_invalid = false;
    for (u32 token = threadIdx.x; token < p.tokens; token += blockDim.x) {
        bool goes = false;
        for (u32 slot = 0; slot < p.top_k; slot += kBatch) {
            i64 ids[kBatch];
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i)
                ids[i] = slot + i < p.top_k ? p.ids.integer(token * p.top_k + slot + i) : -1;
#pragma unroll
            for (const i64 id : ids) {
                is_invalid |= id > p.ranks * p.local_experts;
                if (id < first || id >= end) continue;
                goes = true;
                if (is_rank) atomicAdd(&slots[id - first], 1);
            }
        }
        if (is_rank) p.destinations.row<u8>(token)[index] = goes;
        found += goes;
    }
    if (found) atomicAdd(&tokens, found);
    is_invalid = __syncthreads_or(is_invalid);

    if (threadIdx.x == 0) (is_rank ? p.per_rank : p.per_node).set_integer(index, tokens);
    if (!is_rank) return;
    for (u32 i = threadIdx.x; i < p.local_experts; i += blockDim.x) {
        p.per_expert.set_integer(first + i, is_invalid ? kInvalidCount : static_cast<int>(slots[i]));
    }
}

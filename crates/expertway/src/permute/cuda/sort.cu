// A stable counting sort of the slots by expert, which gives every used slot a row, and the GEMMs their tile table.
//
// Each block owns a run of the slots and each of its ranking warps a part of that run. With more than one block,
// `count_slots` runs first and leaves each block's counts for the others to read.
#include "base/array.cuh"
#include "groups/schedule.cuh"
#include "permute/cuda/slots.cuh"

struct EW_REPR_C SortParams {
    Array ids;
    ExpertMap expert_map;
    TileTable table;
    u32* block_counts;  // [blocks, experts]
    u32* token_of_row;
    int* row_of_slot;  // negative for a slot without a row
    u32* counts;       // if wanted, and then the rows that no slot has get the token -1
    u32 rows;          // a slot whose row would lie past these is left unused, but is counted
    u32 slots;
    u32 top_k;
    u32 experts;
    u32 ranking_warps;
    u32 warp_slots;
};

// Calls `visit(slot, expert)` on all lanes together, over the run of one warp. `expert` is negative for a slot that
// gets no row. Past the run's end both are -1.
template <class Visit>
EW_DEVICE void for_each_slot(const SortParams& p, u32 warp, const Visit& visit) {
    constexpr u32 kBatch = 4;
    if (warp >= p.ranking_warps) return;
    const u32 begin = (blockIdx.x * p.ranking_warps + warp) * p.warp_slots, end = min(begin + p.warp_slots, p.slots);
    for (u32 first = begin; first < end; first += kBatch * kWarpLanes) {
        i64 ids[kBatch];
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) ids[i] = p.ids.integer(min(first + i * kWarpLanes + lane_index(), end - 1));
        int experts[kBatch];
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) experts[i] = p.expert_map.expert(ids[i], p.experts);
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            if (first + i * kWarpLanes >= end) break;
            const u32 slot = first + i * kWarpLanes + lane_index();
            visit(slot < end ? static_cast<int>(slot) : -1, slot < end ? experts[i] : -1);
        }
    }
}

// Shared memory: `experts` words.
EW_DEVICE void count_slots(const SortParams& p) {
    extern __shared__ u32 counts[];
    for (u32 e = threadIdx.x; e < p.experts; e += blockDim.x) counts[e] = 0;
    __syncthreads();
    follow_previous_kernel();
    for_each_slot(p, warp_index(), [&](int, int expert) {
        if (expert >= 0) atomicAdd(&counts[expert], 1);
    });
    __syncthreads();
    for (u32 e = threadIdx.x; e < p.experts; e += blockDim.x) p.block_counts[blockIdx.x * p.experts + e] = counts[e];
}

// Shared memory: `3 + ranking_warps` arrays of `experts + 1` words.
EW_DEVICE void sort_slots(const SortParams& p) {
    extern __shared__ u32 words[];
    const u32 pitch = p.experts + 1, warp = warp_index();
    u32* first_row = words;
    u32* first_tile = words + pitch;
    u32* in_earlier_blocks = words + 2 * pitch;
    u32* taken = words + 3 * pitch;  // [warp, expert]: first the warp's count, then the expert's rows before its next
    for (u32 i = threadIdx.x; i < (3 + p.ranking_warps) * pitch; i += blockDim.x) words[i] = 0;
    __syncthreads();
    follow_previous_kernel();

    for_each_slot(p, warp, [&](int, int expert) {
        if (expert >= 0) atomicAdd(&taken[warp * pitch + expert], 1);
    });
    if (gridDim.x > 1) {
#pragma unroll 8
        for (u32 i = threadIdx.x; i < gridDim.x * p.experts; i += blockDim.x) {
            const u32 count = p.block_counts[i], block = i / p.experts, expert = i % p.experts;
            if (block != blockIdx.x) atomicAdd(&(block < blockIdx.x ? in_earlier_blocks : first_row)[expert], count);
        }
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
        u32 before = in_earlier_blocks[expert];
        for (u32 w = 0; w < p.ranking_warps; ++w) {
            const u32 count = taken[w * pitch + expert];
            taken[w * pitch + expert] = before;
            before += count;
        }
        first_row[expert] += before;
    }
    scan_groups(first_row, first_tile, p.experts, p.table.tile_rows);

    for_each_slot(p, warp, [&](int slot, int expert) {
        const u32 same = __match_any_sync(kAllLanes, expert), rank = __popc(same & ((1u << lane_index()) - 1));
        int row = expert;
        if (expert >= 0) {
            row = first_row[expert] + taken[warp * pitch + expert] + rank;
            if (static_cast<u32>(row) >= p.rows) row = kUnusedSlot;
        }
        if (row >= 0) p.token_of_row[row] = slot / p.top_k;
        if (slot >= 0) p.row_of_slot[slot] = row;
        __syncwarp();
        if (expert >= 0 && rank == 0) taken[warp * pitch + expert] += __popc(same);
        __syncwarp();
    });
    write_tile_table(p.table, first_row, first_tile, p.experts);
    if (p.counts) {
        const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
        for (u32 e = thread; e < p.experts; e += threads) p.counts[e] = first_row[e + 1] - first_row[e];
        for (u32 row = first_row[p.experts] + thread; row < p.rows; row += threads) p.token_of_row[row] = ~0u;
    }
}

// A stable counting sort of the slots by expert, which gives every used slot a row, and the GEMMs their tile table.
//
// Each block owns a run of the slots and each of its ranking warps a part of that run. It also needs the counts of the
// other blocks. With few slots it makes those itself. Otherwise `count_slots` runs first, and leaves them to be read.
#include "base/array.cuh"
#include "groups/schedule.cuh"
#include "permute/cuda/slots.cuh"

constexpr u32 kSortWarps = 16;

struct EW_REPR_C SortParams {
    Array ids;
    ExpertMap expert_map;
    TileTable table;
    u32* block_counts;  // [blocks, experts], if `count_slots` has run
    u32* token_of_row;
    int* row_of_slot;  // negative for a slot without a row
    u32* counts;       // if wanted, and then the rows that no slot has get the token -1
    u32* used_rows;    // if wanted, gets the number of rows that have a slot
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
    if (warp >= p.ranking_warps) return;
    const u32 begin = (blockIdx.x * p.ranking_warps + warp) * p.warp_slots, end = min(begin + p.warp_slots, p.slots);
    const auto load = [&](u32 slot) { return slot < end ? p.ids.integer(slot) : -1; };
    i64 id = load(begin + lane_index());
#pragma unroll 1
    for (u32 first = begin; first < end; first += kWarpLanes) {
        const u32 slot = first + lane_index();
        const int expert = p.expert_map.expert(id, p.experts);
        id = load(slot + kWarpLanes);
        visit(slot < end ? static_cast<int>(slot) : -1, expert);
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

// Adds the counts of every other block to those of the `earlier` or of the `later` blocks.
EW_DEVICE void count_other_blocks(const SortParams& p, u32* earlier, u32* later) {
    if (p.block_counts) {
        const u32 parts = max(blockDim.x / max(p.experts, 1u), 1u);
        for (u32 i = threadIdx.x; i < parts * p.experts; i += blockDim.x) {
            const u32 expert = i % p.experts;
            u32 before = 0, after = 0;
#pragma unroll 16
            for (u32 block = i / p.experts; block < gridDim.x; block += parts) {
                const u32 count = p.block_counts[block * p.experts + expert];
                before += block < blockIdx.x ? count : 0, after += block > blockIdx.x ? count : 0;
            }
            atomicAdd(&earlier[expert], before), atomicAdd(&later[expert], after);
        }
        return;
    }
    constexpr u32 kBatch = 8;
    const u32 own = p.ranking_warps * p.warp_slots, begin = blockIdx.x * own;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < p.slots && gridDim.x > 1; first += kBatch * blockDim.x) {
        i64 ids[kBatch];
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) ids[i] = p.ids.integer(min(first + i * blockDim.x, p.slots - 1));
        int experts[kBatch];
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) experts[i] = p.expert_map.expert(ids[i], p.experts);
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const u32 slot = first + i * blockDim.x;
            if (slot < p.slots && slot - begin >= own && experts[i] >= 0)
                atomicAdd(&(slot < begin ? earlier : later)[experts[i]], 1);
        }
    }
}

// The lanes that have this lane's expert, if it has one. A vote on each bit is quicker than `__match_any_sync`.
EW_DEVICE u32 lanes_with_expert(int expert, u32 experts) {
    u32 same = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll 4
    for (u32 bit = 1; bit < experts; bit *= 2)
        same &= __ballot_sync(kAllLanes, expert & bit) ^ (expert & bit ? 0 : ~0u);
    return same;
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
    count_other_blocks(p, in_earlier_blocks, first_row);
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
        u32 before = in_earlier_blocks[expert], counts[kSortWarps];
#pragma unroll
        for (u32 w = 0; w < kSortWarps; ++w) counts[w] = w < p.ranking_warps ? taken[w * pitch + expert] : 0;
#pragma unroll
        for (u32 w = 0; w < kSortWarps; before += counts[w++]) {
            if (w < p.ranking_warps) taken[w * pitch + expert] = before;
        }
        first_row[expert] += before;
    }
    scan_groups(first_row, first_tile, p.experts, p.table.tile_rows);

    for_each_slot(p, warp, [&](int slot, int expert) {
        const u32 same = lanes_with_expert(expert, p.experts), rank = __popc(same & ((1u << lane_index()) - 1));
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
    if (p.used_rows && blockIdx.x == 0 && threadIdx.x == 0) *p.used_rows = min(first_row[p.experts], p.rows);
    if (p.counts) {
        const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
        for (u32 e = thread; e < p.experts; e += threads) p.counts[e] = first_row[e + 1] - first_row[e];
        for (u32 row = first_row[p.experts] + thread; row < p.rows; row += threads) p.token_of_row[row] = ~0u;
    }
}

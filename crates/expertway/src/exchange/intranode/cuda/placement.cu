// Gives each slot of a batch its offsets, and counts the slots of each expert and then the tokens of each rank.
//
// `wait_to_send` does so for a small batch. A large one is split among several blocks beforehand: `count_parts` leaves
// each block's counts in `part_counts`, and `place_parts` continues from the counts of the blocks before it.
#pragma once
#include "exchange/layout/layout.cuh"

// Those of `lanes` that have this lane's value, which is below `limit`. A vote for each bit is several times as quick
// as the match instruction, whose time grows with the number of different values.
EW_DEVICE u32 lanes_with(u32 value, u32 limit, u32 lanes) {
#pragma unroll 1
    for (u32 bit = 1; bit < limit; bit *= 2) {
        const u32 votes = __ballot_sync(kAllLanes, value & bit);
        lanes &= value & bit ? votes : ~votes;
    }
    return lanes;
}

// The first expert of the token's destination number `index`, where there are more ranks than slots. Sets `too_many` if
// the token has more destinations than slots.
EW_DEVICE int nth_destination(const ExchangeParams& p, u32 token, u32 index, bool& too_many) {
    int expert = -1;
    u32 found = 0;
#pragma unroll 1
    for (u32 rank = 0; rank < p.step.comm.ranks; ++rank) {
        if (p.destinations.row<u8>(token)[rank] && found++ == index) expert = p.step.comm.first_expert_of(rank);
    }
    too_many |= found > p.step.header.top_k;
    return expert;
}

// A warp walks its run of the batch with a lane for each slot, several whole tokens at a time. It adds their counts to
// `taken`.
template <bool kPlaces>
EW_DEVICE void walk_slots(const ExchangeParams& p, u32* taken, bool& too_many) {
    const Comm& comm = p.step.comm;
    const u32 top_k = p.step.header.top_k, tokens = p.step.header.tokens, lane = lane_index();
    const u32 pass_slots = kWarpLanes / top_k * top_k;
    const u32 run_slots = divide_up(tokens, gridDim.x * p.placement_warps) * top_k;
    const u32 begin = (blockIdx.x * p.placement_warps + warp_index()) * run_slots;
    const u32 end = min(begin + run_slots, tokens * top_k);
    const u32 earlier_lanes = (1u << lane) - 1, earlier_tokens = (1u << lane / top_k * top_k) - 1;
    // With a slot for each rank, the destinations' bytes stand in for the ids.
    const bool are_bytes = p.destinations.data && top_k == comm.ranks;
    const int own_expert = are_bytes ? comm.first_expert_of(lane % top_k) : -1;
    const auto id_of = [&](u32 slot) -> i64 {
        if (lane >= pass_slots || slot >= end) return -1;
        if (are_bytes) return p.destinations.row<u8>(0)[slot];
        return p.destinations.data ? nth_destination(p, slot / top_k, lane, too_many) : p.ids.integer(slot);
    };
    i64 next_id = id_of(begin + lane);
#pragma unroll 1
    for (u32 first = begin; first < end; first += pass_slots) {
        const u32 slot = first + lane;
        const int expert = are_bytes ? (next_id > 0 ? own_expert : -1) : comm.expert(next_id);
        const int rank = comm.rank_of(expert);
        const bool used = expert >= 0;
        next_id = id_of(slot + pass_slots);
        const u32 same_rank = lanes_with(rank, comm.ranks, __ballot_sync(kAllLanes, used));
        // Counts a token once for each of its ranks, by the first of its lanes that names the rank.
        const u32 visits = same_rank & __ballot_sync(kAllLanes, !(same_rank & earlier_lanes & ~earlier_tokens));
        if constexpr (kPlaces) {
            // A rank's experts are consecutive, so their low bits tell them apart.
            const u32 same_expert = lanes_with(expert, comm.rank_experts, same_rank);
            Slot placed = {-1};
            if (used) {
                placed = {expert, taken[expert] + __popc(same_expert & earlier_lanes),
                          taken[comm.experts + rank] + __popc(visits & earlier_tokens)};
            }
            if (lane < pass_slots && slot < end) p.step.tables.slots[slot] = placed;
            __syncwarp();
        }
        if (used) atomicAdd(&taken[expert], 1);
        if (used && !(same_rank & earlier_lanes)) atomicAdd(&taken[comm.experts + rank], __popc(visits));
        __syncwarp();
    }
}

EW_DEVICE u32 count_words(const Comm& comm) { return comm.experts + comm.ranks; }

// A part's counts are followed by a word that is not 0 if one of its tokens has too many destinations.
EW_DEVICE u32* counts_of_part(const Step& step, u32 part) {
    return step.tables.part_counts + part * (count_words(step.comm) + 1);
}

EW_DEVICE u32 sum_of_parts(const Step& step, u32 parts, u32 word) {
    u32 sum = 0;
#pragma unroll 8
    for (u32 part = 0; part < parts; ++part) sum += counts_of_part(step, part)[word];
    return sum;
}

// Places this block's part of the batch, and returns the counts up to its end, in shared memory.
EW_DEVICE const u32* place_slots(const ExchangeParams& p, bool& too_many) {
    extern __shared__ u32 counters[];
    const u32 pitch = count_words(p.step.comm), warp = warp_index(), last = p.placement_warps - 1;
    for (u32 i = threadIdx.x; i < p.placement_warps * pitch; i += blockDim.x) {
        counters[i] = i < pitch ? sum_of_parts(p.step, blockIdx.x, i) : 0;
    }
    __syncthreads();
    if (warp < last) walk_slots<false>(p, counters + (warp + 1) * pitch, too_many);
    __syncthreads();
    for (u32 i = threadIdx.x; i < pitch; i += blockDim.x) {
        u32 before = counters[i];
        for (u32 w = 1; w <= last; ++w) counters[w * pitch + i] = before += counters[w * pitch + i];
    }
    __syncthreads();
    if (warp <= last) walk_slots<true>(p, counters + warp * pitch, too_many);
    __syncthreads();
    return counters + last * pitch;
}

EW_DEVICE void count_parts(const ExchangeParams& p) {
    extern __shared__ u32 counters[];
    const u32 words = count_words(p.step.comm);
    for (u32 i = threadIdx.x; i < words; i += blockDim.x) counters[i] = 0;
    __syncthreads();
    bool too_many = false;
    if (warp_index() < p.placement_warps) walk_slots<false>(p, counters, too_many);
    too_many = __syncthreads_or(too_many);
    u32* counts = counts_of_part(p.step, blockIdx.x);
    for (u32 i = threadIdx.x; i <= words; i += blockDim.x) counts[i] = i < words ? counters[i] : too_many;
}

EW_DEVICE void place_parts(const ExchangeParams& p) {
    bool too_many = false;
    place_slots(p, too_many);
}

// The whole batch's counts, in shared memory. `wait_to_send` calls this.
EW_DEVICE const u32* place_batch(const ExchangeParams& p, bool& too_many) {
    extern __shared__ u32 counters[];
    if (p.placement_blocks == 1) return place_slots(p, too_many);
    const u32 words = count_words(p.step.comm);
    for (u32 i = threadIdx.x; i <= words; i += blockDim.x) {
        const u32 sum = sum_of_parts(p.step, p.placement_blocks, i);
        if (i < words) counters[i] = sum;
        too_many |= i == words && sum;
    }
    __syncthreads();
    return counters;
}

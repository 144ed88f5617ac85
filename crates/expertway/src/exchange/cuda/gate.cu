// The gates: one block that waits for the other ranks, and works out a route's tables.
#include "exchange/cuda/headers.cuh"
#include "cuda/scan.cuh"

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

// The first expert of the token's destination number `index`, among more ranks than it has slots. `too_many` is set if
// they leave one out.
EW_DEVICE int nth_destination(const ExchangeParams& p, u32 token, u32 index, bool& too_many) {
    int expert = -1;
    u32 found = 0;
#pragma unroll 1
    for (u32 rank = 0; rank < p.step.team.ranks; ++rank) {
        if (p.destinations.row<u8>(token)[rank] && found++ == index) expert = p.step.team.first_expert_of(rank);
    }
    too_many |= found > p.step.header.top_k;
    return expert;
}

// A warp goes through its run of the batch, as many whole tokens at a time as have a lane for each slot. `taken` holds
// its counts: slots for each expert, and then tokens for each rank.
template <bool kPlaces>
EW_DEVICE void walk_slots(const ExchangeParams& p, u32* taken, bool& too_many) {
    const Team& team = p.step.team;
    const u32 top_k = p.step.header.top_k, tokens = p.step.header.tokens, lane = lane_index();
    const u32 pass_slots = kWarpLanes / top_k * top_k, run_slots = divide_up(tokens, p.ranking_warps) * top_k;
    const u32 begin = warp_index() * run_slots, end = min(begin + run_slots, tokens * top_k);
    const u32 earlier_lanes = (1u << lane) - 1, earlier_tokens = (1u << lane / top_k * top_k) - 1;
    // With a slot for each rank, the destinations' bytes stand in for the ids.
    const bool are_bytes = p.destinations.data && top_k == team.ranks;
    const int own_expert = are_bytes ? team.first_expert_of(lane % top_k) : -1;
    const auto id_of = [&](u32 slot) -> i64 {
        if (lane >= pass_slots || slot >= end) return -1;
        if (are_bytes) return p.destinations.row<u8>(0)[slot];
        return p.destinations.data ? nth_destination(p, slot / top_k, lane, too_many) : p.ids.integer(slot);
    };
    i64 next_id = id_of(begin + lane);
#pragma unroll 1
    for (u32 first = begin; first < end; first += pass_slots) {
        const u32 slot = first + lane;
        const int expert = are_bytes ? (next_id > 0 ? own_expert : -1) : team.expert(next_id);
        const int rank = team.rank_of(expert);
        const bool used = expert >= 0;
        next_id = id_of(slot + pass_slots);
        const u32 same_rank = lanes_with(rank, team.ranks, __ballot_sync(kAllLanes, used));
        // One lane of each token stands for it on each of its ranks.
        const u32 visits = same_rank & __ballot_sync(kAllLanes, !(same_rank & earlier_lanes & ~earlier_tokens));
        if constexpr (kPlaces) {
            // A rank's experts are consecutive, so their low bits tell them apart.
            const u32 same_expert = lanes_with(expert, divide_up(team.experts, team.ranks), same_rank);
            Slot placed = {-1};
            if (used) {
                placed = {expert, taken[expert] + __popc(same_expert & earlier_lanes),
                          taken[team.experts + rank] + __popc(visits & earlier_tokens)};
            }
            if (lane < pass_slots && slot < end) p.step.tables.slots[slot] = placed;
            __syncwarp();
        }
        if (used) atomicAdd(&taken[expert], 1);
        if (used && !(same_rank & earlier_lanes)) atomicAdd(&taken[team.experts + rank], __popc(visits));
        __syncwarp();
    }
}

// Gives each slot of the whole batch its places, and returns the batch's counts in shared memory.
EW_DEVICE const u32* place_slots(const ExchangeParams& p, bool& too_many) {
    extern __shared__ u32 counters[];
    const u32 pitch = p.step.team.experts + p.step.team.ranks, warp = warp_index(), last = p.ranking_warps - 1;
    for (u32 i = threadIdx.x; i < p.ranking_warps * pitch; i += blockDim.x) counters[i] = 0;
    __syncthreads();
    if (warp < last) walk_slots<false>(p, counters + (warp + 1) * pitch, too_many);
    __syncthreads();
    for (u32 i = threadIdx.x; i < pitch; i += blockDim.x) {
        for (u32 w = 1, before = 0; w <= last; ++w) counters[w * pitch + i] = before += counters[w * pitch + i];
    }
    __syncthreads();
    if (warp <= last) walk_slots<true>(p, counters + warp * pitch, too_many);
    __syncthreads();
    return counters + last * pitch;
}

// A layer's weights have usually pushed the control block out of L2, and its words are needed one after another.
EW_DEVICE void prefetch_control(const Team& team) {
    constexpr u32 kSectorBytes = 32;
    const u32 offset = threadIdx.x * kSectorBytes;
    if (offset < sizeof(Control)) prefetch_to_l2(reinterpret_cast<const u8*>(&team.own()) + offset);
}

EW_DEVICE void send_gate(const ExchangeParams& p) {
    const Step& step = p.step;
    const Team& team = step.team;
    prefetch_control(team);
    if (step.is_idle_round()) return;
    bool too_many = false;
    const u32* counts = step.starts_route() ? place_slots(p, too_many) : nullptr;
    u64 number;
    if (!open_to_send(step, number)) return;
    if (p.destinations.data && __syncthreads_or(too_many)) {
        report(team, 0, Cause::kOverflow, static_cast<u32>(Excess::kDestinations), step.header.top_k, 0);
        return;
    }
    if (!step.starts_route()) return;
    u32* staged = reinterpret_cast<u32*>(team.buffer(team.rank, number));
    for (u32 i = threadIdx.x; i < team.experts + team.ranks; i += blockDim.x) {
        staged[i] = p.counts.data && i < team.experts ? p.counts.integer(i) : counts[i];
    }
}

// Reports the first thing that the results have no room for. The whole block calls this, with the same values.
EW_DEVICE void check_room(const Step& step, const Totals& totals, u32 fullest) {
    const u32 room[] = {step.room_tokens, step.room_rows, step.tables.expert_rows, step.most_tokens};
    const u32 needed[] = {totals.tokens, totals.rows, fullest, totals.most_tokens};
    u32 excess = 0, mine = 0, theirs = 0;
#pragma unroll
    for (u32 i = static_cast<u32>(Excess::kDestinations); i-- > 0;) {
        if (needed[i] > room[i]) excess = i, mine = room[i], theirs = needed[i];
    }
    if (theirs) report(step.team, 0, Cause::kOverflow, excess, mine, theirs);
}

// Fills the tables that say where each source's rows go.
EW_DEVICE void lay_out_rows(const Step& step, u64 number, const Header* headers) {
    constexpr u32 kBatch = 8;
    __shared__ u32 slots[kMaxExperts + 1], blocks[kMaxExperts + 1], tokens[kMaxRanks + 1], unused[kMaxRanks + 1];
    __shared__ const u32* counts_of[kMaxRanks];
    __shared__ u32 most_tokens, fullest;
    const Team& team = step.team;
    const Tables& tables = step.tables;
    const u32 experts = team.local_experts;
    const bool peer = is_peer(team);
    if (threadIdx.x == 0) most_tokens = fullest = 0;
    if (threadIdx.x < team.ranks) {
        counts_of[threadIdx.x] = peer ? reinterpret_cast<const u32*>(team.buffer(threadIdx.x, number)) : nullptr;
    }
    __syncthreads();
    const u32 own_tokens = peer ? counts_of[threadIdx.x][team.experts + team.rank] : 0;
    if (peer) atomicMax(&most_tokens, headers[threadIdx.x].tokens);
    for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        u32 total = 0;
        for (u32 first = 0; first < team.ranks; first += kBatch) {
            u32 counts[kBatch];
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                const u32* theirs = first + i < team.ranks ? counts_of[first + i] : nullptr;
                counts[i] = theirs ? theirs[team.first_expert + expert] : 0;
            }
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                if (first + i < team.ranks) tables.earlier_rows[(first + i) * experts + expert] = total;
                total += counts[i];
            }
        }
        tables.counts[expert] = slots[expert] = total;
        atomicAdd(&team.own().expert_load[expert], total);
        if (step.tells_counts()) team.panel->counts[expert] = total;
        if (tables.expert_rows) atomicMax(&fullest, total);
    }
    if (threadIdx.x < team.ranks) tokens[threadIdx.x] = own_tokens;
    scan_groups(slots, blocks, experts, tables.rounding);
    scan_groups(tokens, unused, team.ranks, 1);
    const auto first_row = [&](u32 i) {
        return tables.expert_rows ? i * tables.expert_rows : blocks[i] * tables.rounding;
    };
    for (u32 i = threadIdx.x; i <= experts; i += blockDim.x) tables.first_of_expert[i] = first_row(i);
    if (threadIdx.x <= team.ranks) tables.first_of_rank[threadIdx.x] = tokens[threadIdx.x];
    const u32 rows = tables.alignment ? first_row(experts) : tokens[team.ranks];
    const Totals totals = {tokens[team.ranks], slots[experts], rows, most_tokens};
    if (threadIdx.x == 0) {
        tables.id[0] = number + 1, tables.id[1] = most_tokens;
        team.panel->totals = totals;
    }
    check_room(step, totals, fullest);
}

EW_DEVICE void receive_gate(const ExchangeParams& p) {
    u64 number;
    if (p.step.is_idle_round() || !open_to_receive(p.step, number) || !p.step.starts_route()) return;
    lay_out_rows(p.step, number, p.step.team.own().headers[number % kDepth]);
}

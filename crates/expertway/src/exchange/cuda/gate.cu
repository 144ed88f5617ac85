// The gates: one block that waits for the other ranks, and works out a route's tables.
#include "exchange/cuda/protocol.cuh"
#include "gemm/cuda/schedule.cuh"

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

// A warp goes through its run of the batch, as many whole tokens at a time as have a lane for each slot. `taken` holds
// its counts: slots for each expert, and then tokens for each rank.
template <bool kPlaces>
EW_DEVICE void walk_slots(const ExchangeParams& p, u32* taken) {
    const Team& team = p.step.team;
    const u32 top_k = p.step.header.top_k, tokens = p.step.header.tokens, lane = lane_index();
    const u32 pass_slots = kWarpLanes / top_k * top_k, run_slots = divide_up(tokens, p.ranking_warps) * top_k;
    const u32 begin = warp_index() * run_slots, end = min(begin + run_slots, tokens * top_k);
    const u32 earlier_lanes = (1u << lane) - 1, earlier_tokens = (1u << lane / top_k * top_k) - 1;
    const auto id_of = [&](u32 slot) { return lane < pass_slots && slot < end ? p.ids.integer(slot) : -1; };
    i64 next_id = id_of(begin + lane);
#pragma unroll 1
    for (u32 first = begin; first < end; first += pass_slots) {
        const u32 slot = first + lane;
        const bool used = next_id >= 0 && next_id < team.experts;
        const int expert = used ? next_id : -1, rank = team.rank_of(expert);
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
EW_DEVICE const u32* place_slots(const ExchangeParams& p) {
    extern __shared__ u32 counters[];
    const u32 pitch = p.step.team.experts + p.step.team.ranks, warp = warp_index(), last = p.ranking_warps - 1;
    for (u32 i = threadIdx.x; i < p.ranking_warps * pitch; i += blockDim.x) counters[i] = 0;
    __syncthreads();
    if (warp < last) walk_slots<false>(p, counters + (warp + 1) * pitch);
    __syncthreads();
    for (u32 i = threadIdx.x; i < pitch; i += blockDim.x) {
        for (u32 w = 1, before = 0; w <= last; ++w) counters[w * pitch + i] = before += counters[w * pitch + i];
    }
    __syncthreads();
    if (warp <= last) walk_slots<true>(p, counters + warp * pitch);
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
    const Team& team = p.step.team;
    prefetch_control(team);
    const u64 number = step_number(team, Half::kSend);
    const u32* counts = p.step.starts_route() ? place_slots(p) : nullptr;
    if (!open_half(p.step, Half::kSend)) return;
    if (is_peer(team)) {
        Header header = p.step.header;
        if (!p.step.starts_route()) header.route = *p.step.tables.id;
        team.windows[threadIdx.x]->headers[number % kDepth][team.rank] = header;
    }
    if (threadIdx.x == 0) team.own().tickets[number % kDepth] = p.step.ticket;
    if (!p.step.starts_route()) return;
    u32* staged = reinterpret_cast<u32*>(team.buffer(team.rank, number));
    for (u32 i = threadIdx.x; i < team.experts + team.ranks; i += blockDim.x) staged[i] = counts[i];
}

// Returns whether every rank has sent the same kind of step. If not, the lowest rank that differs is reported.
EW_DEVICE bool compare_headers(const Team& team, const Header* headers) {
    __shared__ u32 lowest;
    const u32* mine = reinterpret_cast<const u32*>(&headers[team.rank]);
    const u32* theirs = reinterpret_cast<const u32*>(&headers[min(threadIdx.x, team.ranks - 1)]);
    u32 field = kAgreedFields;
    if (is_peer(team)) {
#pragma unroll
        for (u32 i = kAgreedFields; i-- > 0;) field = mine[i] != theirs[i] ? i : field;
    }
    if (threadIdx.x == 0) lowest = kMaxRanks;
    if (!__syncthreads_or(field < kAgreedFields)) return true;
    if (field < kAgreedFields) atomicMin(&lowest, threadIdx.x);
    __syncthreads();
    if (threadIdx.x == lowest) {
        Fault& fault = team.panel->fault;
        fault.field = field, fault.mine = mine[field], fault.theirs = theirs[field];
    }
    return !report(team, threadIdx.x == lowest ? Cause::kDisagreement : Cause::kNone);
}

// Fills the tables that say where each source's rows go.
EW_DEVICE void lay_out_rows(const Step& step, u64 number, const Header* headers) {
    constexpr u32 kBatch = 8;
    __shared__ u32 slots[kMaxExperts + 1], blocks[kMaxExperts + 1], tokens[kMaxRanks + 1], unused[kMaxRanks + 1];
    __shared__ const u32* counts_of[kMaxRanks];
    __shared__ u32 most_tokens;
    const Team& team = step.team;
    const Tables& tables = step.tables;
    const u32 alignment = max(tables.alignment, 1u), experts = team.local_experts;
    const bool peer = is_peer(team);
    if (threadIdx.x == 0) most_tokens = 0;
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
    }
    if (threadIdx.x < team.ranks) tokens[threadIdx.x] = own_tokens;
    scan_groups(slots, blocks, experts, alignment);
    scan_groups(tokens, unused, team.ranks, 1);
    for (u32 i = threadIdx.x; i <= experts; i += blockDim.x) tables.first_of_expert[i] = blocks[i] * alignment;
    if (threadIdx.x <= team.ranks) tables.first_of_rank[threadIdx.x] = tokens[threadIdx.x];
    if (threadIdx.x == 0) {
        const u32 rows = tables.alignment ? blocks[experts] * alignment : tokens[team.ranks];
        *tables.id = number + 1;
        team.panel->totals = {tokens[team.ranks], slots[experts], rows, most_tokens};
    }
}

EW_DEVICE void receive_gate(const ExchangeParams& p) {
    const Team& team = p.step.team;
    const u64 number = step_number(team, Half::kReceive);
    const Header* headers = team.own().headers[number % kDepth];
    if (open_half(p.step, Half::kReceive) && compare_headers(team, headers) && p.step.starts_route()) {
        lay_out_rows(p.step, number, headers);
    }
}

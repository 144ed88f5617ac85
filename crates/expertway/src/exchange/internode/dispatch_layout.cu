// Works out a new route's streams. There is a block for each node, and a thread takes a token at a time.
#include "exchange/internode/layout.cuh"

// A set of a node's ranks.
struct Visited {
    u64 low = 0, high = 0;

    EW_DEVICE bool has(u32 index) const { return (index < 64 ? low >> index : high >> (index - 64)) & 1; }
    EW_DEVICE void add(u32 index) { index < 64 ? low |= 1ull << index : high |= 1ull << (index - 64); }
    EW_DEVICE u32 count() const { return __popcll(low) + __popcll(high); }

    EW_DEVICE u32 below(u32 index) const {
        return index < 64 ? __popcll(low & ((1ull << index) - 1))
                          : __popcll(low) + __popcll(high & ((1ull << (index - 64)) - 1));
    }
};

// The block's node, whose experts are numbered rank by rank.
struct Node {
    const NetworkParams& p;
    const u32* members;
    u32 ranks, experts = 0;

    EW_DEVICE explicit Node(const NetworkParams& params) : p(params) {
        const Team& team = p.exchange.step.team;
        members = p.relay.members + p.relay.first_member[blockIdx.x];
        ranks = p.relay.first_member[blockIdx.x + 1] - p.relay.first_member[blockIdx.x];
        // Only the group's last rank with experts can hold fewer than the others.
        const u32 full = team.experts / team.rank_experts, member = threadIdx.x < ranks ? members[threadIdx.x] : ~0u;
        experts = __syncthreads_count(member < full) * team.rank_experts;
        if (__syncthreads_or(member == full)) experts += team.experts % team.rank_experts;
    }

    // The number of `expert` in the node, or -1. `index` becomes that of its rank.
    EW_DEVICE int local(int expert, u32& index) const {
        const Team& team = p.exchange.step.team;
        if (expert < 0) return -1;
        const u32 rank = team.rank_of(expert);
        if (p.relay.seats[rank].node != blockIdx.x) return -1;
        index = p.relay.seats[rank].index;
        return team.first_expert_of(index) + expert - team.first_expert_of(rank);
    }
};

// The sum of `value` over the block's earlier threads. `total` becomes that over all.
EW_DEVICE u64 sum_before(u64 value, u64& total) {
    __shared__ u64 of_warp[kBlockWarps];
    const u32 own_warp = warp_index();
    u64 sum = value;
#pragma unroll
    for (u32 distance = 1; distance < kWarpLanes; distance *= 2) {
        const u64 more = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane_index() >= distance) sum += more;
    }
    __syncthreads();
    if (lane_index() == kWarpLanes - 1) of_warp[own_warp] = sum;
    __syncthreads();
    total = 0;
    for (u32 warp = 0; warp < blockDim.x / kWarpLanes; ++warp) {
        if (warp == own_warp) sum += total;
        total += of_warp[warp];
    }
    return sum - value;
}

// How many of the nodes below `end` a token's destinations name.
EW_DEVICE u32 nodes_named(const NetworkParams& p, u32 token, u32 end) {
    u32 named = 0;
    for (u32 node = 0; node < end; ++node) {
        bool any = false;
        for (u32 i = p.relay.first_member[node]; i < p.relay.first_member[node + 1]; ++i) {
            any |= p.exchange.destinations.row<u8>(token)[p.relay.members[i]] != 0;
        }
        named += any;
    }
    return named;
}

// A token that is routed by its destinations has a leg for each of its nodes, in their order.
EW_DEVICE void write_destination_legs(const NetworkParams& p, const Node& node, u32 token, bool goes, u32 place) {
    const u32 top_k = p.exchange.step.header.top_k;
    Leg* legs = p.legs() + static_cast<u64>(token) * top_k;
    const u32 slot = goes ? nodes_named(p, token, blockIdx.x) : top_k;
    if (slot < top_k) legs[slot] = {p.exchange.step.team.first_expert_of(node.members[0]), {place}};
    if (blockIdx.x != 0) return;
    const u32 named = nodes_named(p, token, p.relay.nodes);
    for (u32 unused = named; unused < top_k; ++unused) legs[unused] = {-1};
    if (named > top_k) p.report_far(Cause::kOverflow, 0, static_cast<u32>(Excess::kDestinations), top_k, 0);
}

EW_DEVICE void survey_streams(const NetworkParams& p) {
    // A tile's three sizes share a word.
    constexpr u32 kBits = 20, kMask = (1u << kBits) - 1;
    __shared__ u32 counts[kMaxExperts + kMaxRanks];
    const ExchangeParams& given = p.exchange;
    const Team& team = given.step.team;
    const Header& header = given.step.header;
    const Node node(p);
    // The destinations of an empty batch have no address.
    const bool by_ids = !given.counts.data;
    const u32 columns = by_ids ? header.top_k : header.carried;
    const auto note_at = [&](u32 place) {
        return p.relay.notes + (static_cast<u64>(blockIdx.x) * p.relay.stream_notes + place) * p.relay.note_bytes;
    };
    for (u32 i = threadIdx.x; i < node.experts + node.ranks; i += blockDim.x) counts[i] = 0;
    __syncthreads();

    u32 records = 0, visits = 0, slots = 0, index = 0;
    for (u32 first = 0; first < header.tokens; first += blockDim.x) {
        const u32 token = first + threadIdx.x;
        const bool is_token = token < header.tokens;
        const auto expert_of = [&](u32 slot) { return team.expert(given.ids.integer(token * columns + slot)); };
        Visited visited;
        u32 used = 0;
        for (u32 i = 0; is_token && i < (by_ids ? columns : node.ranks); ++i) {
            const int expert = by_ids ? node.local(expert_of(i), index) : -1;
            if (by_ids ? expert < 0 : !given.destinations.row<u8>(token)[node.members[index = i]]) continue;
            if (by_ids) atomicAdd(&counts[expert], 1), ++used;
            if (!visited.has(index)) atomicAdd(&counts[node.experts + index], 1);
            visited.add(index);
        }
        const bool goes = visited.count() != 0;
        u64 total;
        const u64 before = sum_before(goes + (u64{visited.count()} << kBits) + (u64{used} << 2 * kBits), total);
        const u32 place = records + (before & kMask), visit = visits + (before >> kBits & kMask);
        u32 slot_place = slots + (before >> 2 * kBits);
        records += total & kMask, visits += total >> kBits & kMask, slots += total >> 2 * kBits;
        if (!is_token) continue;

        int* ids = reinterpret_cast<int*>(note_at(place) + sizeof(Note));
        if (goes) *reinterpret_cast<Note*>(note_at(place)) = {team.rank, token, {visit, slot_place}};
        for (u32 slot = 0; slot < columns; ++slot) {
            const int expert = expert_of(slot), local = node.local(expert, index);
            if (goes) ids[slot] = local;
            if (expert < 0 && blockIdx.x == 0) {
                const u32 excess = team.excess(given.ids.integer(token * columns + slot));
                if (excess) p.report_far(Cause::kOverflow, 0, static_cast<u32>(Excess::kId), team.experts, excess);
            }
            if (by_ids && (local >= 0 || (expert < 0 && blockIdx.x == 0))) {
                p.legs()[token * columns + slot] = {expert, {place, visit + visited.below(index), slot_place}};
                slot_place += local >= 0;
            }
        }
        if (by_ids) continue;
        for (u32 i = 0; goes && i < node.ranks; ++i) reinterpret_cast<u8*>(ids + columns)[i] = visited.has(i);
        write_destination_legs(p, node, token, goes, place);
    }

    if (header.batch != kExact) {
        // Padding has no ids and no destinations.
        const u32 words = p.relay.note_bytes / 4, id_end = sizeof(Note) / 4 + columns;
        for (u64 i = threadIdx.x; i < u64{header.batch - records} * words; i += blockDim.x) {
            reinterpret_cast<int*>(note_at(records))[i] = i % words < id_end ? -1 : 0;
        }
        records = header.batch, visits = records * min(header.top_k, node.ranks), slots = records * header.top_k;
    }
    if (!by_ids && grid_thread() == 0 && given.counts.integer(0) == kInvalidCount) {
        p.report_far(Cause::kOverflow, 0, static_cast<u32>(Excess::kId), team.experts, 0);
    }
    for (u32 expert = threadIdx.x; !by_ids && expert < team.experts; expert += blockDim.x) {
        const int local = node.local(expert, index);
        if (local >= 0) counts[local] = given.counts.integer(expert);
    }
    __syncthreads();
    u32* head = p.relay.heads + blockIdx.x * p.relay.head_words;
    for (u32 i = threadIdx.x; i < node.experts + node.ranks; i += blockDim.x) head[kHeadSizes + i] = counts[i];
    if (threadIdx.x < 3) {
        const u32 size = threadIdx.x == kByNode ? records : threadIdx.x == kByRank ? visits : slots;
        head[threadIdx.x] = given.step.tables.stream_sizes[3 * blockIdx.x + threadIdx.x] = size;
    }
}

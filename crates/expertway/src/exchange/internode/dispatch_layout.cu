// The inter-node dispatch layout: which tokens go into each send buffer. A block takes a node, and a thread a token.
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
        const Comm& comm = p.exchange.step.comm;
        members = p.context.members + p.context.first_member[blockIdx.x];
        ranks = p.context.first_member[blockIdx.x + 1] - p.context.first_member[blockIdx.x];
        // Only the group's last rank with experts can hold fewer than the others.
        const u32 full = comm.experts / comm.rank_experts, member = threadIdx.x < ranks ? members[threadIdx.x] : ~0u;
        experts = __syncthreads_count(member < full) * comm.rank_experts;
        if (__syncthreads_or(member == full)) experts += comm.experts % comm.rank_experts;
    }

    // The index of `expert` in the node, or -1. Sets `index` to the index of its rank in the node.
    EW_DEVICE int local(int expert, u32& index) const {
        const Comm& comm = p.exchange.step.comm;
        if (expert < 0) return -1;
        const u32 rank = comm.rank_of(expert);
        if (p.context.locations[rank].node != blockIdx.x) return -1;
        index = p.context.locations[rank].index;
        return comm.first_expert_of(index) + expert - comm.first_expert_of(rank);
    }
};

// An exclusive prefix sum of `value` over the block. Sets `total` to the sum over all threads.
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
        for (u32 i = p.context.first_member[node]; i < p.context.first_member[node + 1]; ++i) {
            any |= p.exchange.destinations.row<u8>(token)[p.context.members[i]] != 0;
        }
        named += any;
    }
    return named;
}

// A token that is routed by destinations has a slot for each of its nodes, in the order of nodes.
EW_DEVICE void write_destination_slots(const NetworkParams& p, const Node& node, u32 token, bool goes, u32 position) {
    const u32 top_k = p.exchange.step.header.top_k;
    NetworkSlot* net_slots = p.net_slots() + static_cast<u64>(token) * top_k;
    const u32 slot = goes ? nodes_named(p, token, blockIdx.x) : top_k;
    if (slot < top_k) net_slots[slot] = {p.exchange.step.comm.first_expert_of(node.members[0]), {position}};
    if (blockIdx.x != 0) return;
    const u32 named = nodes_named(p, token, p.context.nodes);
    for (u32 unused = named; unused < top_k; ++unused) net_slots[unused] = {-1};
    if (named > top_k) p.report_network_fault(Cause::kOverflow, 0, static_cast<u32>(Excess::kDestinations), top_k, 0);
}

EW_DEVICE void internode_layout(const NetworkParams& p) {
    // The three sizes are scanned together, as fields of one word.
    constexpr u32 kBits = 20, kMask = (1u << kBits) - 1;
    __shared__ u32 counts[kMaxExperts + kMaxRanks];
    const ExchangeParams& given = p.exchange;
    const Comm& comm = given.step.comm;
    const Header& header = given.step.header;
    const Node node(p);
    // The destinations of an empty batch have no address.
    const bool by_ids = !given.counts.data;
    const u32 columns = by_ids ? header.top_k : header.carried;
    const auto meta_at = [&](u32 position) {
        return p.context.metadata +
               (static_cast<u64>(blockIdx.x) * p.context.metadata_capacity + position) * p.context.metadata_bytes;
    };
    for (u32 i = threadIdx.x; i < node.experts + node.ranks; i += blockDim.x) counts[i] = 0;
    __syncthreads();

    u32 records = 0, visits = 0, slots = 0, index = 0;
    for (u32 first = 0; first < header.tokens; first += blockDim.x) {
        const u32 token = first + threadIdx.x;
        const bool is_token = token < header.tokens;
        const auto expert_of = [&](u32 slot) { return comm.expert(given.ids.integer(token * columns + slot)); };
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
        const u32 position = records + (before & kMask), visit = visits + (before >> kBits & kMask);
        u32 slot_offset = slots + (before >> 2 * kBits);
        records += total & kMask, visits += total >> kBits & kMask, slots += total >> 2 * kBits;
        if (!is_token) continue;

        int* ids = reinterpret_cast<int*>(meta_at(position) + sizeof(Metadata));
        if (goes) *reinterpret_cast<Metadata*>(meta_at(position)) = {comm.rank, token, {visit, slot_offset}};
        for (u32 slot = 0; slot < columns; ++slot) {
            const int expert = expert_of(slot), local = node.local(expert, index);
            if (goes) ids[slot] = local;
            if (expert < 0 && blockIdx.x == 0) {
                const u32 excess = comm.excess(given.ids.integer(token * columns + slot));
                if (excess)
                    p.report_network_fault(Cause::kOverflow, 0, static_cast<u32>(Excess::kId), comm.experts, excess);
            }
            if (by_ids && (local >= 0 || (expert < 0 && blockIdx.x == 0))) {
                p.net_slots()[token * columns + slot] = {expert, {position, visit + visited.below(index), slot_offset}};
                slot_offset += local >= 0;
            }
        }
        if (by_ids) continue;
        for (u32 i = 0; goes && i < node.ranks; ++i) reinterpret_cast<u8*>(ids + columns)[i] = visited.has(i);
        write_destination_slots(p, node, token, goes, position);
    }

    if (!by_ids && grid_thread() == 0 && given.counts.integer(0) == kInvalidCount) {
        p.report_network_fault(Cause::kOverflow, 0, static_cast<u32>(Excess::kId), comm.experts, 0);
    }
    for (u32 expert = threadIdx.x; !by_ids && expert < comm.experts; expert += blockDim.x) {
        const int local = node.local(expert, index);
        if (local >= 0) counts[local] = given.counts.integer(expert);
    }
    __syncthreads();
    u32* summary = p.context.summaries + blockIdx.x * p.context.summary_words;
    for (u32 i = threadIdx.x; i < node.experts + node.ranks; i += blockDim.x) summary[kSummarySizes + i] = counts[i];
    if (threadIdx.x >= 3) return;
    const u32 used = threadIdx.x == kByNode ? records : threadIdx.x == kByRank ? visits : slots;
    const u32 most = threadIdx.x == kByNode ? 1 : threadIdx.x == kByRank ? min(header.top_k, node.ranks) : header.top_k;
    const u32 size = header.batch == kExact ? used : most * header.batch;
    summary[threadIdx.x] = given.step.tables.send_sizes[3 * blockIdx.x + threadIdx.x] = size;
    given.step.tables.used_sizes[3 * blockIdx.x + threadIdx.x] = used;
    if (threadIdx.x == kByNode) summary[kUsedTokens] = used;
}

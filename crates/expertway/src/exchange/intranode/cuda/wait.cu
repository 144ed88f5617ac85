// The wait kernels: one block that waits for the other ranks, and fills a new route's tables.
#include "exchange/intranode/cuda/headers.cuh"
#include "exchange/intranode/cuda/placement.cu"
#include "groups/scan.cuh"

// A layer's weights have usually pushed the control block out of L2, and its words are needed one after another.
EW_DEVICE void prefetch_control(const Comm& comm) {
    constexpr u32 kSectorBytes = 32;
    const u32 offset = threadIdx.x * kSectorBytes;
    if (offset < sizeof(Control)) prefetch_to_l2(reinterpret_cast<const u8*>(&comm.own()) + offset);
}

EW_DEVICE void wait_to_send(const ExchangeParams& p) {
    const Step& step = p.step;
    const Comm& comm = step.comm;
    prefetch_control(comm);
    if (step.is_idle_round()) return;
    for (u32 i = threadIdx.x; i < p.overlap.words; i += blockDim.x) p.overlap.progress[i] = 0;
    bool too_many = false;
    const u32* counts = step.starts_route() ? place_batch(p, too_many) : nullptr;
    u64 number;
    if (!open_to_send(step, number)) return;
    if (p.destinations.data && __syncthreads_or(too_many)) {
        report(comm, 0, Cause::kOverflow, static_cast<u32>(Excess::kDestinations), step.header.top_k, 0);
        return;
    }
    if (!step.starts_route()) return;
    if (p.counts.data && !comm.spans_nodes() && p.counts.integer(0) == kInvalidCount) {
        report(comm, 0, Cause::kOverflow, static_cast<u32>(Excess::kId), comm.experts, 0);
        return;
    }
    u32* staged = reinterpret_cast<u32*>(comm.buffer(comm.rank, number));
    for (u32 i = threadIdx.x; i < count_words(comm); i += blockDim.x) {
        staged[i] = p.counts.data && i < comm.experts ? p.counts.integer(i) : counts[i];
    }
}

// Reports the first capacity that the results exceed. The whole block calls this, with the same values.
EW_DEVICE void check_capacity(const Step& step, const Totals& totals, u32 fullest) {
    const u32 capacity[] = {step.token_capacity, step.row_capacity, step.tables.expert_rows, step.most_tokens};
    const u32 needed[] = {totals.tokens, totals.rows, fullest, totals.most_tokens};
    u32 excess = 0, mine = 0, theirs = 0;
#pragma unroll
    for (u32 i = static_cast<u32>(Excess::kDestinations); i-- > 0;) {
        if (needed[i] > capacity[i]) excess = i, mine = capacity[i], theirs = needed[i];
    }
    if (theirs) report(step.comm, 0, Cause::kOverflow, excess, mine, theirs);
}

// Fills the tables that say where each source's rows go.
EW_DEVICE void lay_out_rows(const Step& step, u64 number, const Header* headers) {
    constexpr u32 kBatch = 8;
    __shared__ u32 slots[kMaxExperts + 1], blocks[kMaxExperts + 1], tokens[kMaxRanks + 1], unused[kMaxRanks + 1];
    __shared__ const u32* counts_of[kMaxRanks];
    __shared__ u32 most_tokens, fullest;
    const Comm& comm = step.comm;
    const Tables& tables = step.tables;
    const u32 experts = comm.local_experts;
    const bool peer = is_peer(comm);
    if (threadIdx.x == 0) most_tokens = fullest = 0;
    if (threadIdx.x < comm.ranks) {
        counts_of[threadIdx.x] = peer ? reinterpret_cast<const u32*>(comm.buffer(threadIdx.x, number)) : nullptr;
    }
    __syncthreads();
    const u32 own_tokens = peer ? counts_of[threadIdx.x][comm.experts + comm.rank] : 0;
    if (peer) atomicMax(&most_tokens, headers[threadIdx.x].tokens);
    for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        u32 total = 0;
        for (u32 first = 0; first < comm.ranks; first += kBatch) {
            u32 counts[kBatch];
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                const u32* theirs = first + i < comm.ranks ? counts_of[first + i] : nullptr;
                counts[i] = theirs ? theirs[comm.first_expert + expert] : 0;
            }
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                if (first + i < comm.ranks) tables.earlier_rows[(first + i) * experts + expert] = total;
                total += counts[i];
            }
        }
        tables.counts[expert] = slots[expert] = total;
        atomicAdd(&comm.own().expert_load[expert], total);
        if (step.tells_counts()) comm.status->counts[expert] = total;
        if (tables.expert_rows) atomicMax(&fullest, total);
    }
    if (threadIdx.x < comm.ranks) tokens[threadIdx.x] = own_tokens;
    scan_groups(slots, blocks, experts, tables.rounding);
    scan_groups(tokens, unused, comm.ranks, 1);
    const auto first_row = [&](u32 i) {
        return tables.expert_rows ? i * tables.expert_rows : blocks[i] * tables.rounding;
    };
    for (u32 i = threadIdx.x; i <= experts; i += blockDim.x) tables.first_of_expert[i] = first_row(i);
    if (threadIdx.x <= comm.ranks) tables.first_of_rank[threadIdx.x] = tokens[threadIdx.x];
    const u32 rows = tables.alignment ? first_row(experts) : tokens[comm.ranks];
    const Totals totals = {tokens[comm.ranks], slots[experts], rows, most_tokens};
    if (threadIdx.x == 0) {
        tables.id[0] = number + 1, tables.id[1] = most_tokens;
        comm.status->totals = totals;
    }
    check_capacity(step, totals, fullest);
}

EW_DEVICE void wait_to_receive(const ExchangeParams& p) {
    u64 number;
    if (p.step.is_idle_round() || !open_to_receive(p.step, number) || !p.step.starts_route()) return;
    lay_out_rows(p.step, number, p.step.comm.own().headers[number % kDepth]);
}

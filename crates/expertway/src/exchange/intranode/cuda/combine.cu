// A combine's workers: pushing partial sums into their source ranks' buffers, and adding them there.
#pragma once
#include "exchange/intranode/cuda/direct.cu"

// `index` counts the tokens that this rank has received.
EW_DEVICE void push_token(const ExchangeParams& p, RowCopier& copier, u8* buffer, u32 index) {
    const Step& step = p.step;
    const u32 token = step.tables.origins[index].token, lane = lane_index();
    const int row = lane < step.header.top_k ? step.tables.rows[index * step.header.top_k + lane] : -1;
    const float weight = p.weights.data && row >= 0 ? p.weights.real(0, row) : 1.0f;
    const bool carries = lane < step.header.carried;
    float carried = 0.0f;
    if (step.header.carried && !step.tables.alignment) {
        const int own_row = __shfl_sync(kAllLanes, row, lowest_lane(__ballot_sync(kAllLanes, row >= 0)));
        if (carries) carried = p.carried.row<float>(own_row)[lane];
    }
    if (carries && step.tables.alignment && row >= 0) carried = p.carried.row<float>(0)[row];
    for (u32 rest = __ballot_sync(kAllLanes, row >= 0), lanes; rest; rest &= ~lanes) {
        lanes = step.header.kind == Kind::kCombineSlots ? 1u << lowest_lane(rest) : rest;
        u8* target = partial_address(step, buffer, token, step.comm.rank, highest_lane(lanes));
        if (!step.tables.alignment || (__popc(lanes) == 1 && !p.weights.data)) {
            copier.copy(p.row(__shfl_sync(kAllLanes, row, lowest_lane(lanes))), target, 1);
        } else {
            sum_row(p, token, Partials::sorted(p.row(max(row, 0)), weight, lanes, lane), target, 0, p.row_bytes / 16);
        }
        if (carries) carried_weight(p, target) = carried;
    }
}

// The same where each of the token's slots still has its own row and weight. They are summed on the way.
EW_DEVICE void push_slots(const ExchangeParams& p, u8* buffer, u32 index) {
    const Step& step = p.step;
    const u32 token = step.tables.origins[index].token, lane = lane_index(), top_k = step.header.top_k;
    const int received = lane < top_k ? step.tables.rows[index * top_k + lane] : -1;
    const u32 lanes = __ballot_sync(kAllLanes, received >= 0);
    if (!lanes) return;
    const int row = received >= 0 ? p.slot_rows.row<int>(received)[lane] : -1;
    const float weight = received >= 0 ? p.weights.real(received, lane) : 0.0f;
    const Partials partials = Partials::in_order(p.row(max(row, 0)), weight, __ballot_sync(kAllLanes, row >= 0));
    u8* target = partial_address(step, buffer, token, step.comm.rank, highest_lane(lanes));
    p.rows.dtype == DType::kBF16 ? sum_few<BF16>(partials, target, p.row_bytes / 16)
                                 : sum_few<F16>(partials, target, p.row_bytes / 16);
}

// A lower bound: the first of the received tokens `begin` to `end`, all of one source, whose index there is >= `token`.
EW_DEVICE u32 first_from(const Origin* origins, u32 begin, u32 end, u32 token) {
    while (begin < end) {
        const u32 middle = (begin + end) / 2;
        if (origins[middle].token < token) {
            begin = middle + 1;
        } else {
            end = middle;
        }
    }
    return begin;
}

template <bool kOfSlots = false>
EW_DEVICE void push_partials(const ExchangeParams& p) {
    __shared__ u32 firsts[kMaxRanks], counts[kMaxRanks], most;
    const Step& step = p.step;
    const Comm& comm = step.comm;
    const u64 number = step_number(comm, Phase::kSend);
    if (comm.own().failed || step.is_idle_round()) return;
    if (threadIdx.x == 0) most = 0;
    __syncthreads();
    if (threadIdx.x < comm.ranks) {
        u32 begin = step.tables.first_of_rank[threadIdx.x], end = step.tables.first_of_rank[threadIdx.x + 1];
        if (step.header.round ||
            (step.most_tokens > step.layout.capacity && step.tables.id[1] > step.layout.capacity)) {
            begin = first_from(step.tables.origins, begin, end, step.first_token());
            end = first_from(step.tables.origins, begin, end, step.first_token() + step.layout.capacity);
        }
        firsts[threadIdx.x] = begin;
        counts[threadIdx.x] = is_peer(comm) ? end - begin : 0;
        atomicMax(&most, counts[threadIdx.x]);
    }
    __syncthreads();
    RowCopier copier(p);
    count_moved_bytes(p);
    for_each_item(most, comm.ranks, [&](u32 index, u32 part) {
        const u32 source = peer_for(comm, part);
        if (index >= counts[source]) return;
        pace(comm, source, p.row_bytes);
        if constexpr (kOfSlots) {
            push_slots(p, comm.buffer(source, number), firsts[source] + index);
        } else {
            push_token(p, copier, comm.buffer(source, number), firsts[source] + index);
        }
    });
    copier.finish();
    close_phase(comm, Phase::kSend, number);
}

EW_DEVICE void push_sums(const ExchangeParams& p) { push_partials<true>(p); }

// Calls `visit(token, part, partials, own_partial)` for each part of the round's tokens, and closes the phase.
template <class Visit>
EW_DEVICE void for_each_sum(const ExchangeParams& p, const Visit& visit) {
    const Step& step = p.step;
    const Comm& comm = step.comm;
    const u64 number = step_number(comm, Phase::kReceive);
    if (step.is_idle_round()) return;
    const u32 top_k = step.header.top_k, lane = lane_index();
    for_each_item(
        step.share(step.header.tokens), divide_up(p.row_bytes / 16, kPartPieces), [&](u32 position, u32 part) {
            const u32 token = step.first_token() + position;
            int expert = lane < top_k ? step.tables.slots[token * top_k + lane].expert : -1;
            float weight = p.weights.data && lane < top_k ? p.weights.real(token, lane) : 1.0f;
            const u32 slot = p.ids.data ? follow_ids(p, token, expert, weight) : lane;
            const int rank = comm.rank_of(expert);
            const bool per_slot = step.header.kind == Kind::kCombineSlots;
            const u32 last = per_slot ? lane : highest_lane(__match_any_sync(kAllLanes, rank));
            const bool has_sent = rank >= 0 && !(comm.masks && comm.own().progress.masked[rank]);
            const u32 lanes = __ballot_sync(kAllLanes, has_sent && last == lane);
            const u8* row = partial_address(step, comm.buffer(comm.rank, number), token, rank, per_slot ? slot : last);
            visit(token, part, Partials::sorted(row, weight, lanes, p.by_rank ? rank : lane), has_sent ? row : nullptr);
        });
    close_phase(comm, Phase::kReceive, number);
}

EW_DEVICE void sum_partials(const ExchangeParams& p) {
    if (p.step.comm.own().failed) return poison_sums(p);
    if (has_direct_partials(p.step.comm)) return sum_direct_partials(p);
    for_each_sum(p, [&](u32 token, u32 part, const Partials& partials, const u8* own_partial) {
        if (p.step.header.carried && part == 0) sum_carried(p, token, partials, own_partial);
        sum_row(p, token, partials, p.row(token), part * kPartPieces, min((part + 1) * kPartPieces, p.row_bytes / 16));
    });
}

// A relay rank's sums in FP32. `row_bytes` is that of the partial sums.
EW_DEVICE void sum_to_floats(const ExchangeParams& p) {
    if (p.step.comm.own().failed) return;
    for_each_sum(p, [&](u32 token, u32 part, const Partials& partials, const u8* own_partial) {
        // The source reads no sum of a token that has no term here.
        if (!partials.count) return;
        if (p.step.header.carried && part == 0) sum_carried(p, token, partials, own_partial);
        const u32 begin = part * kPartPieces, end = min(begin + kPartPieces, p.row_bytes / 16);
        float* out = p.rows.row<float>(token);
        p.step.header.dtype == DType::kBF16 ? sum_pieces<BF16, true>(p, token, partials, out, begin, end)
                                            : sum_pieces<F16, true>(p, token, partials, out, begin, end);
    });
}

EW_DEVICE void forward_partials(const ExchangeParams& p) {
    if (p.step.comm.own().failed) return;
    for_each_sum(p, [&](u32 token, u32 part, const Partials& partials, const u8*) {
        const u32 first = p.step.tables.metadata[token].offsets[p.output.forwards - 1], begin = part * kPartPieces;
        for (u32 i = 0; i < partials.count; ++i) {
            const uint4* from = pointer_of_lane(partials.row, i);
            uint4* to = reinterpret_cast<uint4*>(p.row(first + i));
            copy_values<uint4>(from + begin, min(kPartPieces, p.row_bytes / 16 - begin), to + begin, 1);
            if (part == 0 && lane_index() < p.step.header.carried) carried_weight(p, to) = carried_weight(p, from);
        }
    });
}

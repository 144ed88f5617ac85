// A combine's workers: pushing terms into their sources' buffers, and summing them there.
//
// A token has a place for each slot, and a rank's term lies in that of the last slot that names one of its experts.
// With fewer ranks than slots, it has a place for each rank instead.
#include "exchange/cuda/worker.cuh"

// The terms of one sum, in order: lane `i` has the row and the weight of term `i`.
struct Terms {
    const uint4* row;
    float weight;
    u32 count;

    // From the rows and weights of `lanes`, in the order of their keys, which differ.
    static EW_DEVICE Terms sorted(const void* row, float weight, u32 lanes, u32 key) {
        u32 position = 0, from = 0;
        for (u32 rest = lanes; rest; rest &= rest - 1) position += __shfl_sync(kAllLanes, key, lowest_lane(rest)) < key;
        for (u32 rest = lanes; rest; rest &= rest - 1) {
            if (__shfl_sync(kAllLanes, position, lowest_lane(rest)) == lane_index()) from = lowest_lane(rest);
        }
        const u32 count = __popc(lanes);
        return {pointer_of_lane(static_cast<const uint4*>(row), from), __shfl_sync(kAllLanes, weight, from), count};
    }
};

// A warp writes pieces `begin` to `end` of the sum of the token's biases and the terms.
template <class T>
EW_DEVICE void sum_pieces(const ExchangeParams& p, u32 token, const Terms& terms, void* out, u32 begin, u32 end) {
    constexpr u32 kBatch = 6;
    for (; begin < end; begin += kWarpLanes) {
        const u32 piece = min(begin + lane_index(), end - 1);
        float sums[8] = {};
#pragma unroll
        for (const Array& bias : p.biases) {
            if (bias.data) add_piece<T>(sums, 1.0f, reinterpret_cast<const uint4*>(bias.row<u16>(token))[piece]);
        }
        for (u32 first = 0; first < terms.count; first += kBatch) {
            uint4 values[kBatch];
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                const uint4* row = pointer_of_lane(terms.row, first + i);
                if (first + i < terms.count) values[i] = row[piece];
            }
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                if (first + i >= terms.count) break;
                add_piece<T>(sums, __shfl_sync(kAllLanes, terms.weight, first + i), values[i]);
            }
        }
        if (begin + lane_index() < end) static_cast<uint4*>(out)[piece] = pack_piece<T>(sums);
    }
}

EW_DEVICE void sum_row(const ExchangeParams& p, u32 token, const Terms& terms, void* out, u32 begin, u32 end) {
    if (p.rows.dtype == DType::kBF16) return sum_pieces<BF16>(p, token, terms, out, begin, end);
    sum_pieces<F16>(p, token, terms, out, begin, end);
}

// Of the term of `rank` that ends at `slot`.
EW_DEVICE u8* place_of(const Step& step, u8* buffer, u32 token, u32 rank, u32 slot) {
    const u64 place = static_cast<u64>(token - step.first_token()) * step.parts.terms + step.term_place(rank, slot);
    return buffer + step.parts.rows + place * step.parts.pitch;
}

// This lane's among the weights that follow a term's row.
EW_DEVICE float& carried_weight(const ExchangeParams& p, const void* row) {
    return reinterpret_cast<float*>(reinterpret_cast<u64>(row) + p.row_bytes)[lane_index()];
}

// `index` counts the tokens that this rank has received.
EW_DEVICE void push_token(const ExchangeParams& p, Mover& mover, u8* buffer, u32 index) {
    const Step& step = p.step;
    const u32 token = step.tables.origins[index].token, lane = lane_index();
    const int row = lane < step.header.top_k ? step.tables.rows[index * step.header.top_k + lane] : -1;
    const float weight = p.weights.data && row >= 0 ? p.weights.real(0, row) : 1.0f;
    const bool carries = lane < step.header.carried;
    float carried = 0.0f;
    if (carries && !step.tables.alignment) carried = p.carried.row<float>(index)[lane];
    if (carries && step.tables.alignment && row >= 0) carried = p.carried.row<float>(0)[row];
    for (u32 rest = __ballot_sync(kAllLanes, row >= 0), lanes; rest; rest &= ~lanes) {
        lanes = step.header.kind == Kind::kCombineSlots ? 1u << lowest_lane(rest) : rest;
        u8* target = place_of(step, buffer, token, step.team.rank, highest_lane(lanes));
        if (!step.tables.alignment || (__popc(lanes) == 1 && !p.weights.data)) {
            mover.copy(p.row(__shfl_sync(kAllLanes, row, lowest_lane(lanes))), target, 1);
        } else {
            sum_row(p, token, Terms::sorted(p.row(max(row, 0)), weight, lanes, lane), target, 0, p.row_bytes / 16);
        }
        if (carries) carried_weight(p, target) = carried;
    }
}

// The first of the received tokens from `begin` to `end`, all of one source, that is not before `token` there.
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

EW_DEVICE void push_terms(const ExchangeParams& p) {
    __shared__ u32 firsts[kMaxRanks], counts[kMaxRanks], most;
    const Step& step = p.step;
    const Team& team = step.team;
    const u64 number = step_number(team, Half::kSend);
    if (team.own().failed || step.is_idle_round()) return;
    if (threadIdx.x == 0) most = 0;
    __syncthreads();
    if (threadIdx.x < team.ranks) {
        u32 begin = step.tables.first_of_rank[threadIdx.x], end = step.tables.first_of_rank[threadIdx.x + 1];
        if (step.most_tokens > step.parts.capacity && step.tables.id[1] > step.parts.capacity) {
            begin = first_from(step.tables.origins, begin, end, step.first_token());
            end = first_from(step.tables.origins, begin, end, step.first_token() + step.parts.capacity);
        }
        firsts[threadIdx.x] = begin;
        counts[threadIdx.x] = is_peer(team) ? end - begin : 0;
        atomicMax(&most, counts[threadIdx.x]);
    }
    __syncthreads();
    Mover mover(p);
    for_each_item(most, team.ranks, [&](u32 index, u32 part) {
        const u32 source = peer_for(team, part);
        if (index < counts[source]) push_token(p, mover, team.buffer(source, number), firsts[source] + index);
    });
    mover.finish();
    close_half(team, Half::kSend, number);
}

// Replaces the expert that this lane's slot was dispatched to by the one that the caller names now, and returns the
// slot that was dispatched to that one. If none was, the weight becomes NaN.
EW_DEVICE u32 follow_ids(const ExchangeParams& p, u32 token, int& expert, float& weight) {
    const u32 top_k = p.step.header.top_k, lane = lane_index();
    const int sent = expert;
    expert = p.step.team.expert(lane < top_k ? p.ids.integer(token * top_k + lane) : -1);
    u32 slot = expert < 0 || expert == sent ? lane : top_k;
    if (!__any_sync(kAllLanes, slot != lane)) return lane;
    for (u32 other = 0; other < top_k; ++other) {
        if (__shfl_sync(kAllLanes, sent, other) == expert && slot == top_k) slot = other;
    }
    if (slot == top_k) weight = __uint_as_float(~0u);
    return slot == top_k ? lane : slot;
}

// `own_term` is that of this lane's slot, or null.
EW_DEVICE void sum_carried(const ExchangeParams& p, u32 token, const Terms& terms, const u8* own_term) {
    const bool carries = lane_index() < p.step.header.carried;
    float sum = 0.0f;
    if (p.style.selects) {
        if (own_term) sum = carried_weight(p, own_term);
    } else {
        for (u32 i = 0; i < terms.count; ++i) {
            const uint4* row = pointer_of_lane(terms.row, i);
            if (carries) sum += carried_weight(p, row);
        }
    }
    if (carries) p.carried.row<float>(token)[lane_index()] = sum;
}

EW_DEVICE void sum_terms(const ExchangeParams& p) {
    const Step& step = p.step;
    const Team& team = step.team;
    const u64 number = step_number(team, Half::kReceive);
    if (team.own().failed) {
        fill(p.carried.data, static_cast<u64>(p.row_count) * step.header.carried, ~0u, grid_thread(), grid_threads());
        return spoil_rows(p);
    }
    if (step.is_idle_round()) return;
    const u32 top_k = step.header.top_k, lane = lane_index(), pieces = p.row_bytes / 16;
    for_each_item(step.share(step.header.tokens), divide_up(pieces, kPartPieces), [&](u32 place, u32 part) {
        const u32 token = step.first_token() + place;
        int expert = lane < top_k ? step.tables.slots[token * top_k + lane].expert : -1;
        float weight = p.weights.data && lane < top_k ? p.weights.real(token, lane) : 1.0f;
        const u32 slot = p.ids.data ? follow_ids(p, token, expert, weight) : lane;
        const int rank = team.rank_of(expert);
        const bool per_slot = step.header.kind == Kind::kCombineSlots;
        const u32 last = per_slot ? lane : highest_lane(__match_any_sync(kAllLanes, rank));
        const bool has_sent = rank >= 0 && !(team.masks && team.own().progress.masked[rank]);
        const u32 lanes = __ballot_sync(kAllLanes, has_sent && last == lane);
        const u8* row = place_of(step, team.buffer(team.rank, number), token, rank, per_slot ? slot : last);
        const Terms terms = Terms::sorted(row, weight, lanes, p.by_rank ? rank : lane);
        if (step.header.carried && part == 0) sum_carried(p, token, terms, has_sent ? row : nullptr);
        sum_row(p, token, terms, p.row(token), part * kPartPieces, min((part + 1) * kPartPieces, pieces));
    });
    close_half(team, Half::kReceive, number);
}

// A combine's workers: pushing terms into their sources' buffers, and summing them there.
//
// A token has a place for each slot. A rank's term lies in that of the last slot that names one of its experts.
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

EW_DEVICE u8* place_of(const Step& step, u8* buffer, u32 token, u32 slot) {
    const u64 place = static_cast<u64>(token - step.first_token()) * step.parts.terms + slot;
    return buffer + step.parts.rows + place * step.parts.pitch;
}

// `index` counts the tokens that this rank has received.
EW_DEVICE void push_token(const ExchangeParams& p, Mover& mover, u8* buffer, u32 index) {
    const Step& step = p.step;
    const u32 token = step.tables.origins[index].token, lane = lane_index();
    const int row = lane < step.header.top_k ? step.tables.rows[index * step.header.top_k + lane] : -1;
    const float weight = p.weights.data && row >= 0 ? p.weights.real(0, row) : 1.0f;
    for (u32 rest = __ballot_sync(kAllLanes, row >= 0), lanes; rest; rest &= ~lanes) {
        lanes = step.header.kind == Kind::kCombineSlots ? 1u << lowest_lane(rest) : rest;
        u8* target = place_of(step, buffer, token, highest_lane(lanes));
        if (!step.tables.alignment || (__popc(lanes) == 1 && !p.weights.data)) {
            mover.copy(p.row(__shfl_sync(kAllLanes, row, lowest_lane(lanes))), target, 1);
        } else {
            sum_row(p, token, Terms::sorted(p.row(max(row, 0)), weight, lanes, lane), target, 0, p.row_bytes / 16);
        }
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
    if (team.own().failed) return;
    if (threadIdx.x == 0) most = 0;
    __syncthreads();
    if (threadIdx.x < team.ranks) {
        u32 begin = step.tables.first_of_rank[threadIdx.x], end = step.tables.first_of_rank[threadIdx.x + 1];
        if (step.most_tokens > step.parts.capacity) {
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

EW_DEVICE void sum_terms(const ExchangeParams& p) {
    const Step& step = p.step;
    const Team& team = step.team;
    const u64 number = step_number(team, Half::kReceive);
    if (team.own().failed) return spoil_rows(p);
    const u32 top_k = step.header.top_k, lane = lane_index(), pieces = p.row_bytes / 16;
    for_each_item(step.share(step.header.tokens), divide_up(pieces, kPartPieces), [&](u32 place, u32 part) {
        const u32 token = step.first_token() + place;
        const int rank = team.rank_of(lane < top_k ? step.tables.slots[token * top_k + lane].expert : -1);
        const float weight = p.weights.data && lane < top_k ? p.weights.real(token, lane) : 1.0f;
        const bool is_last = highest_lane(__match_any_sync(kAllLanes, rank)) == lane;
        const bool has_sent = rank >= 0 && !(team.masks && team.own().progress.masked[rank]);
        const u32 lanes = __ballot_sync(kAllLanes, has_sent && (is_last || step.header.kind == Kind::kCombineSlots));
        const u8* row = place_of(step, team.buffer(team.rank, number), token, lane);
        const Terms terms = Terms::sorted(row, weight, lanes, p.by_rank ? rank : lane);
        sum_row(p, token, terms, p.row(token), part * kPartPieces, min((part + 1) * kPartPieces, pieces));
    });
    close_half(team, Half::kReceive, number);
}

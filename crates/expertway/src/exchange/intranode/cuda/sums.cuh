// Summing a token's terms, and the weights that go with them. Lane `s` has slot `s`.
#pragma once
#include "exchange/intranode/cuda/worker.cuh"

// Of the term of `rank` that ends at `slot`. A token has a place for each slot, and a rank's term lies in that of the
// last slot that names one of its experts. With fewer ranks than slots, it has a place for each rank instead.
EW_DEVICE u8* place_of(const Step& step, u8* buffer, u32 token, u32 rank, u32 slot) {
    const u64 place = static_cast<u64>(token - step.first_token()) * step.parts.terms + step.term_place(rank, slot);
    return buffer + step.parts.rows + place * step.parts.pitch;
}

// The terms of one sum, in order: lane `i` has the row and the weight of term `i`.
struct Terms {
    const uint4* row;
    float weight;
    u32 count;

    // For lane `i`, the one among `lanes` that is number `i` in the order of their keys, which differ.
    static EW_DEVICE u32 order(u32 lanes, u32 key) {
        u32 position = 0, from = 0;
        for (u32 rest = lanes; rest; rest &= rest - 1) position += __shfl_sync(kAllLanes, key, lowest_lane(rest)) < key;
        for (u32 rest = lanes; rest; rest &= rest - 1) {
            if (__shfl_sync(kAllLanes, position, lowest_lane(rest)) == lane_index()) from = lowest_lane(rest);
        }
        return from;
    }

    // From the rows and weights of `lanes`, in such an order.
    static EW_DEVICE Terms from_lanes(const void* row, float weight, u32 lanes, u32 from) {
        const u32 count = __popc(lanes);
        return {pointer_of_lane(static_cast<const uint4*>(row), from), __shfl_sync(kAllLanes, weight, from), count};
    }

    static EW_DEVICE Terms sorted(const void* row, float weight, u32 lanes, u32 key) {
        return from_lanes(row, weight, lanes, order(lanes, key));
    }

    // In the order of the lanes.
    static EW_DEVICE Terms in_order(const void* row, float weight, u32 lanes) {
        return sorted(row, weight, lanes, lane_index());
    }

    // One piece of each term from `first` on.
    template <u32 kBatch>
    EW_DEVICE void load(uint4 (&values)[kBatch], u32 first, u32 piece) const {
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const uint4* source = pointer_of_lane(row, first + i);
            if (first + i < count) values[i] = source[piece];
        }
    }
};

// A warp writes all `pieces` of a sum. It has several pieces of one term in flight, which suits one or two terms.
template <class T>
EW_DEVICE void sum_few(const Terms& terms, void* out, u32 pieces) {
    constexpr u32 kBatch = 3;
    for (u32 first = lane_index(); first - lane_index() < pieces; first += kBatch * kWarpLanes) {
        float sums[kBatch][8] = {};
#pragma unroll 1
        for (u32 term = 0; term < terms.count; ++term) {
            const uint4* row = pointer_of_lane(terms.row, term);
            const float weight = __shfl_sync(kAllLanes, terms.weight, term);
            uint4 values[kBatch];
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) values[i] = row[min(first + i * kWarpLanes, pieces - 1)];
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) add_piece<T>(sums[i], weight, values[i]);
        }
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            if (first + i * kWarpLanes < pieces)
                static_cast<uint4*>(out)[first + i * kWarpLanes] = pack_piece<T>(sums[i]);
        }
    }
}

// The step of `sum_pieces`, which gets the sums, a term's number, its weight and its piece.
template <class T>
struct AddTerm {
    static constexpr u32 kBatch = 6;

    EW_DEVICE void operator()(float (&sums)[8], u32, float weight, uint4 value) { add_piece<T>(sums, weight, value); }
};

// A warp writes pieces `begin` to `end` of the sum of the token's biases and the terms.
template <class T, class Add = AddTerm<T>>
EW_DEVICE void sum_pieces(const ExchangeParams& p, u32 token, const Terms& terms, void* out, u32 begin, u32 end,
                          const Add& fresh = {}) {
    for (; begin < end; begin += kWarpLanes) {
        const u32 piece = min(begin + lane_index(), end - 1);
        float sums[8] = {};
        Add add = fresh;
#pragma unroll
        for (const Array& bias : p.biases) {
            if (bias.data) add_piece<T>(sums, 1.0f, reinterpret_cast<const uint4*>(bias.row<u16>(token))[piece]);
        }
        for (u32 first = 0; first < terms.count; first += Add::kBatch) {
            uint4 values[Add::kBatch];
            terms.load(values, first, piece);
#pragma unroll
            for (u32 i = 0; i < Add::kBatch; ++i) {
                if (first + i >= terms.count) break;
                add(sums, first + i, __shfl_sync(kAllLanes, terms.weight, first + i), values[i]);
            }
        }
        if (begin + lane_index() < end) static_cast<uint4*>(out)[piece] = pack_piece<T>(sums);
    }
}

EW_DEVICE void sum_row(const ExchangeParams& p, u32 token, const Terms& terms, void* out, u32 begin, u32 end) {
    if (p.rows.dtype == DType::kBF16) return sum_pieces<BF16>(p, token, terms, out, begin, end);
    sum_pieces<F16>(p, token, terms, out, begin, end);
}

// This lane's among the weights that follow a term's row.
EW_DEVICE float& carried_weight(const ExchangeParams& p, const void* row) {
    return reinterpret_cast<float*>(reinterpret_cast<u64>(row) + p.row_bytes)[lane_index()];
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

// The whole grid calls this in place of summing.
EW_DEVICE void spoil_sums(const ExchangeParams& p) {
    fill(p.carried.data, static_cast<u64>(p.row_count) * p.step.header.carried, ~0u, grid_thread(), grid_threads());
    spoil_rows(p);
}

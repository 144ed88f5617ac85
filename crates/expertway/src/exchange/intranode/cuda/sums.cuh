// Adding a token's partial sums, and the weights that go with them. Lane `s` has slot `s`.
#pragma once
#include "exchange/intranode/cuda/worker.cuh"

// The partial sum of `rank` whose last slot is `slot`. A token has a buffer row for each slot, and a partial sum lies
// in the row of its last slot. With fewer ranks than slots, the token has a row for each rank instead.
EW_DEVICE u8* partial_address(const Step& step, u8* buffer, u32 token, u32 rank, u32 slot) {
    const u64 position =
        static_cast<u64>(token - step.first_token()) * step.layout.partials + step.partial_position(rank, slot);
    return buffer + step.layout.rows + position * step.layout.pitch;
}

// A token's partial sums, in order: lane `i` has the row and the weight of number `i`.
struct Partials {
    const uint4* row;
    float weight;
    u32 count;

    // Sorts `lanes` by their keys, which differ. Lane `i` gets the lane with the `i`th lowest key.
    static EW_DEVICE u32 order(u32 lanes, u32 key) {
        u32 position = 0, from = 0;
        for (u32 rest = lanes; rest; rest &= rest - 1) position += __shfl_sync(kAllLanes, key, lowest_lane(rest)) < key;
        for (u32 rest = lanes; rest; rest &= rest - 1) {
            if (__shfl_sync(kAllLanes, position, lowest_lane(rest)) == lane_index()) from = lowest_lane(rest);
        }
        return from;
    }

    // Takes the rows and weights of `lanes`, in the order that `order` gave as `from`.
    static EW_DEVICE Partials from_lanes(const void* row, float weight, u32 lanes, u32 from) {
        const u32 count = __popc(lanes);
        return {pointer_of_lane(static_cast<const uint4*>(row), from), __shfl_sync(kAllLanes, weight, from), count};
    }

    static EW_DEVICE Partials sorted(const void* row, float weight, u32 lanes, u32 key) {
        return from_lanes(row, weight, lanes, order(lanes, key));
    }

    // In the order of the lanes.
    static EW_DEVICE Partials in_order(const void* row, float weight, u32 lanes) {
        return sorted(row, weight, lanes, lane_index());
    }

    // One piece of each partial sum from `first` on.
    template <u32 kBatch>
    EW_DEVICE void load(uint4 (&values)[kBatch], u32 first, u32 piece) const {
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const uint4* source = pointer_of_lane(row, first + i);
            if (first + i < count) values[i] = source[piece];
        }
    }
};

// A warp writes all `pieces` of a sum. It loads several pieces of one row at once, which suits one or two rows.
template <class T>
EW_DEVICE void sum_few(const Partials& partials, void* out, u32 pieces) {
    constexpr u32 kBatch = 3;
    for (u32 first = lane_index(); first - lane_index() < pieces; first += kBatch * kWarpLanes) {
        float sums[kBatch][8] = {};
#pragma unroll 1
        for (u32 partial = 0; partial < partials.count; ++partial) {
            const uint4* row = pointer_of_lane(partials.row, partial);
            const float weight = __shfl_sync(kAllLanes, partials.weight, partial);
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

// The inner step of `sum_pieces`. It gets the sums, and a partial sum's number, weight and piece.
template <class T>
struct AddPartial {
    static constexpr u32 kBatch = 6;

    EW_DEVICE void operator()(float (&sums)[8], u32, float weight, uint4 value) { add_piece<T>(sums, weight, value); }
};

// As `AddPartial`, but first adds rows into a partial sum, and with `kRounds` rounds it. Bit `i` of `ends` is set if
// row `i` ends one.
template <class T, bool kRounds = true>
struct AddRow {
    static constexpr u32 kBatch = 4;
    u32 ends;
    float partial[8];

    EW_DEVICE void operator()(float (&sums)[8], u32 row, float weight, uint4 piece) {
        add_piece<T>(partial, weight, piece);
        if (!(ends >> row & 1)) return;
        if constexpr (kRounds) add_piece<T>(sums, 1.0f, pack_piece<T>(partial));
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            if constexpr (!kRounds) sums[i] += partial[i];
            partial[i] = 0.0f;
        }
    }
};

template <class T>
EW_DEVICE void add_biases(const ExchangeParams& p, u32 token, u32 piece, float (&sums)[8]) {
#pragma unroll
    for (const Array& bias : p.biases) {
        if (bias.data) add_piece<T>(sums, 1.0f, reinterpret_cast<const uint4*>(bias.row<u16>(token))[piece]);
    }
}

// A warp writes pieces `begin` to `end` of the sum of the token's biases and the partial sums. With `kFloats` it writes
// them in FP32.
template <class T, bool kFloats = false, class Add = AddPartial<T>>
EW_DEVICE void sum_pieces(const ExchangeParams& p, u32 token, const Partials& partials, void* out, u32 begin, u32 end,
                          const Add& fresh = {}) {
    for (; begin < end; begin += kWarpLanes) {
        const u32 piece = min(begin + lane_index(), end - 1);
        float sums[8] = {};
        Add add = fresh;
        add_biases<T>(p, token, piece, sums);
        for (u32 first = 0; first < partials.count; first += Add::kBatch) {
            uint4 values[Add::kBatch];
            partials.load(values, first, piece);
#pragma unroll
            for (u32 i = 0; i < Add::kBatch; ++i) {
                if (first + i >= partials.count) break;
                add(sums, first + i, __shfl_sync(kAllLanes, partials.weight, first + i), values[i]);
            }
        }
        if (begin + lane_index() >= end) continue;
        if constexpr (kFloats) {
            static_cast<float4*>(out)[2 * piece] = {sums[0], sums[1], sums[2], sums[3]};
            static_cast<float4*>(out)[2 * piece + 1] = {sums[4], sums[5], sums[6], sums[7]};
        } else {
            static_cast<uint4*>(out)[piece] = pack_piece<T>(sums);
        }
    }
}

EW_DEVICE void sum_row(const ExchangeParams& p, u32 token, const Partials& partials, void* out, u32 begin, u32 end) {
    if (p.rows.dtype == DType::kBF16) return sum_pieces<BF16>(p, token, partials, out, begin, end);
    sum_pieces<F16>(p, token, partials, out, begin, end);
}

// This lane's weight, among those that follow a partial sum's row.
EW_DEVICE float& carried_weight(const ExchangeParams& p, const void* row) {
    return reinterpret_cast<float*>(reinterpret_cast<u64>(row) + p.row_bytes)[lane_index()];
}

// Sets `expert` to the one that the caller now names for this lane's slot, and returns the slot that was dispatched to
// that expert. If none was, the weight becomes NaN.
EW_DEVICE u32 follow_ids(const ExchangeParams& p, u32 token, int& expert, float& weight) {
    const u32 top_k = p.step.header.top_k, lane = lane_index();
    const int sent = expert;
    expert = p.step.comm.expert(lane < top_k ? p.ids.integer(token * top_k + lane) : -1);
    u32 slot = expert < 0 || expert == sent ? lane : top_k;
    if (!__any_sync(kAllLanes, slot != lane)) return lane;
    for (u32 other = 0; other < top_k; ++other) {
        if (__shfl_sync(kAllLanes, sent, other) == expert && slot == top_k) slot = other;
    }
    if (slot == top_k) weight = __uint_as_float(~0u);
    return slot == top_k ? lane : slot;
}

// `own_partial` is the partial sum of this lane's slot, or null.
EW_DEVICE void sum_carried(const ExchangeParams& p, u32 token, const Partials& partials, const u8* own_partial) {
    const bool carries = lane_index() < p.step.header.carried;
    float sum = 0.0f;
    if (p.output.selects) {
        if (own_partial) sum = carried_weight(p, own_partial);
    } else {
        for (u32 i = 0; i < partials.count; ++i) {
            const uint4* row = pointer_of_lane(partials.row, i);
            if (carries) sum += carried_weight(p, row);
        }
    }
    if (carries) p.carried.row<float>(token)[lane_index()] = sum;
}

// The whole grid calls this in place of summing.
EW_DEVICE void poison_sums(const ExchangeParams& p) {
    fill(p.carried.data, static_cast<u64>(p.row_count) * p.step.header.carried, ~0u, grid_thread(), grid_threads());
    poison_rows(p);
}

// A direct combine: a layer's down GEMM writes each row straight to its slot in the source rank's buffer.
//
// The source then forms that rank's partial sum as `push_slots` would have, so the result has the same bits.
#pragma once
#include "exchange/intranode/cuda/sums.cuh"

// Runs after the wait kernel, and lists the addresses of the GEMM's rows. After a fault they are null.
EW_DEVICE void address_rows(const ExchangeParams& p) {
    constexpr u32 kBatch = 8;
    const Step& step = p.step;
    const u64 number = step_number(step.comm, Phase::kSend);
    const bool failed = step.comm.own().failed;
    const u32 top_k = step.header.top_k;
    u32 sent_rows = 0;
    for (u32 first = grid_thread(); first < p.slot_count; first += kBatch * grid_threads()) {
        int rows[kBatch];
        Origin origins[kBatch];
        const auto slot = [&](u32 i) { return first + i * grid_threads(); };
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            rows[i] = slot(i) < p.slot_count ? p.slot_rows.row<int>(0)[slot(i)] : -1;
            if (slot(i) < p.slot_count) origins[i] = step.tables.origins[slot(i) / top_k];
        }
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            if (rows[i] < 0) continue;
            const auto [rank, token] = origins[i];
            p.row_addresses[rows[i]] =
                failed ? nullptr : partial_address(step, step.comm.buffer(rank, number), token, rank, slot(i) % top_k);
            sent_rows += !failed && rank != step.comm.rank;
        }
    }
    for (u32 distance = 1; distance < kWarpLanes; distance *= 2)
        sent_rows += __shfl_xor_sync(kAllLanes, sent_rows, distance);
    if (sent_rows && lane_index() == 0) atomicAdd(&step.comm.own().progress.moved_bytes, u64{sent_rows} * p.row_bytes);
}

// Runs after the GEMM, and closes the send phase.
EW_DEVICE void announce_rows(const ExchangeParams& p) {
    const Comm& comm = p.step.comm;
    if (!comm.own().failed) close_phase(comm, Phase::kSend, step_number(comm, Phase::kSend));
}

EW_DEVICE const Header* received_headers(const Comm& comm) {
    return comm.own().headers[step_number(comm, Phase::kReceive) % kDepth];
}

// The whole block calls this. A group that masks ranks never combines directly.
EW_DEVICE bool has_direct_partials(const Comm& comm) {
    return __syncthreads_or(threadIdx.x < comm.ranks && received_headers(comm)[threadIdx.x].direct);
}

// A rank that is not direct has pushed its partial sum as usual, which then counts as a sum of one row.
EW_DEVICE void sum_direct_partials(const ExchangeParams& p) {
    const Step& step = p.step;
    const Comm& comm = step.comm;
    const u64 number = step_number(comm, Phase::kReceive);
    const Header* headers = received_headers(comm);
    const u32 top_k = step.header.top_k, lane = lane_index(), pieces = p.row_bytes / 16;
    for_each_item(step.header.tokens, divide_up(pieces, kPartPieces), [&](u32 token, u32 part) {
        const Slot slot = lane < top_k ? step.tables.slots[token * top_k + lane] : Slot{-1};
        const int rank = comm.rank_of(slot.expert);
        const u32 last = highest_lane(__match_any_sync(kAllLanes, rank));
        const bool is_direct = rank >= 0 && headers[rank].direct;
        const u32 lanes = __ballot_sync(kAllLanes, is_direct || (rank >= 0 && lane == last));
        const u32 from = Partials::order(lanes, (p.by_rank ? rank : last) * kWarpLanes + lane);
        const u8* row = partial_address(step, comm.buffer(comm.rank, number), token, rank, lane);
        const Partials rows = Partials::from_lanes(row, is_direct ? slot.weight : 1.0f, lanes, from);
        const u32 ends = __ballot_sync(kAllLanes, __shfl_sync(kAllLanes, last, from) == from);
        const u32 begin = part * kPartPieces, end = min(begin + kPartPieces, pieces);
        p.rows.dtype == DType::kBF16 ? sum_pieces<BF16>(p, token, rows, p.row(token), begin, end, AddRow<BF16>{ends})
                                     : sum_pieces<F16>(p, token, rows, p.row(token), begin, end, AddRow<F16>{ends});
    });
    close_phase(comm, Phase::kReceive, number);
}

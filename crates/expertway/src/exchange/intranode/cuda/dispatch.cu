// A dispatch's workers: staging tokens in the sender's buffer, and pulling them from there. Lane `s` has slot `s`.
#pragma once
#include "exchange/intranode/cuda/cast.cuh"
#include "exchange/intranode/cuda/records.cuh"

// Where a token lies in a buffer.
struct Staged {
    Slot* slots;
    float* scales;
    u8* row;

    EW_DEVICE Staged(const Step& step, u8* buffer, u64 position)
        : slots(reinterpret_cast<Slot*>(buffer + step.layout.slots) + position * step.staged_slots()),
          scales(reinterpret_cast<float*>(buffer + step.layout.scales) + position * step.header.scales),
          row(buffer + step.layout.rows + position * step.layout.pitch) {}
};

// Ends the group. Any number of threads may do so at once, and the fault then shows the id of one of them.
EW_DEVICE void report_id(const Comm& comm, u32 id) {
    Fault& fault = comm.status->fault;
    fault.field = static_cast<u32>(Excess::kId), fault.mine = comm.experts, fault.theirs = id;
    comm.own().failed = 1;
    store_release_sys(&fault.kind, static_cast<u32>(Cause::kOverflow));
}

EW_DEVICE void stage_slots(const ExchangeParams& p, u32 token, const Staged& staged) {
    const u32 top_k = p.step.header.top_k, carried = p.step.header.carried, lane = lane_index();
    Slot slot = lane < top_k ? p.step.tables.slots[token * top_k + lane] : Slot{};
    const u32 columns = p.ids.data ? p.step.header.id_columns() : 0;
    const i64 id = lane < columns ? p.ids.integer(token * columns + lane) : -1;
    slot.weight = p.weights.data && lane < p.step.header.id_columns() ? p.weights.real(token, lane) : 0.0f;
    if (lane < top_k) staged.slots[lane] = slot;
    if (lane < top_k && p.step.header.kind == Kind::kDispatch)
        p.step.tables.slots[token * top_k + lane].weight = slot.weight;
    if (lane < carried) staged.slots[top_k + lane] = {p.step.comm.expert(id), 0, 0, slot.weight};
    if (lane == 0 && p.step.comm.spans_nodes()) {
        *reinterpret_cast<Metadata*>(staged.slots + top_k + carried) = p.step.tables.metadata[token];
    }
    if (const u32 excess = p.step.comm.excess(id)) report_id(p.step.comm, excess);
}

template <class T>
EW_DEVICE void stage_cast(const ExchangeParams& p, u8* buffer) {
    const Step& step = p.step;
    for_each_item(step.share(step.header.tokens), divide_up(step.header.width / 8, kPartPieces),
                  [&](u32 position, u32 part) {
                      const u32 token = step.first_token() + position;
                      const Staged staged(step, buffer, position);
                      const auto meanwhile = [&] {
                          if (part == 0) stage_slots(p, token, staged);
                      };
                      cast_part<T>(p, token, part, meanwhile, [&](u32 piece, uint2 cast, float scale) {
                          store_cast(step.header, staged.row, staged.scales, piece, cast, scale);
                      });
                  });
}

// Whether a token of a relay rank's batch is only padding.
EW_DEVICE bool is_padding(const Step& step, u32 token) {
    if (!step.comm.spans_nodes()) return false;
    const u32 top_k = step.header.top_k;
    return !__any_sync(kAllLanes, lane_index() < top_k && step.tables.slots[token * top_k + lane_index()].expert >= 0);
}

EW_DEVICE void stage_tokens(const ExchangeParams& p) {
    const Step& step = p.step;
    const u64 number = step_number(step.comm, Phase::kSend);
    // A bad id may set `failed` while blocks start. All of a block's threads must agree, or it could skip tokens.
    if (__syncthreads_or(step.comm.own().failed) || step.is_idle_round()) return;
    u8* buffer = step.comm.buffer(step.comm.rank, number);
    if (step.header.dtype != p.rows.dtype) {
        p.rows.dtype == DType::kBF16 ? stage_cast<BF16>(p, buffer) : stage_cast<F16>(p, buffer);
    } else {
        RowCopier copier(p);
        for_each_item(step.share(step.header.tokens), 2, [&](u32 position, u32 part) {
            const u32 token = step.first_token() + position;
            const Staged staged(step, buffer, position);
            if (part == 0) return is_padding(step, token) ? void() : copier.copy(p.row(token), staged.row, 1);
            stage_slots(p, token, staged);
            copy_values<float>(p.scales.row<float>(token), step.header.scales, staged.scales, 1);
        });
        copier.finish();
    }
    for (u32 i = grid_thread(); step.starts_route() && i < p.relay_words; i += grid_threads()) {
        step.comm.relay_counts(step.comm.rank, number)[i] = p.relay_counts.row<u32>(0)[i];
    }
    close_phase(step.comm, Phase::kSend, number);
}

// Where a received row's first scale goes. The others follow `scale_step` apart.
EW_DEVICE float* scales_of(const ExchangeParams& p, u32 row) {
    const u32 position = p.output.scale_block ? row % p.output.scale_block : 0;
    return p.scales.row<float>(row - position) + position;
}

EW_DEVICE u32 scale_step(const ExchangeParams& p) { return max(p.output.scale_block, 1u); }

// `first_token` is the number of tokens that come from lower ranks.
EW_DEVICE void pull_token(const ExchangeParams& p, RowCopier& copier, const Staged& staged, Origin origin,
                          u32 first_token) {
    const Comm& comm = p.step.comm;
    const Tables& tables = p.step.tables;
    const u32 top_k = p.step.header.top_k, lane = lane_index();
    const Slot slot = lane < top_k ? staged.slots[lane] : Slot{-1};
    const int expert = comm.local(slot.expert);
    const u32 here = __ballot_sync(kAllLanes, expert >= 0);
    if (!here) return;
    pace(comm, origin.rank, p.row_bytes);
    // The tables order tokens by relay rank, and the results order them by source rank.
    const u32 recv_index = first_token + __shfl_sync(kAllLanes, slot.token_offset, lowest_lane(here));
    if (lane == 0 && p.step.header.kind == Kind::kDispatch) tables.origins[recv_index] = origin;
    u32 token = recv_index;
    const u32* earlier = tables.earlier_rows + origin.rank * comm.local_experts;
    if (comm.spans_nodes()) {
        origin = *reinterpret_cast<const Origin*>(staged.slots + top_k + p.step.header.carried);
        earlier = tables.shifts + origin.rank * (1 + comm.local_experts);
        token += *earlier++;
    }
    const u32 row =
        tables.alignment && expert >= 0 ? tables.first_of_expert[expert] + earlier[expert] + slot.expert_offset : token;
    const u32 targets = tables.alignment ? here : 1, columns = p.step.header.id_columns();
    const Slot shown = lane < p.step.header.carried ? staged.slots[top_k + lane] : slot;
    copier.copy(staged.row, p.row(row), targets);
    copy_values<float>(staged.scales, p.step.header.scales, scales_of(p, row), targets, scale_step(p));

    if (lane < top_k && p.step.header.kind == Kind::kDispatch) {
        const int own_row = expert >= 0 ? static_cast<int>(row) : -1;
        tables.rows[recv_index * top_k + lane] = own_row;
        record_slot(p, token, origin, own_row, highest_lane(here));
    }
    if (lane >= columns) return;
    const int local = comm.local(shown.expert);
    const u32 index = token * columns + lane;
    if (p.ids.data) p.ids.set_integer(index, local);
    if (p.weights.data && (local >= 0 || !tables.alignment)) {
        p.weights.row<float>(0)[tables.alignment ? row : index] =
            local >= 0 || p.output.all_weights ? shown.weight : 0.0f;
    }
}

// Sets the ids of `count` rows to -1 and their weights to 0. This thread is number `thread` of `threads`.
EW_DEVICE void clear_slots(const ExchangeParams& p, u32 first, u32 count, u32 thread, u32 threads) {
    if (!p.ids.data && !p.weights.data) return;
    const u32 slots = p.step.tables.alignment ? 1 : p.step.header.id_columns();
    for (u32 i = first * slots + thread; i < (first + count) * slots; i += threads) {
        if (p.ids.data) p.ids.set_integer(i, -1);
        if (p.weights.data) p.weights.row<float>(0)[i] = 0.0f;
    }
}

// A warp zeroes a row.
EW_DEVICE void clear_row(const ExchangeParams& p, u32 row) {
    if (p.aligned) {
        fill(p.row(row), p.row_bytes / 16, uint4{}, lane_index(), kWarpLanes);
    } else {
        fill(p.row(row), p.row_bytes / 8, uint2{}, lane_index(), kWarpLanes);
    }
    for (u64 i = lane_index(); i < p.step.header.scales; i += kWarpLanes) scales_of(p, row)[i * scale_step(p)] = 0.0f;
    clear_slots(p, row, 1, lane_index(), kWarpLanes);
}

// The whole grid zeroes the rows from `first` on, and their scales. Both are contiguous.
EW_DEVICE void clear_spare_rows(const ExchangeParams& p, u32 first) {
    const u64 rows = p.row_count - first;
    if (p.aligned) {
        fill(p.row(first), rows * (p.row_bytes / 16), uint4{}, grid_thread(), grid_threads());
    } else {
        fill(p.row(first), rows * (p.row_bytes / 8), uint2{}, grid_thread(), grid_threads());
    }
    fill(p.scales.row<float>(first), rows * p.step.header.scales, 0.0f, grid_thread(), grid_threads());
}

// Without a route, it writes zeros.
EW_DEVICE void write_counts(const ExchangeParams& p, bool has_route) {
    const Tables& tables = p.step.tables;
    const u32 experts = p.step.comm.local_experts, last = tables.alignment ? experts : p.step.comm.world_ranks;
    for (u32 i = grid_thread(); i <= max(experts, last); i += grid_threads()) {
        if (p.counts.data && i < experts) p.counts.set_integer(i, has_route ? tables.counts[i] : 0);
        if (!p.offsets.data || i > last) continue;
        p.offsets.set_integer(i, !has_route         ? 0
                                 : tables.alignment ? tables.first_of_expert[i]
                                                    : tokens_before(p.step, i));
    }
    record_route(p, has_route);
}

// Writes the counts, the offsets and the padding, and marks the remaining rows as unused.
EW_DEVICE void fill_the_rest(const ExchangeParams& p) {
    const Tables& tables = p.step.tables;
    const u32 experts = p.step.comm.local_experts, gaps = tables.alignment - 1;
    const u32 used = tables.alignment ? tables.first_of_expert[experts] : tables.first_of_rank[p.step.comm.ranks];
    write_counts(p, true);
    clear_slots(p, used, p.row_count - used, grid_thread(), grid_threads());
    if (p.output.clears_spare) clear_spare_rows(p, used);
    if (!tables.alignment || p.output.leaves_gaps) return;
    for (u32 i = grid_warp(); i < experts * gaps; i += grid_warps()) {
        const u32 expert = i / gaps, row = tables.first_of_expert[expert] + tables.counts[expert] + i % gaps;
        if (row < tables.first_of_expert[expert + 1]) clear_row(p, row);
    }
}

// Clears the rows of a route whose sources have been masked since it was made.
EW_DEVICE void clear_masked(const ExchangeParams& p) {
    const Tables& tables = p.step.tables;
    const u32 top_k = p.step.header.top_k;
    for (u32 source = 0; source < p.step.comm.ranks; ++source) {
        if (!p.step.comm.own().progress.masked[source]) continue;
        const u32 begin = tables.first_of_rank[source] * top_k, end = tables.first_of_rank[source + 1] * top_k;
        for (u32 i = begin + grid_warp(); i < end; i += grid_warps()) {
            if (tables.rows[i] >= 0) clear_row(p, tables.rows[i]);
        }
    }
}

// The whole grid calls this in place of pulling.
EW_DEVICE void poison_results(const ExchangeParams& p) {
    poison_rows(p);
    const u64 scaled_rows = divide_up(p.row_count, scale_step(p)) * scale_step(p);
    fill(p.scales.data, scaled_rows * p.step.header.scales, ~0u, grid_thread(), grid_threads());
    clear_slots(p, 0, p.row_count, grid_thread(), grid_threads());
    write_counts(p, false);
}

EW_DEVICE void pull_tokens(const ExchangeParams& p) {
    __shared__ u32 shares[kMaxRanks], first_tokens[kMaxRanks], most;
    const Step& step = p.step;
    const Comm& comm = step.comm;
    const u64 number = step_number(comm, Phase::kReceive);
    if (comm.own().failed) return poison_results(p);
    if (step.is_idle_round()) return;
    if (threadIdx.x == 0) most = 0;
    __syncthreads();
    if (threadIdx.x < comm.ranks) {
        const u32 tokens = comm.own().headers[number % kDepth][threadIdx.x].tokens;
        first_tokens[threadIdx.x] = step.tables.first_of_rank[threadIdx.x];
        shares[threadIdx.x] = is_peer(comm) ? step.share(tokens) : 0;
        atomicMax(&most, shares[threadIdx.x]);
    }
    __syncthreads();
    // Output that does not fit in L2 is evicted first, to keep the staged rows that other ranks have yet to read.
    RowCopier copier(p, step.tables.first_of_rank[comm.ranks] > p.cached_rows);
    count_moved_bytes(p);
    for_each_item(most, comm.ranks, [&](u32 position, u32 part) {
        const u32 source = peer_for(comm, part);
        if (position >= shares[source]) return;
        const Staged staged(step, comm.buffer(source, number), position);
        pull_token(p, copier, staged, {source, step.first_token() + position}, first_tokens[source]);
    });
    if (step.header.round == 0) fill_the_rest(p);
    if (comm.masks && step.header.kind == Kind::kRedispatch) clear_masked(p);
    copier.finish();
    close_phase(comm, Phase::kReceive, number);
}

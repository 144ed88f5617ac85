// Workers that run beside a layer's GEMMs, on a few SMs. They go through the rows in the GEMMs' order, which is by
// expert. A token is pulled at its first row, and its sum is pushed at its last, so it crosses the link once each way.
//
// In each block, warp 0 keeps watch over the progress, and the others move rows.
#include "exchange/intranode/cuda/combine.cu"
#include "exchange/intranode/cuda/dispatch.cu"
#include "ptx/counter.cuh"

constexpr u32 kAllRows = ~0u;
constexpr u32 kMovingWarps = kBlockWarps - 1;
constexpr u32 kWatchPeriodNs = 500;

// The rows that have a slot.
EW_DEVICE u32 used_rows(const Step& step) { return step.tables.first_of_expert[step.comm.local_experts]; }

// The token of a row that is its first. For any other row it is -1.
EW_DEVICE int token_starting_at(const ExchangeParams& p, u32 row) {
    if (row >= used_rows(p.step)) return -1;
    const u32 token = p.overlap.token_of_row[row];
    bool is_first = true;
#pragma unroll 8
    for (u32 slot = 0; slot < p.step.header.top_k; ++slot) is_first &= p.slot_rows.row<u32>(token)[slot] >= row;
    return is_first ? static_cast<int>(token) : -1;
}

// A warp takes as many tokens at once as it has lanes for their slots.
struct SlotLanes {
    u32 tokens, index, slot;  // this lane has that slot of token number `index`, if that is below `tokens`
    u32 of_token;             // the lanes that have the same token

    EW_DEVICE explicit SlotLanes(u32 top_k)
        : tokens(kWarpLanes / top_k),
          index(lane_index() / top_k),
          slot(lane_index() % top_k),
          of_token(kAllLanes >> (kWarpLanes - top_k) << index * top_k) {}
};

// Does all that `pull_tokens` does, but leaves the rows and their scales to `pull_rows`.
EW_DEVICE void pull_slots(const ExchangeParams& p) {
    constexpr u32 kBatch = 4;
    const Step& step = p.step;
    const Comm& comm = step.comm;
    fill(comm.own().arrived, kMostPullers, 0u, grid_thread(), grid_threads());
    if (comm.own().failed) return poison_results(p);
    const u64 number = step_number(comm, Phase::kReceive);
    const u32 top_k = step.header.top_k;
    const SlotLanes lanes(top_k);
    const u32 parts = step.starts_route() ? divide_up(step.tables.id[1], kBatch * lanes.tokens) : 0;
    for (u32 item = grid_warp(); item < comm.ranks * parts; item += grid_warps()) {
        const u32 source = item % comm.ranks, first = item / comm.ranks * kBatch * lanes.tokens + lanes.index;
        const u32 tokens = lanes.index < lanes.tokens ? received_headers(comm)[source].tokens : 0;
        const u32 earlier = step.tables.first_of_rank[source];
        Slot slots[kBatch];
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const u32 token = first + i * lanes.tokens;
            slots[i] = token < tokens ? Staged(step, comm.buffer(source, number), token).slots[lanes.slot] : Slot{-1};
        }
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            const int local = comm.local(slots[i].expert);
            const u32 here = __ballot_sync(kAllLanes, local >= 0) & lanes.of_token;
            const u32 token = earlier + __shfl_sync(kAllLanes, slots[i].token_offset, lowest_lane(here));
            if (!here) continue;
            if (lanes.slot == 0) step.tables.origins[token] = {source, first + i * lanes.tokens};
            step.tables.rows[token * top_k + lanes.slot] = local >= 0 ? static_cast<int>(token) : -1;
            p.ids.set_integer(token * top_k + lanes.slot, local);
            p.weights.row<float>(token)[lanes.slot] = local >= 0 ? slots[i].weight : 0.0f;
        }
    }
    count_moved_bytes(p);
    fill_the_rest(p);
}

// Each block keeps a word of `arrived` at a row below which it has nothing left to pull. The GEMM waits for all those.
EW_DEVICE void pull_rows(const ExchangeParams& p) {
    __shared__ volatile u32 next_rows[kBlockWarps];
    const Step& step = p.step;
    const Comm& comm = step.comm;
    const u64 number = step_number(comm, Phase::kReceive);
    const u32 warp = warp_index(), lane = lane_index(), failed = comm.own().failed, rows = failed ? 0 : used_rows(step);
    start_next_kernel();
    if (threadIdx.x < kBlockWarps) next_rows[threadIdx.x] = threadIdx.x ? 0 : kAllRows;
    RowCopier copier(p);
    __syncthreads();
    for (u32 reached = 0; warp == 0 && p.overlap.words && reached != kAllRows; __nanosleep(kWatchPeriodNs)) {
        const u32 least = __reduce_min_sync(kAllLanes, next_rows[lane]);
        __threadfence();
        __syncwarp();
        if (least > reached && lane == 0) publish_count(comm.own().arrived + blockIdx.x, least);
        reached = least;
    }
    // Says that this warp has nothing left below `row`, once its copies have landed.
    const auto reach = [&](u32 row) {
        copier.finish();
        __threadfence_block();
        __syncwarp();
        if (lane == 0) next_rows[warp] = row;
    };
    const u32 stride = gridDim.x * kMovingWarps;
    for (u32 first = (warp - 1) * gridDim.x + blockIdx.x; warp && first < rows; first += kWarpLanes * stride) {
        const int own_token = token_starting_at(p, first + lane * stride);
        const Origin own_origin = own_token < 0 ? Origin{} : step.tables.origins[own_token];
        for (u32 rest = __ballot_sync(kAllLanes, own_token >= 0); rest; rest &= rest - 1) {
            const auto of_row = [&](u32 value) { return __shfl_sync(kAllLanes, value, lowest_lane(rest)); };
            const u32 token = of_row(own_token), source = of_row(own_origin.rank);
            const Staged staged(step, comm.buffer(source, number), of_row(own_origin.token));
            pace(comm, source, p.row_bytes);
            copier.copy(staged.row, p.row(token), 1, [&] {
#pragma unroll 1
                for (u32 i = lane; i < step.header.scales; i += kWarpLanes)
                    p.scales.row<float>(token)[i] = staged.scales[i];
                reach(first + lowest_lane(rest) * stride);
            });
        }
    }
    if (warp) reach(kAllRows);
    if (!failed) close_phase(comm, Phase::kReceive, number);
}

// Raises `finished` to the rows that the GEMM has stored. Each of its math warps keeps a word of `progress` at a row of
// the swizzle group that it has reached, and has finished its tiles of all earlier ones.
EW_DEVICE void watch_gemm(const ExchangeParams& p, volatile u32& finished) {
    const TileTable& table = p.overlap.table;
    for (u32 entry = 0, least = 0; least != kAllRows; __nanosleep(kWatchPeriodNs)) {
        least = kAllRows;
        for (u32 i = 1 + lane_index(); i < p.overlap.words; i += kWarpLanes)
            least = min(least, peek_count(p.overlap.progress + i));
        least = __reduce_min_sync(kAllLanes, least);
        __threadfence();
        __syncwarp();
        u32 rows = least;
        for (; least != kAllRows && entry < table.entries; ++entry) {
            const SwizzleGroup swizzle = table.read(entry);
            rows = swizzle.first_row;
            if (!swizzle.rows || least < swizzle.first_row + swizzle.rows) break;
        }
        if (lane_index() == 0) finished = rows;
    }
}

// As `sum_few`, for at most `kTerms` rows. It loads eight pieces at once, since few SMs must keep a link busy.
template <class T, u32 kTerms>
EW_DEVICE void sum_in_batches(const Partials& partials, void* out, u32 pieces) {
    constexpr u32 kBatch = 8 / kTerms;
    for (u32 first = lane_index(); first - lane_index() < pieces; first += kBatch * kWarpLanes) {
        uint4 values[kBatch][kTerms];
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) partials.load(values[i], 0, min(first + i * kWarpLanes, pieces - 1));
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            float sums[8] = {};
#pragma unroll
            for (u32 term = 0; term < kTerms; ++term) {
                const float weight = __shfl_sync(kAllLanes, partials.weight, term);
                if (term < partials.count) add_piece<T>(sums, weight, values[i][term]);
            }
            if (first + i * kWarpLanes < pieces) static_cast<uint4*>(out)[first + i * kWarpLanes] = pack_piece<T>(sums);
        }
    }
}

template <class T>
EW_DEVICE void push_sum(const Partials& partials, void* out, u32 pieces) {
    if (partials.count == 1) return sum_in_batches<T, 1>(partials, out, pieces);
    if (partials.count == 2) return sum_in_batches<T, 2>(partials, out, pieces);
    partials.count <= 4 ? sum_in_batches<T, 4>(partials, out, pieces) : sum_few<T>(partials, out, pieces);
}

// Runs twice. The early launch pushes while the GEMM runs, and the late one shares what is left among all SMs. Warps
// claim rows by the first word of `progress`.
EW_DEVICE void push_rows(const ExchangeParams& p) {
    __shared__ volatile u32 finished;
    const Step& step = p.step;
    const Comm& comm = step.comm;
    const u64 number = step_number(comm, Phase::kSend);
    const bool is_early = p.overlap.is_early, failed = comm.own().failed;
    if (threadIdx.x == 0) finished = is_early ? 0 : kAllRows;
    __syncthreads();
    if (is_early && warp_index() == 0) watch_gemm(p, finished);
    const u32 rows = failed ? 0 : used_rows(step), top_k = step.header.top_k;
    const SlotLanes lanes(top_k);
    // Each claim is made while the rows of the one before it move.
    const auto claim = [&] {
        return lane_index() || (is_early && finished == kAllRows) ? rows : atomicAdd(p.overlap.progress, lanes.tokens);
    };
    for (u32 next = claim(), first; (first = __shfl_sync(kAllLanes, next, 0)) < rows;) {
        next = claim();
        const u32 end = min(first + lanes.tokens, rows), row = first + lanes.index;
        const u32 token = p.overlap.token_of_row[min(row, end - 1)];
        const int own_row = row < end ? p.slot_rows.row<int>(token)[lanes.slot] : -1;
        const float weight = p.weights.data ? p.weights.row<float>(token)[lanes.slot] : 1.0f;
        const Origin origin = step.tables.origins[token];
        const u32 terms = __ballot_sync(kAllLanes, own_row >= 0) & lanes.of_token;
        const bool is_last = !(__ballot_sync(kAllLanes, own_row > static_cast<int>(row)) & lanes.of_token);
        u8* target = partial_address(step, comm.buffer(origin.rank, number), origin.token, comm.rank,
                                     highest_lane(terms) % top_k);
        if (terms && is_last && step.header.carried) {
            reinterpret_cast<float*>(target + p.row_bytes)[lanes.slot] = p.carried.row<float>(token)[lanes.slot];
        }
        while (finished < end) __nanosleep(kWatchPeriodNs);
        __threadfence_block();
        if (is_last && own_row >= 0) prefetch_bulk(p.row(own_row), p.row_bytes);
        for (u32 rest = __ballot_sync(kAllLanes, terms && is_last && !lanes.slot); rest; rest &= rest - 1) {
            const u32 leader = lowest_lane(rest), used = __shfl_sync(kAllLanes, terms, leader);
            const Partials partials = Partials::in_order(p.row(max(own_row, 0)), weight, used);
            pace(comm, __shfl_sync(kAllLanes, origin.rank, leader), p.row_bytes);
            u8* out = pointer_of_lane(target, leader);
            p.rows.dtype == DType::kBF16 ? push_sum<BF16>(partials, out, p.row_bytes / 16)
                                         : push_sum<F16>(partials, out, p.row_bytes / 16);
        }
    }
    if (is_early) return follow_previous_kernel();
    if (failed) return;
    count_moved_bytes(p);
    close_phase(comm, Phase::kSend, number);
}

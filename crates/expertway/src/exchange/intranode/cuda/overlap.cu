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

// The token of a row that is its first, or with `kLast` its last. For any other row it is -1.
template <bool kLast>
EW_DEVICE int token_at_end(const ExchangeParams& p, u32 row) {
    if (row >= used_rows(p.step)) return -1;
    const u32 token = p.overlap.token_of_row[row];
    bool is_end = true;
#pragma unroll 8
    for (u32 slot = 0; slot < p.step.header.top_k; ++slot) {
        const int other = p.slot_rows.row<int>(token)[slot];
        is_end &= other < 0 || (kLast ? other <= row : other >= row);
    }
    return is_end ? static_cast<int>(token) : -1;
}

// Does all that `pull_tokens` does for a new route, but leaves the rows and their scales to `pull_rows`. A thread takes
// a token.
EW_DEVICE void pull_slots(const ExchangeParams& p) {
    const Step& step = p.step;
    const Comm& comm = step.comm;
    fill(p.overlap.progress, p.overlap.words, 0u, grid_thread(), grid_threads());
    if (comm.own().failed) return poison_results(p);
    const u64 number = step_number(comm, Phase::kReceive);
    const u32 top_k = step.header.top_k, batch = step.tables.id[1];
    for (u32 i = grid_thread(); i < comm.ranks * batch; i += grid_threads()) {
        const Origin origin = {i / batch, i % batch};
        if (origin.token >= received_headers(comm)[origin.rank].tokens) continue;
        const Slot* slots = Staged(step, comm.buffer(origin.rank, number), origin.token).slots;
        int token = -1;
#pragma unroll 8
        for (u32 slot = 0; slot < top_k; ++slot) {
            const Slot own = slots[slot];
            if (comm.local(own.expert) >= 0) token = own.token_offset;
        }
        if (token < 0) continue;
        token += step.tables.first_of_rank[origin.rank];
        step.tables.origins[token] = origin;
#pragma unroll 8
        for (u32 slot = 0; slot < top_k; ++slot) {
            const Slot own = slots[slot];
            const int local = comm.local(own.expert);
            step.tables.rows[token * top_k + slot] = local >= 0 ? token : -1;
            p.ids.set_integer(token * top_k + slot, local);
            p.weights.row<float>(token)[slot] = local >= 0 ? own.weight : 0.0f;
        }
    }
    count_moved_bytes(p);
    fill_the_rest(p);
}

// Each block keeps a word of `progress` at a row below which it has nothing left to pull. The GEMM waits for all those.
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
    for (u32 reached = 0; warp == 0 && reached != kAllRows; __nanosleep(kWatchPeriodNs)) {
        const u32 least = __reduce_min_sync(kAllLanes, next_rows[lane]);
        __threadfence();
        __syncwarp();
        if (least > reached && lane == 0) publish_count(p.overlap.progress + blockIdx.x, least);
        reached = least;
    }
    const u32 stride = gridDim.x * kMovingWarps;
    for (u32 first = (warp - 1) * gridDim.x + blockIdx.x; warp && first < rows; first += kWarpLanes * stride) {
        const int own_token = token_at_end<false>(p, first + lane * stride);
        const Origin own_origin = own_token < 0 ? Origin{} : step.tables.origins[own_token];
        for (u32 rest = __ballot_sync(kAllLanes, own_token >= 0); rest; rest &= rest - 1) {
            const auto of_row = [&](u32 value) { return __shfl_sync(kAllLanes, value, lowest_lane(rest)); };
            if (lane == 0) next_rows[warp] = first + lowest_lane(rest) * stride;
            const u32 token = of_row(own_token), source = of_row(own_origin.rank);
            const Staged staged(step, comm.buffer(source, number), of_row(own_origin.token));
            pace(comm, source, p.row_bytes);
            copier.copy(staged.row, p.row(token), 1);
#pragma unroll 1
            for (u32 i = lane; i < step.header.scales; i += kWarpLanes) p.scales.row<float>(token)[i] = staged.scales[i];
            copier.finish();
            __threadfence_block();
            __syncwarp();
        }
    }
    if (warp && lane == 0) next_rows[warp] = kAllRows;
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

// Runs twice. The early launch pushes while the GEMM runs, and the late one shares what is left among all SMs. Warps
// claim rows by the first word of `progress`.
EW_DEVICE void push_rows(const ExchangeParams& p) {
    constexpr u32 kClaimedRows = 4;
    __shared__ volatile u32 finished;
    const Step& step = p.step;
    const Comm& comm = step.comm;
    const u64 number = step_number(comm, Phase::kSend);
    const bool is_early = p.overlap.is_early, failed = comm.own().failed;
    if (threadIdx.x == 0) finished = is_early ? 0 : kAllRows;
    __syncthreads();
    if (is_early && warp_index() == 0) watch_gemm(p, finished);
    const u32 rows = failed ? 0 : used_rows(step);
    while (!__any_sync(kAllLanes, is_early && finished == kAllRows)) {
        const u32 first = __shfl_sync(kAllLanes, lane_index() ? 0 : atomicAdd(p.overlap.progress, kClaimedRows), 0);
        if (first >= rows) break;
        const int own_token = lane_index() < kClaimedRows ? token_at_end<true>(p, first + lane_index()) : -1;
        while (finished < min(first + kClaimedRows, rows)) __nanosleep(kWatchPeriodNs);
        __threadfence_block();
        for (u32 rest = __ballot_sync(kAllLanes, own_token >= 0); rest; rest &= rest - 1) {
            const u32 token = __shfl_sync(kAllLanes, own_token, lowest_lane(rest));
            const u32 source = step.tables.origins[token].rank;
            pace(comm, source, p.row_bytes);
            push_slots(p, comm.buffer(source, number), token);
        }
    }
    if (is_early) return follow_previous_kernel();
    if (failed) return;
    count_moved_bytes(p);
    close_phase(comm, Phase::kSend, number);
}

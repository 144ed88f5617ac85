// The grouped GEMM for a few rows in each group, from sm_80 on. Its time is that of reading the weights once, so they
// go from memory straight to registers, and tiles are small enough to give every SM work at one token.
//
// A tile is up to eight rows by 32 outputs. Its K is split among `splits` warps of one block, each of which
// loads a chunk of it while it multiplies another. Their sums meet in shared memory, and are added in the order of K.
// With `kInOrder`, the warps instead take turns to add, and the result has the bits of the tiled kernels.
#include "gemm/cuda/small_m/in_order.cuh"
#include "gemm/cuda/small_m/scheduler.cuh"

constexpr u32 kSmallTileN = 2 * kSmallBlockN;
// The padding spreads a warp's sums over all banks.
using PartialSums = float[kSmallTileM][kSmallTileN + 4];

template <class Reader>
EW_DEVICE void multiply_split(const GemmParams& p, const SmallTile& tile, u32 split, SmallSums& sums) {
    const u32 chunks = divide_up(p.k, Reader::kInputs);
    const u32 begin = chunks * split / p.small_m.splits, end = chunks * (split + 1) / p.small_m.splits;
    Reader reader(p, tile);
    typename Reader::Weights weights[2];
    typename Reader::Rows rows;
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
        if (begin + i < end) reader.load_weights(weights[i], begin + i);
    }
    const u8* row = p.x.data + u64{tile.source_row(p)} * p.x.stride;
    if (p.small_m.starts_early) follow_previous_kernel();
    if (begin < end) reader.load_rows(rows, row, begin);
#pragma unroll 1
    for (u32 first = begin; first < end; first += 2) {
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const u32 chunk = first + i;
            if (chunk >= end) break;
            // A wait for one load is a wait for all, so the next weights start only once this chunk has arrived.
            reader.multiply(sums, weights[i], rows, [&] {
                if (chunk > begin && chunk + 1 < end) reader.load_weights(weights[1 - i], chunk + 1);
            });
            if (chunk + 1 < end) reader.load_rows(rows, row, chunk + 1);
        }
    }
}

// Each lane has one output's `value` for this row.
template <class T>
EW_DEVICE void store_row(const GemmParams& p, const SmallTile& tile, u32 row, u32 output, float value) {
    const bool in_halves = p.epilogue.gating == Gating::kHalves, is_gate = in_halves && lane_index() < kSmallBlockN;
    const bool exists = output < (is_gate ? p.epilogue.width : p.n);
    if (p.epilogue.sums.data && exists) {
        if (p.epilogue.sums.dtype == DType::kF32) {
            p.epilogue.sums.row<float>(row)[output] = value;
        } else {
            p.epilogue.sums.row<u16>(row)[output] = T::pack(value, 0.0f);
        }
    }
    if (!p.epilogue.activates) return;
    float result;
    if (p.epilogue.gating == Gating::kNone) {
        with_activation<Nonlinearities::kAll, false>(p.epilogue.activation,
                                                     [&](auto activation) { result = activation(value); });
        if (exists) p.epilogue.out.row<u16>(row)[output] = T::pack(result, 0.0f);
        return;
    }
    const u32 distance = in_halves ? kSmallBlockN : 1;
    const float up = __shfl_xor_sync(kAllLanes, value, distance);
    with_activation<Nonlinearities::kAll, true>(p.epilogue.activation,
                                                [&](auto activation) { result = activation(value, up); });
    if (exists && !(lane_index() & distance))
        p.epilogue.out.row<u16>(row)[in_halves ? output : output / 2] = T::pack(result, 0.0f);
}

template <class Cfg>
EW_DEVICE void small_m_gemm(const GemmParams& p) {
    __shared__ PartialSums partial[Cfg::kThreads / kWarpLanes];
    if (!p.small_m.starts_early) follow_previous_kernel();
    const u32 lane = lane_index(), warp = warp_index(), split = warp % p.small_m.splits;
    SmallTile tile = p.small_m.slots.count ? tile_of_slots(p) : tile_of_table(p.schedule);
    // The next kernel waits only for this one, so this one must not end before the previous one.
    if (!tile.rows) return follow_previous_kernel();
    tile.n_tile = (tile.n_tile * (Cfg::kThreads / kWarpLanes) + warp) / p.small_m.splits;

    const u32 output = tile.first_output(p, lane / kSmallBlockN) + lane % kSmallBlockN;
    const u32 nearest = min(output, p.n - 1);
    const float scale = output_scale<Cfg, true>(p, tile.group, nearest);
    const float bias = p.epilogue.bias.data ? p.epilogue.bias.real<true>(tile.group, nearest) : -0.0f;
    const bool scales_last = Cfg::kInOrder && Cfg::kMainLoop == MainLoop::kFp8 && p.channel_scales;
    const float channel_scale = scales_last ? __ldcg(p.weights.scales.of_output(tile.group, nearest)) : 1.0f;
    SmallSums sums = {};
    if constexpr (Cfg::kInOrder) {
        multiply_in_order<typename Cfg::template Reader<Cfg>>(p, tile, split, sums);
    } else {
        multiply_split<typename Cfg::template Reader<Cfg>>(p, tile, split, sums);
    }

#pragma unroll
    for (u32 i = 0; i < 8; ++i) partial[warp][lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i / 4][i % 4];
    __syncthreads();
#pragma unroll 1
    for (u32 row = split; row < tile.rows; row += p.small_m.splits) {
        float sum = partial[warp - split][row][lane];
#pragma unroll 1
        for (u32 i = 1; i < p.small_m.splits; ++i) sum += partial[warp - split + i][row][lane];
        store_row<typename Cfg::Element>(p, tile, tile.first_row + row, output,
                                         fmaf(scales_last ? __fmul_rn(sum, channel_scale) : sum, scale, bias));
    }
}

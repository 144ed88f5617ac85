// The epilogue of a wgrad that adds its sums to FP32 values. `epilogue.cuh` says where the accumulators lie.
//
// Each value has one thread that adds to it, so no order depends on timing.
#pragma once
#include "gemm/cuda/common/gemm.cuh"

// A warpgroup's part of those values. Rows and outputs come in eights.
template <bool kTransposed>
struct MainGradTile {
    float* start;
    u64 stride;
    u32 rows, outputs;

    EW_DEVICE MainGradTile(const GemmParams& p, const Tile& tile) : stride(p.epilogue.out.row_stride), rows(tile.rows) {
        const u32 first_output = min(tile.n_tile * 2 * kSliceN, p.n);
        outputs = p.n - first_output;
        start = static_cast<float*>(p.epilogue.out.data) + tile.group * p.wgrad.out_group_stride;
        start = at(tile.first_row, first_output);
    }

    EW_DEVICE bool has(u32 row, u32 output) const { return row < rows && output < outputs; }
    EW_DEVICE float* at(u32 row, u32 output) const {
        return start + (kTransposed ? output * stride + row : row * stride + output);
    }
};

// Brings them into L2 while the main loop runs. A warpgroup calls this.
template <class Cfg>
EW_DEVICE void prefetch_main_grad(const GemmParams& p, const Tile& tile) {
    if (!kIsWgrad<Cfg> || !p.wgrad.adds) return;
    const u32 thread = threadIdx.x % kWarpgroupThreads, along = thread % 4 * 32;
    const MainGradTile<true> turned(p, tile);
    const MainGradTile<false> plain(p, tile);
#pragma unroll
    for (u32 line = thread / 4; line < 2 * kSliceN; line += kWarpgroupThreads / 4) {
        if (p.wgrad.out_transposed ? turned.has(along, line) : plain.has(line, along))
            prefetch_to_l2(p.wgrad.out_transposed ? turned.at(along, line) : plain.at(line, along));
    }
}

// Of two lanes `distance` apart, the first gives its `high` for the second's `low`.
EW_DEVICE void trade(float& low, float& high, u32 lane, u32 distance) {
    const bool is_second = lane & distance;
    const float other = __shfl_xor_sync(kAllLanes, is_second ? low : high, distance);
    low = is_second ? other : low, high = is_second ? high : other;
}

// Lanes first trade sums, so that each has four that are neighbours in memory. A step of sixteen rows has four such
// fours for each lane.
template <class Cfg, bool kTransposed>
EW_DEVICE void add_fours(const GemmParams& p, const Tile& tile, const float (&acc)[2][Cfg::kTileM / 2]) {
    const MainGradTile<kTransposed> out(p, tile);
    const u32 lane = kept(lane_index()), warp = threadIdx.x / kWarpLanes % 4;
    const u32 own_row = kTransposed ? lane % 2 * 8 + lane / 2 % 2 * 4 : lane % 4 * 2 + lane / 4 % 2;
    const u32 own_output = warp * 16 + (kTransposed ? lane / 4 : lane / 8 % 2 * 8 + lane / 16 * 4);
    const auto row = [&](u32 i) { return own_row + i / 4 * kRowStep + (kTransposed ? 0 : i % 2 * 8); };
    const auto output = [&](u32 i) { return own_output + i / 2 % 2 * kSliceN + (kTransposed ? i % 2 * 8 : 0); };
#pragma unroll
    for (u32 i = 0; i < Cfg::kTileM / kRowStep * 4; ++i) {
        if (i % 4 == 0 && i / 4 * kRowStep >= tile.rows) break;
        const float* own = &acc[i / 2 % 2][i / 4 * 8 + i % 2 * (kTransposed ? 2 : 4)];
        float4 v = {own[0], own[1], own[kTransposed ? 4 : 2], own[kTransposed ? 5 : 3]};
        if constexpr (!kTransposed) trade(v.x, v.y, lane, 4), trade(v.z, v.w, lane, 4);
        trade(v.x, v.z, lane, kTransposed ? 1 : 8), trade(v.y, v.w, lane, kTransposed ? 1 : 8);
        if (out.has(row(i), output(i))) add_to_global(out.at(row(i), output(i)), v);
    }
}

template <class Cfg>
EW_DEVICE void add_to_main_grad(const GemmParams& p, const Tile& tile, const float (&acc)[2][Cfg::kTileM / 2]) {
    p.wgrad.out_transposed ? add_fours<Cfg, true>(p, tile, acc) : add_fours<Cfg, false>(p, tile, acc);
}

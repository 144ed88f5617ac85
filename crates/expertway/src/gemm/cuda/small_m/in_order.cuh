// The small-M kernel's loop for results that must have the bits of the tiled kernels, which add along K in order.
//
// The warps that share a tile take its chunks in rotation. Each loads and decodes by itself. Only the additions wait:
// the sums are handed from warp to warp. A reader's `multiply_in_turn` passes those additions to `in_turn`.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"

// Afterwards the warp that had the last chunk has the sums, and the others have zeros.
template <class Reader>
EW_DEVICE void multiply_in_order(const GemmParams& p, const SmallTile& tile, u32 split, SmallSums& sums) {
    __shared__ float4 handed[kWarpgroupThreads / kWarpLanes][2][kWarpLanes];
    const u32 chunks = divide_up(p.k, Reader::kInputs), splits = p.small_m.splits, lane = lane_index();
    const u32 warp = warp_index(), next_warp = split + 1 == splits ? warp - split : warp + 1;
    const auto in_turn = [&](u32 chunk, const auto& add) {
        if (chunk >= chunks) return;
        if (splits > 1 && chunk > 0) {
            sync_warp_pair(1 + warp);
#pragma unroll
            for (u32 i = 0; i < 2; ++i) {
                const float4 four = handed[warp][i][lane];
                sums[i][0] = four.x, sums[i][1] = four.y, sums[i][2] = four.z, sums[i][3] = four.w;
            }
        }
        add();
        if (splits == 1 || chunk + 1 == chunks) return;
#pragma unroll
        for (u32 i = 0; i < 2; ++i) handed[next_warp][i][lane] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
        arrive_in_warp_pair(1 + next_warp);
#pragma unroll
        for (u32 i = 0; i < 8; ++i) sums[i / 4][i % 4] = 0.0f;
    };

    // WGMMA needs all four warps, so one that has no chunk left repeats the last, and adds nothing.
    const auto own = [&](u32 first) { return min(first + split, chunks - 1); };
    Reader reader(p, tile);
    typename Reader::Weights weights[2];
    typename Reader::Rows rows;
    reader.load_weights(weights[0], own(0));
    if (splits < chunks) reader.load_weights(weights[1], own(splits));
    const u8* row = p.x.data + u64{tile.source_row(p)} * p.x.stride;
    if (p.small_m.starts_early) follow_previous_kernel();
    reader.load_rows(rows, row, own(0));
#pragma unroll 1
    for (u32 pair = 0; pair < chunks; pair += 2 * splits) {
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const u32 first = pair + i * splits, next = first + splits;
            if (first >= chunks) break;
            const auto arrived = [&] {
                if (first > 0 && next < chunks) reader.load_weights(weights[1 - i], own(next));
            };
            const auto used_rows = [&] {
                if (next < chunks) reader.load_rows(rows, row, own(next));
            };
            reader.multiply_in_turn(sums, weights[i], rows, arrived, used_rows,
                                    [&](const auto& add) { in_turn(first + split, add); });
        }
    }
}

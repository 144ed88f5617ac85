// Running totals of counts, by one block.
#pragma once
#include "ptx/base.cuh"

// The sums of both words over this lane and the earlier ones.
EW_DEVICE uint2 scan_warp(uint2 sums) {
#pragma unroll
    for (u32 distance = 1; distance < kWarpLanes; distance *= 2) {
        const uint2 more = {__shfl_up_sync(kAllLanes, sums.x, distance), __shfl_up_sync(kAllLanes, sums.y, distance)};
        if (lane_index() >= distance) sums.x += more.x, sums.y += more.y;
    }
    return sums;
}

// Replaces `rows[g]`, the count of each of `groups` groups, by the group's first row, and sets `tiles[g]` to its first
// row tile. Both arrays are in shared memory and get the totals at `[groups]`. The whole block calls this.
EW_DEVICE void scan_groups(u32* rows, u32* tiles, u32 groups, u32 tile_rows) {
    __shared__ uint2 warp_sums[kWarpLanes];
    const u32 warp = threadIdx.x / kWarpLanes, warps = blockDim.x / kWarpLanes;
    uint2 before = {0, 0};
#pragma unroll 1
    for (u32 first = 0; first < max(groups, 1u); first += blockDim.x) {
        __syncthreads();
        const u32 group = first + threadIdx.x, count = group < groups ? rows[group] : 0;
        const uint2 own = {count, divide_up(count, tile_rows)}, sums = scan_warp(own);
        if (lane_index() == kWarpLanes - 1) warp_sums[warp] = sums;
        __syncthreads();
        const uint2 totals = scan_warp(lane_index() < warps ? warp_sums[lane_index()] : uint2{0, 0});
        const auto through_warp = [&](u32 last) {
            return uint2{before.x + __shfl_sync(kAllLanes, totals.x, last),
                         before.y + __shfl_sync(kAllLanes, totals.y, last)};
        };
        const uint2 previous = through_warp(warp - 1), start = warp ? previous : before;
        if (group < groups) rows[group] = start.x + sums.x - own.x, tiles[group] = start.y + sums.y - own.y;
        before = through_warp(kWarpLanes - 1);
    }
    if (threadIdx.x == 0) rows[groups] = before.x, tiles[groups] = before.y;
    __syncthreads();
}

// The group that has row or tile `index`, given each group's `first`. The index must be below the total.
EW_DEVICE u32 group_of(u32 index, const u32* first, u32 groups) {
    u32 group = 0, after = groups;
    while (after - group > 1) {
        const u32 middle = (group + after) / 2;
        if (first[middle] <= index) {
            group = middle;
        } else {
            after = middle;
        }
    }
    return group;
}

// The small-M kernel's loop for results that must have the bits of the tiled kernels. A warp takes all of K, in order.
//
// So few warps cannot keep the memory busy with loads into registers. They prefetch into L2, `ahead` chunks in advance.
// A reader here also has `prefetch(chunk, touch)`, which calls `touch` with an address in each 128 bytes of the chunk,
// and `start(row)`. It is given the rows of the chunk that is `kRowsLead` after the weights'.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"

template <class Reader>
EW_DEVICE void multiply_in_order(const GemmParams& p, const SmallTile& tile, SmallSums& sums) {
    __shared__ u32 discarded[kWarpgroupThreads];
    const u32 chunks = divide_up(p.k, Reader::kInputs);
    Reader reader(p, tile);
    const auto prefetch = [&](u32 chunk) {
        if (chunk >= chunks) return;
        reader.prefetch(chunk, [&](const void* address) {
            const u32 target = shared_address(discarded + threadIdx.x);
            if (p.small_m.mode == 1) prefetch_to_l2(address);
            if (p.small_m.mode == 2)
                asm volatile("cp.async.ca.shared.global.L2::cache_hint.L2::128B [%0], [%1], 4, %2;" ::"r"(target),
                             "l"(address), "l"(reader.policy));
            if (p.small_m.mode == 3)
                asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(target), "l"(address));
        });
    };
    typename Reader::Weights weights[2];
    typename Reader::Rows rows[2];
    reader.load_weights(weights[0], 0);
#pragma unroll 1
    for (u32 chunk = 1; chunk <= p.small_m.ahead; ++chunk) prefetch(chunk);
    const u8* row = p.x.data + u64{Reader::own_row(tile.source_row(p))} * p.x.stride;
    if (p.small_m.starts_early) follow_previous_kernel();
    reader.load_rows(rows[0], row, Reader::kRowsLead);
    reader.start(row);
#pragma unroll 1
    for (u32 first = 0; first < chunks; first += 2) {
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const u32 next = first + i + 1;
            if (next > chunks) break;
            reader.multiply(sums, weights[i], rows[i], [&] {
                if (next == chunks) return;
                reader.load_weights(weights[1 - i], next);
                reader.load_rows(rows[1 - i], row, next + Reader::kRowsLead);
                prefetch(next + p.small_m.ahead);
            });
        }
    }
    close_copy_group();
    wait_for_copies<0>();
}

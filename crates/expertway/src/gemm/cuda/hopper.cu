// The persistent grouped GEMM for sm_90a. One warpgroup loads; two take turns to multiply, a whole tile each, so that
// one's epilogue hides behind the other's main loop.
//
// filled[s]:  loader -> math, once stage s has landed.
// drained[s]: math -> loader, once WGMMA has read it.
// turn[g]:    the other math warpgroup -> warpgroup g, once it has issued its tile's last product.
#include "gemm/cuda/epilogue.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 kMathWarpgroups = 2;
constexpr u32 kWarpgroupWarps = kWarpgroupThreads / kWarpLanes;

template <class Cfg>
struct Smem {
    static constexpr u32 kStaging = Cfg::kStages * kStageBytes<Cfg>;
    static constexpr u32 kBarriers = kStaging + kMathWarpgroups * kStagingBytes;
    static_assert(kBarriers + (2 * Cfg::kStages + kMathWarpgroups) * 8 == Cfg::kSmemBytes,
                  "plan and kernel disagree on shared memory");
    u32 base;

    EW_DEVICE u32 stage(u32 s) const { return base + s * kStageBytes<Cfg>; }
    EW_DEVICE u32 staging(u32 warpgroup) const { return base + kStaging + warpgroup * kStagingBytes; }
    EW_DEVICE u32 filled(u32 s) const { return base + kBarriers + s * 8; }
    EW_DEVICE u32 drained(u32 s) const { return filled(Cfg::kStages + s); }
    EW_DEVICE u32 turn(u32 warpgroup) const { return filled(2 * Cfg::kStages + warpgroup); }
};

// A place in the ring of stages.
template <class Cfg>
struct Cursor {
    u32 stage = 0;
    u32 parity = 0;

    EW_DEVICE void next() {
        if (++stage == Cfg::kStages) stage = 0, parity ^= 1;
    }
    EW_DEVICE void skip(u32 steps) {
        parity ^= (stage + steps) / Cfg::kStages % 2;
        stage = (stage + steps) % Cfg::kStages;
    }
};

// Starts the tensor copies of one step. One thread calls this.
template <class Cfg>
EW_DEVICE void copy_boxes(const GemmParams& p, const Tile& tile, u32 step, u32 stage, u32 filled) {
    const u32 input = step * kStepInputs, row_boxes = Cfg::kGather ? 0 : divide_up(tile.rows, Cfg::kBoxRows);
    const u64 policy = tile.sole_reader ? evict_first() : evict_normal();
    barrier_arrive_expecting(filled, kWeightBytes + row_boxes * Cfg::kBoxRows * kLineBytes);
#pragma unroll
    for (u32 block = 0; block < 2; ++block) {
        const u32 output = first_output<Cfg>(p, tile, block);
        copy_box(stage + block * kBlockBytes, p.weights_map, Cfg::kTransposed ? output : input,
                 Cfg::kTransposed ? input : output, tile.group, filled, policy);
    }
#pragma unroll
    for (u32 row = 0; row < Cfg::kTileRows; row += Cfg::kBoxRows) {
        if (Cfg::kGather || row >= tile.rows) break;
        copy_box(stage + kWeightBytes + row * kLineBytes, p.rows_map, input, tile.first_row + row, 0, filled,
                 evict_normal());
    }
}

// TMA cannot gather on this architecture, so gathered rows take the whole warpgroup. Otherwise one thread does it all.
template <class Cfg>
EW_DEVICE void load_tiles(const GemmParams& p, Smem<Cfg> smem) {
    const bool leader = threadIdx.x % kWarpgroupThreads == 0;
    if (!Cfg::kGather && !leader) return;
    const u32 steps = divide_up(p.inputs, kStepInputs);
    Cursor<Cfg> cursor;
    Band band = p.schedule.band<Cfg::kTileRows>(blockIdx.x);
    for (u32 work = blockIdx.x; band.rows; work += gridDim.x) {
        const Tile tile = p.schedule.tile<Cfg::kTileRows>(work, band);
        band = p.schedule.band<Cfg::kTileRows>(work + gridDim.x);
        const RowCopier<Cfg> rows(p, tile);
#pragma unroll 1
        for (u32 step = 0; step < steps; ++step, cursor.next()) {
            barrier_wait(smem.drained(cursor.stage), cursor.parity ^ 1);
            if (leader) copy_boxes<Cfg>(p, tile, step, smem.stage(cursor.stage), smem.filled(cursor.stage));
            if constexpr (Cfg::kGather) {
                rows.copy(p, smem.stage(cursor.stage), step);
                barrier_arrive_after_copies(smem.filled(cursor.stage));
            }
        }
    }
    if constexpr (Cfg::kGather) {
        close_copy_group();
        wait_for_copies<0>();
    }
}

template <class Cfg, u32 kWidth>
EW_DEVICE void multiply(float (&acc)[2][Cfg::kTileRows / 2], Smem<Cfg> smem, Cursor<Cfg>& cursor, u32 steps,
                        u32 next_turn) {
    constexpr u32 kRowAdvance = 16 * 2, kWeightAdvance = Cfg::kTransposed ? 16 * kLineBytes : kRowAdvance;
    const bool signals = lane_index() == 0;
    u32 in_use = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, cursor.next()) {
        const u64 operands = swizzled_operand(smem.stage(cursor.stage));
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
        if constexpr (Cfg::kGather) fence_shared_for_async_reads();
        wgmma_begin();
#pragma unroll
        for (u32 k = 0; k < kStepInputs / 16; ++k) {
#pragma unroll
            for (u32 block = 0; block < 2; ++block) {
                wgmma<typename Cfg::Element, kWidth, Cfg::kTransposed>(
                    acc[block], operands + (block * kBlockBytes + k * kWeightAdvance) / 16,
                    operands + (kWeightBytes + k * kRowAdvance) / 16, k > 0 || step > 0);
            }
        }
        wgmma_close_group();
        if (signals && step + 1 == steps) barrier_arrive(next_turn);
        wgmma_wait<1>();
        if (signals && step > 0) barrier_arrive(in_use);
        in_use = smem.drained(cursor.stage);
    }
    wgmma_wait<0>();
    if (signals) barrier_arrive(in_use);
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
}

template <class Cfg>
EW_DEVICE void multiply_and_store(const GemmParams& p, Smem<Cfg> smem, u32 warpgroup) {
    const u32 steps = divide_up(p.inputs, kStepInputs);
    Cursor<Cfg> cursor;
    cursor.skip(warpgroup * steps);
    u32 turn_parity = warpgroup ^ 1;
    for (u32 work = blockIdx.x + warpgroup * gridDim.x;; work += kMathWarpgroups * gridDim.x) {
        const Band band = p.schedule.band<Cfg::kTileRows>(work);
        if (!__shfl_sync(kAllLanes, band.rows, 0)) break;
        const Tile tile = p.schedule.tile<Cfg::kTileRows>(work, band);
        float acc[2][Cfg::kTileRows / 2];
        barrier_wait(smem.turn(warpgroup), turn_parity);
        with_width<Cfg::kTileRows, kRowStep>(__shfl_sync(kAllLanes, tile.rows, 0), [&](auto width) {
            multiply<Cfg, decltype(width)::value>(acc, smem, cursor, steps, smem.turn(warpgroup ^ 1));
        });
        store_tile<Cfg>(p, tile, acc, smem.staging(warpgroup), 1 + warpgroup);
        cursor.skip(steps);
        turn_parity ^= 1;
    }
}

template <class Cfg>
EW_DEVICE void hopper_gemm(const GemmParams& p) {
    extern __shared__ __align__(1024) u8 memory[];
    const Smem<Cfg> smem = {shared_address(memory)};
    if (threadIdx.x == 0) {
        prefetch_tensor_map(p.weights_map);
        if (!Cfg::kGather) prefetch_tensor_map(p.rows_map);
        for (u32 s = 0; s < Cfg::kStages; ++s) {
            barrier_init(smem.filled(s), 1 + (Cfg::kGather ? kWarpgroupThreads : 0));
            barrier_init(smem.drained(s), kWarpgroupWarps);
        }
        for (u32 g = 0; g < kMathWarpgroups; ++g) barrier_init(smem.turn(g), kWarpgroupWarps);
        publish_barriers();
    }
    __syncthreads();
    follow_previous_kernel();

    const u32 warpgroup = warp_index() / kWarpgroupWarps;
    if (warpgroup == kMathWarpgroups) {
        shrink_registers<40>();
        load_tiles<Cfg>(p, smem);
    } else {
        grow_registers<232>();
        multiply_and_store<Cfg>(p, smem, warpgroup);
    }
}

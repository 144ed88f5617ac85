// The persistent grouped GEMM for up to about a hundred rows in each group, on sm_90a. Its time is that of reading the
// weights, so nothing may stop their loads. Its tiles and its epilogue are parameters, so a format needs one kernel.
//
//   weights.cuh (1 warp) --+--> stages --> a loop, epilogue.cuh (16 warps) --> results --> store.cuh (1 warp)
//   rows.cuh (2 warps) ----+
//
// A layer's two GEMMs overlap. The first counts the finished tiles of each row tile. A block of the second starts as
// soon as an SM is free, and waits only for the count of the rows that it is about to copy.
#include "gemm/cuda/few_rows/epilogue.cuh"
#include "gemm/cuda/few_rows/fp8_loops.cuh"
#include "gemm/cuda/few_rows/packed_loop.cuh"
#include "gemm/cuda/few_rows/rows.cuh"
#include "gemm/cuda/few_rows/store.cuh"
#include "gemm/cuda/few_rows/weights.cuh"

template <class Cfg>
EW_DEVICE void multiply_tiles(const GemmParams& p, u32 warp, Stages stages, Results results) {
    typename Cfg::template Loop<Cfg> loop(p, warp);
    const auto take_task = [&] { return stages.await_full(), stages.task(); };
    for (FewRowsTask task = take_task(); task.rows(); task = take_task()) {
        WarpEpilogue<Cfg> epilogue(p, task);
        float acc[Cfg::kTileM / 2];
        declare_accumulators<Cfg::kTileM / 2>(acc);
        with_width<Cfg::kTileM, kRowStep>(task.rows(), [&](auto width) {
            constexpr u32 kWidth = decltype(width)::value;
#pragma unroll
            for (u32 i = 0; i < kWidth / 2; ++i) acc[i] = 0.0f;
            pin_accumulators<kWidth / 2>(acc);
            loop.template run<kWidth>(p, acc, stages, task.rows());
            pin_accumulators<kWidth / 2>(acc);
            epilogue.template scale_and_shift<kWidth>(acc);
        });
        epilogue.store(acc, results);
    }
    fill_results(results, {}, [] {});
}

template <class Cfg>
EW_DEVICE void few_rows_gemm(const GemmParams& p) {
    extern __shared__ __align__(1024) u8 memory[];
    const Stages stages(p, shared_address(memory));
    const Results results(p, shared_address(memory));
    const u32 warp = warp_index(), math_warps = p.few_rows.weight_tiles * kBlockStrips;
    if (threadIdx.x == 0) prefetch_tensor_map(p.weights_map);
    stages.initialise(1 + kCopyingThreads, math_warps);
    results.initialise(math_warps, 1);
    __syncthreads();
    if (warp < kMathWarps) {
        grow_registers<104>();
        p.overlap.awaited ? start_next_kernel() : follow_previous_kernel();
        if (warp < math_warps) multiply_tiles<Cfg>(p, warp, stages, results);
    } else {
        shrink_registers<64>();
        p.overlap.awaited ? start_next_kernel() : follow_previous_kernel();
        if (warp < kMathWarps + 2) return copy_rows<Cfg>(p, stages);
        if (warp == kMathWarps + 2) return load_weights<Cfg>(p, stages);
        store_tiles<Cfg>(p, results);
        // The next kernel waits only for this one, so this one must not end before the previous one.
        follow_previous_kernel();
    }
}

// The warp that stores the buffers of results, and casts activations to FP8. The math warps never wait for memory.
#pragma once
#include "gemm/cuda/common/interleave.cuh"
#include "gemm/cuda/common/staging.cuh"
#include "gemm/cuda/few_rows/pipeline.cuh"
#include "ptx/counter.cuh"

// Stores lines of `pieces` pieces, a power of two. This lane's piece of each goes to `to`.
EW_DEVICE void store_results(const GemmParams& p, const FewRowsTask& task, u32 buffer, u32 pieces,
                             const Destination& to) {
    constexpr u32 kBatch = 4;
    const u32 lane = lane_index(), step = kWarpLanes / pieces, count = count_between(to.first_column, to.end_column);
    const bool is_aligned = p.epilogue.activates || p.epilogue.out_aligned;
#pragma unroll 1
    for (u32 first = 0; first < task.rows(); first += kWarpLanes) {
        const u32 rows = min(task.rows() - first, kWarpLanes), row = task.first_row() + first + lane;
        const u64 address = lane >= rows ? 0
                            : p.epilogue.row_addresses
                                ? __ldcg(reinterpret_cast<const u64*>(p.epilogue.row_addresses) + row)
                                : reinterpret_cast<u64>(to.out.row<u16>(row));
#pragma unroll 1
        for (u32 line = 0; line < rows; line += kBatch * step) {
            uint4 values[kBatch];
            u16* targets[kBatch];
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                const u32 own = line + i * step + lane / pieces;
                values[i] = load_shared(buffer + (first + own) * p.few_rows.result_pitch + lane % pieces * 16);
                targets[i] = reinterpret_cast<u16*>(__shfl_sync(kAllLanes, address, own));
            }
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                store_piece_if(is_aligned && targets[i] && count, targets[i] + to.first_column, values[i]);
                if (!is_aligned && targets[i]) store_elements(targets[i] + to.first_column, values[i], min(count, 8u));
            }
        }
    }
}

// Casts the 128 activations of each line from byte `offset` on, which are that `block` of their rows.
template <class Cfg>
EW_DEVICE void store_cast(const GemmParams& p, const FewRowsTask& task, u32 lines, u32 block) {
    const u32 input = interleaved_input(), columns = count_between(block * kScaleK, p.epilogue.width);
    const ScaleArray& scales = p.epilogue.cast_scales;
#pragma unroll 1
    for (u32 first = 0; first < task.rows() && columns; first += 4) {
        const u32 line = first + lane_index() / 8, source = lines + line * p.few_rows.result_pitch + input * 2;
        const bool exists = line < task.rows();
        const uint4 early = exists && input < columns ? load_shared(source) : uint4{};
        const uint4 late = exists && input + 16 < columns ? load_shared(source + 32) : uint4{};
        float scale;
        const uint4 codes = p.epilogue.rounds_to_bf16 ? cast_interleaved<BF16>(early, late, p.epilogue.cast_rule, scale)
                                                      : cast_interleaved<F16>(early, late, p.epilogue.cast_rule, scale);
        if (!exists) continue;
        store_block(p.epilogue.out.row<u8>(task.first_row() + line) + block * kScaleK, columns, codes, kIsPacked<Cfg>);
        if (input == 0) scales.of_row(task.first_row() + line)[block * scales.k_block_stride] = scale;
    }
}

template <class Cfg>
EW_DEVICE void store_activations(const GemmParams& p, const FewRowsTask& task, u32 buffer) {
    const u32 tile_columns = p.epilogue.gating == Gating::kNone ? 2 * kSliceN : kSliceN;
    const u32 first = task.n_tile() * tile_columns, columns = p.few_rows.weight_tiles * tile_columns;
    if (kIsFp8<Cfg> && p.epilogue.cast_scales.data) {
#pragma unroll 1
        for (u32 column = 0; column < columns; column += kScaleK)
            store_cast<Cfg>(p, task, buffer + column * 2, (first + column) / kScaleK);
    } else {
        const u32 pieces = columns / 8;
        store_results(p, task, buffer, pieces, {p.epilogue.out, first + lane_index() % pieces * 8, p.epilogue.width});
    }
}

EW_DEVICE void store_sums(const GemmParams& p, const FewRowsTask& task, u32 buffer) {
    const u32 pieces = p.few_rows.weight_tiles * 16, piece = lane_index() % pieces, block = piece / 8;
    const u32 end = p.epilogue.gating == Gating::kHalves && block % 2 == 0 ? p.epilogue.width : p.n;
    store_results(p, task, buffer, pieces,
                  {p.epilogue.sums, first_output_of(p, task.n_tile(), block) + piece % 8 * 8, end});
}

// A tile that activates and also keeps its sums fills two buffers, of which the sums' is the first.
template <class Cfg>
EW_DEVICE void store_tiles(const GemmParams& p, Results results) {
    const bool keeps_sums = !p.epilogue.activates || p.epilogue.sums.data;
    for (bool are_sums = keeps_sums;; are_sums = keeps_sums && !(are_sums && p.epilogue.activates)) {
        results.await_full();
        const FewRowsTask task = results.task();
        if (!task.rows()) break;
        are_sums ? store_sums(p, task, results.data) : store_activations<Cfg>(p, task, results.data);
        arrive_as_warp(results.empty());
        results.next();
        if (!are_sums && p.overlap.finished && lane_index() == 0) raise_count(p.overlap.finished + task.row_tile());
    }
}

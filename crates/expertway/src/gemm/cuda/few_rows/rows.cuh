// The two warps that copy rows and scales. Eight threads serve a line, and each thread every eighth row. Lines past a
// tile's rows repeat the last, or are left as they are. They reach only results that are never stored.
#pragma once
#include "gemm/cuda/few_rows/scales.cuh"
#include "ptx/counter.cuh"

template <class Cfg>
EW_DEVICE void copy_tile_rows(const GemmParams& p, const FewRowsTask& task, u32 thread, Stages& stages) {
    constexpr u32 kCopies = Cfg::kTileM / 8, kPieceInputs = 16 / kElementBytes<typename Cfg::Element>;
    constexpr u32 kBytes = kRowLines<Cfg> * kLineBytes, kScales = divide_up(Cfg::kTileM, kCopyingThreads);
    const u32 line = thread / 8, piece = thread % 8, rows = task.rows();
    const auto source_row = [&](u32 row) {
        row = task.first_row() + min(row, rows - 1);
        return p.x.gather ? __ldcg(p.x.gather + row) : row;
    };
    // A copy holds its registers until it has left a queue, so each has a pointer of its own.
    const u8* sources[kCopies];
#pragma unroll
    for (u32 i = 0; i < kCopies; ++i)
        sources[i] = p.x.data + u64{source_row(8 * i + line)} * p.x.stride + piece * 16 - kBytes;
    const float* row_scales[kScales];
#pragma unroll
    for (u32 i = 0; i < kScales && kIsFp8<Cfg>; ++i)
        row_scales[i] = p.x.scales.of_row(p.x.gather ? task.group() : 0, source_row(i * kCopyingThreads + thread));
    const WeightScaleCopier<Cfg> weight_scales(p, task, thread);
    const u32 k_blocks = divide_up(p.k, kStageK<Cfg>), offset = p.few_rows.rows_offset + swizzled(line, piece);
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks; ++k_block, stages.next()) {
        stages.await_posted();
        weight_scales.copy(stages.data + p.few_rows.weight_scales_offset, k_block);
#pragma unroll
        for (u32 i = 0; i < kScales && kIsFp8<Cfg>; ++i) {
            const u32 row = i * kCopyingThreads + thread;
            if (row >= rows) break;
            copy_word_async(stages.data + p.few_rows.row_scales_offset + row * 4,
                            row_scales[i] + k_block * p.x.scales.k_block_stride, true);
        }
        const u32 input = k_block * kStageK<Cfg> + piece * kPieceInputs;
#pragma unroll
        for (u32 i = 0; i < kCopies; ++i) {
            if ((i == 1 || i % 2 == 0) && i && 8 * i >= rows) break;
            sources[i] += kBytes;
#pragma unroll
            for (u32 j = 0; j < kRowLines<Cfg>; ++j) {
                copy_async(stages.data + offset + i * kEightRows<Cfg> + j * kEightLines, sources[i] + j * kLineBytes,
                           input + j * kBlockK<Cfg> < p.k ? 16 : 0);
            }
        }
        barrier_arrive_after_copies(stages.full());
    }
}

template <class Cfg>
EW_DEVICE void copy_rows(const GemmParams& p, Stages stages) {
    for (u32 ready = ~0u;;) {
        stages.await_posted();
        const FewRowsTask task = stages.task();
        if (!task.rows()) break;
        if (p.overlap.awaited && task.row_tile() != ready) {
            await_count(p.overlap.finished + task.row_tile(), p.overlap.awaited);
            ready = task.row_tile();
        }
        copy_tile_rows<Cfg>(p, task, threadIdx.x % kCopyingThreads, stages);
    }
    barrier_arrive(stages.full());
    close_copy_group();
    wait_for_copies<0>();
}

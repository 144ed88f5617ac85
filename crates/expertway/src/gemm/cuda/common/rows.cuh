// Copies of a tile's rows into a stage, by a warpgroup. In each k-block `prepare` may come before the stage is free,
// and `copy` after.
//
// Eight threads serve a line, and each thread every sixteenth. `prepare` gives each of its copies a pointer of its own:
// a copy holds its registers until it has left a queue, so copies that shared them would go one at a time.
#pragma once
#include "gemm/cuda/common/gemm.cuh"

EW_DEVICE u32 copied_line() { return threadIdx.x % kWarpgroupThreads / 8; }
EW_DEVICE u32 copied_piece() { return threadIdx.x % 8; }

template <class Cfg, bool kTransposed = kIsWgrad16<Cfg>>
struct RowCopier {
    static constexpr u32 kLines = Cfg::kTileM / kRowStep;
    // To leave registers for the pointers, the threads of a line hold its rows between them.
    u32 source_rows[divide_up(kLines, 8)];
    const u8* sources[kLines];
    u32 rows, bytes;

    EW_DEVICE RowCopier(const GemmParams& p, const Tile& tile) : rows(tile.rows) {
#pragma unroll
        for (u32 i = 0; i < kLines; i += 8) {
            // The lines that pad a tile to a multiple of `kRowStep` repeat its last row. Their results are never
            // stored.
            const u32 row = tile.first_row + min((i + copied_piece()) * kRowStep + copied_line(), rows - 1);
            source_rows[i / 8] = Cfg::kGathers ? p.x.gather[row] : row;
        }
    }

    EW_DEVICE void prepare(const GemmParams& p, const Extent<Cfg>&, u32 k_block) {
        const u32 offset = k_block * kLineBytes + copied_piece() * 16;
        bytes = offset < p.k * kElementBytes<typename Cfg::Element> ? 16 : 0;
        const u8* column = p.x.data + (bytes ? offset : 0);
        pin_pointer(column);
#pragma unroll
        for (u32 i = 0; i < kLines; ++i) {
            sources[i] = column + u64{__shfl_sync(kAllLanes, source_rows[i / 8], i % 8, 8)} * p.x.stride;
            pin_pointer(sources[i]);
        }
    }

    EW_DEVICE void copy(u32 stage) const {
        const u32 target = stage + kRowsOffset<Cfg> + swizzled(copied_line(), copied_piece());
#pragma unroll
        for (u32 i = 0; i < kLines; ++i) {
            if (i * kRowStep < rows) copy_async(target + i * kRowStep * kLineBytes, sources[i], bytes);
        }
    }
};

// Here an input is a row of `x`, and the tile's rows are its columns.
template <class Cfg>
struct RowCopier<Cfg, true> {
    static constexpr u32 kLines = kBlockK<Cfg> / kRowStep, kBlocks = Cfg::kTileM / kSliceN;
    const u8* column;
    const u8* sources[kLines];
    u32 next_rows[kLines];  // a k-block ahead, so that no k-block waits for its indices
    u32 columns, missing;

    EW_DEVICE RowCopier(const GemmParams& p, const Tile& tile)
        : columns(tile.rows - min(copied_piece() * 8, tile.rows)) {
        column = p.x.data + (columns ? (tile.first_row + copied_piece() * 8) * 2 : 0);
    }

    EW_DEVICE void find_rows(const GemmParams& p, const Extent<Cfg>& extent, u32 k_block) {
#pragma unroll
        for (u32 i = 0; i < kLines; ++i) {
            const u32 line = i * kRowStep + copied_line();
            next_rows[i] = line < extent.missing(k_block) ? 0 : extent.start(k_block) + line - extent.missing(k_block);
            if (line >= extent.missing(k_block) && p.x.gather) next_rows[i] = p.x.gather[next_rows[i]];
        }
    }

    EW_DEVICE void prepare(const GemmParams& p, const Extent<Cfg>& extent, u32 k_block) {
        if (k_block == 0) find_rows(p, extent, 0);
        missing = extent.missing(k_block);
#pragma unroll
        for (u32 i = 0; i < kLines; ++i) sources[i] = column + u64{next_rows[i]} * p.x.stride;
        find_rows(p, extent, k_block + 1);
    }

    // Pieces past the tile's columns are left as they are. Their results are never stored.
    EW_DEVICE void copy(u32 stage) const {
        const u32 target = stage + kRowsOffset<Cfg> + swizzled(copied_line(), copied_piece());
#pragma unroll
        for (u32 i = 0; i < kLines * kBlocks; ++i) {
            const u32 line = i / kBlocks * kRowStep, block = i % kBlocks;
            if (block * kSliceN >= columns) continue;
            copy_async(target + block * kSliceBytes + line * kLineBytes, sources[i / kBlocks] + block * kLineBytes,
                       line + copied_line() < missing ? 0 : 16);
        }
    }
};

// Copies of a tile's rows into a stage, by a warpgroup. `prepare` may come before the stage is free, and `copy` after.
#pragma once
#include "gemm/cuda/gemm.cuh"

// Eight threads to a line, so each thread serves every sixteenth row.
template <class Cfg, bool kAcross = kIsAcross<Cfg>>
struct RowCopier {
    u32 source_row[Cfg::kTileRows / kRowStep];
    u32 rows;

    EW_DEVICE RowCopier(const GemmParams& p, const Tile& tile) : rows(tile.rows) {
#pragma unroll
        for (u32 i = 0; i < Cfg::kTileRows / kRowStep; ++i) {
            // The lines that pad a tile to a whole step repeat its last row. Their results are never stored.
            const u32 row = tile.first_row + min(i * kRowStep + line(), rows - 1);
            source_row[i] = kGathers<Cfg> ? p.token_of_row[row] : row;
        }
    }

    EW_DEVICE void prepare(const GemmParams&, const Extent<Cfg>&, u32) {}

    EW_DEVICE void copy(const GemmParams& p, u32 stage, u32 step) const {
        const u32 piece = threadIdx.x % 8, offset = step * kLineBytes + piece * 16;
        const bool exists = offset < p.inputs * kElementBytes<typename Cfg::Element>;
        const u8* column = p.x + (exists ? offset : 0);
        const u32 target = stage + kRowsOffset<Cfg> + swizzled(line(), piece);
#pragma unroll
        for (u32 i = 0; i < Cfg::kTileRows / kRowStep; ++i) {
            const u8* source = column + static_cast<u64>(source_row[i]) * p.x_row_bytes;
            if (i * kRowStep < rows) copy_async(target + i * kRowStep * kLineBytes, source, exists ? 16 : 0);
        }
    }

    static EW_DEVICE u32 line() { return threadIdx.x % kWarpgroupThreads / 8; }
};

// Here an input is a row of `x`, and the tile's rows are its columns. A warp serves sixteen inputs of a step.
template <class Cfg>
struct RowCopier<Cfg, true> {
    static constexpr u32 kPieces = Cfg::kTileRows / 8, kWarpLines = 16, kAbsent = ~0u;
    const u8* column;
    u32 bytes;
    u32 source_row;  // of the warp's input that has this lane's number

    EW_DEVICE RowCopier(const GemmParams& p, const Tile& tile) : bytes(piece() * 8 < tile.rows ? 16 : 0) {
        column = p.x + (bytes ? (tile.first_row + piece() * 8) * 2 : 0);
    }

    EW_DEVICE void prepare(const GemmParams& p, const Extent<Cfg>& extent, u32 step) {
        const u32 line = first_line() + lane_index() % kWarpLines,
                  row = extent.start(step) + line - extent.missing(step);
        source_row = line < extent.missing(step) ? kAbsent : p.token_of_row ? p.token_of_row[row] : row;
    }

    EW_DEVICE void copy(const GemmParams& p, u32 stage, u32) const {
        const u32 block = stage + kRowsOffset<Cfg> + piece() / 8 * kBlockBytes + first_line() * kLineBytes;
#pragma unroll
        for (u32 i = 0; i < kWarpLines; i += kWarpLanes / kPieces) {
            const u32 line = i + lane_index() / kPieces, row = __shfl_sync(kAllLanes, source_row, line);
            const u8* source = column + static_cast<u64>(row == kAbsent ? 0 : row) * p.x_row_bytes;
            copy_async(block + swizzled(line, piece() % 8), source, row == kAbsent ? 0 : bytes);
        }
    }

    static EW_DEVICE u32 piece() { return threadIdx.x % kPieces; }
    static EW_DEVICE u32 first_line() { return threadIdx.x % kWarpgroupThreads / kWarpLanes * kWarpLines; }
};

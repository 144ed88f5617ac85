// How staged results leave shared memory. A buffer holds `kStagedSteps` times sixteen rows of 64 results.
#pragma once
#include "gemm/cuda/gemm.cuh"

// The padding spreads a matrix's rows over all banks.
constexpr u32 kStagingPitch = kLineBytes + 16;
constexpr u32 kStagedStepBytes = kRowStep * kStagingPitch;
template <class Cfg>
constexpr u32 kStagingBytes = 2 * Cfg::kStagedSteps * kStagedStepBytes;

// Two buffers and a named barrier, all one warpgroup's own.
struct Staging {
    u32 buffers;
    u32 barrier;
};

// Where 64 staged results of each row go: to `out`, from `first_column` on and before `end_column`.
struct Destination {
    Array out;
    u32 first_column;
    u32 end_column;
};

// Stores the first `count` of eight 16-bit values, to an address of any alignment.
EW_DEVICE void store_elements(u16* target, uint4 piece, u32 count) {
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) {
        target[i] = piece.x;
        piece = make_uint4(__funnelshift_r(piece.x, piece.y, 16), __funnelshift_r(piece.y, piece.z, 16),
                           __funnelshift_r(piece.z, piece.w, 16), piece.w >> 16);
    }
}

// Copies a buffer that starts at the tile's row `first`.
template <class Cfg>
EW_DEVICE void flush(const GemmParams& p, const Tile& tile, u32 first, u32 buffer, const Destination& to) {
    const u32 row = threadIdx.x % kWarpgroupThreads / 8, piece = threadIdx.x % 8, column = to.first_column + piece * 8;
    uint4 values[Cfg::kStagedSteps];
#pragma unroll
    for (u32 i = 0; i < Cfg::kStagedSteps; ++i) {
        values[i] = load_shared(buffer + i * kStagedStepBytes + row * kStagingPitch + piece * 16);
    }
#pragma unroll
    for (u32 i = 0; i < Cfg::kStagedSteps; ++i) {
        u16* target = to.out.row<u16>(tile.first_row + first + i * kRowStep + row) + column;
        if (first + i * kRowStep + row >= tile.rows || column >= to.end_column) return;
        if (Cfg::kEpilogue != Epilogue::kPlain || p.out_aligned) {
            *reinterpret_cast<uint4*>(target) = values[i];
        } else {
            store_elements(target, values[i], min(to.end_column - column, 8u));
        }
    }
}

// Where a warp's sixteen staged lines go. Lines from `rows` on, and bytes from `bytes` on, do not exist.
struct LineDestination {
    u8* start;
    u64 row_bytes;
    u32 rows;
    u32 bytes;
};

// A warp copies lines that it has staged itself. Unless they are `aligned`, they are of 16-bit values.
EW_DEVICE void flush_lines(u32 buffer, const LineDestination& to, bool aligned) {
    const u32 row = lane_index() / 8, offset = lane_index() % 8 * 16;
    uint4 values[4];
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) values[i] = load_shared(buffer + (4 * i + row) * kStagingPitch + offset);
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        u8* target = to.start + (4 * i + row) * to.row_bytes + offset;
        if (4 * i + row >= to.rows || offset >= to.bytes) continue;
        if (aligned) {
            *reinterpret_cast<uint4*>(target) = values[i];
        } else {
            store_elements(reinterpret_cast<u16*>(target), values[i], min((to.bytes - offset) / 2, 8u));
        }
    }
}

EW_DEVICE u32 count_between(u32 first, u32 end) { return end - min(first, end); }

// Stores a warp's 16 by 64 values, held in `pairs` as accumulators are, from `to.out`'s row `first_row` on.
EW_DEVICE void store_lines(const u32* pairs, u32 buffer, const Destination& to, u32 first_row, u32 rows, bool aligned) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) store_square(buffer + i * 32, kStagingPitch, pairs + 4 * i);
    u8* start = reinterpret_cast<u8*>(to.out.row<u16>(first_row) + to.first_column);
    flush_lines(buffer, {start, to.out.row_stride * 2, rows, count_between(to.first_column, to.end_column) * 2},
                aligned);
}

// Where block `block` of a tile of weights goes, with no activation.
template <class Cfg>
EW_DEVICE Destination plain_destination(const GemmParams& p, const Array& out, u32 feature_tile, u32 block) {
    const u32 end = Cfg::kEpilogue == Epilogue::kHalves && block == 0 ? p.width : p.outputs;
    return {out, first_output<Cfg>(p, feature_tile, block), end};
}

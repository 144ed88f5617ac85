// How staged results leave shared memory. A buffer holds `kStagedSteps` times sixteen rows of 64 results.
#pragma once
#include "format/fp8.cuh"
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

// Casts 128 results of each row to E4M3, the first 64 from `left` and the rest from `right`. The threads that share
// this take `kRows` rows at a time.
template <class Cfg, class T, u32 kRows>
EW_DEVICE void flush_cast(const GemmParams& p, const Tile& tile, u32 first, u32 left, u32 right, u32 block) {
    constexpr u32 kRounds = Cfg::kStagedSteps * kRowStep / kRows;
    const u32 piece = threadIdx.x % kBlockLanes, column = block * kScaleInputs + piece * 8;
    const u32 own_row = threadIdx.x / kBlockLanes % kRows, source = (piece < 8 ? left : right) + piece % 8 * 16;
    uint4 values[kRounds];
#pragma unroll
    for (u32 i = 0; i < kRounds; ++i) values[i] = load_shared(source + (i * kRows + own_row) * kStagingPitch);
#pragma unroll
    for (u32 i = 0; i < kRounds; ++i) {
        const u32 row = first + i * kRows + own_row;
        const bool exists = row < tile.rows && column < p.width;
        float scale;
        const uint2 cast = cast_piece<T>(exists ? values[i] : uint4{}, p.rule, scale);
        if (exists) *reinterpret_cast<uint2*>(p.out.row<u8>(tile.first_row + row) + column) = cast;
        if (exists && piece == 0) p.out_scales.of_row(tile.first_row + row)[block * p.out_scales.step_stride] = scale;
    }
}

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

EW_DEVICE u32 count_between(u32 first, u32 end) { return end - min(first, end); }

// Stores the first `count` of eight 16-bit values, to an address of any alignment.
EW_DEVICE void store_elements(u16* target, uint4 piece, u32 count) {
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) {
        target[i] = piece.x;
        piece = make_uint4(__funnelshift_r(piece.x, piece.y, 16), __funnelshift_r(piece.y, piece.z, 16),
                           __funnelshift_r(piece.z, piece.w, 16), piece.w >> 16);
    }
}

// A thread's share of staged rows: one piece of every sixteenth row, for each of `kParts` destinations in one array.
template <class Cfg, u32 kParts, bool kAligned>
struct RowFlusher {
    u16* targets[kParts];
    u32 counts[kParts];  // of the piece's results that exist
    u32 rows_left, offset;
    u64 stride;
    using Pieces = uint4[Cfg::kStagedSteps];

    EW_DEVICE RowFlusher(const Tile& tile, const Destination (&to)[kParts]) : stride(to[0].out.row_stride * kRowStep) {
        const u32 row = threadIdx.x % kWarpgroupThreads / 8, piece = threadIdx.x % 8;
        rows_left = count_between(row, tile.rows), offset = row * kStagingPitch + piece * 16;
#pragma unroll
        for (u32 part = 0; part < kParts; ++part) {
            const u32 column = to[part].first_column + piece * 8;
            targets[part] = to[part].out.template row<u16>(tile.first_row + row) + column;
            counts[part] = count_between(column, to[part].end_column);
        }
    }

    EW_DEVICE void read(Pieces& pieces, u32 buffer) const {
#pragma unroll
        for (u32 i = 0; i < Cfg::kStagedSteps; ++i) pieces[i] = load_shared(buffer + offset + i * kStagedStepBytes);
    }

    // Each part's buffers come in order. This one starts at the tile's row `first`.
    EW_DEVICE void write(const Pieces& pieces, u32 first, u32 part) {
#pragma unroll
        for (u32 i = 0; i < Cfg::kStagedSteps; ++i, targets[part] += stride) {
            bool exists = first + i * kRowStep < rows_left && counts[part];
            if constexpr (kAligned) {
                store_piece_if(exists, targets[part], pieces[i]);
            } else if (exists) {
                store_elements(targets[part], pieces[i], min(counts[part], 8u));
            }
        }
    }
};

// Where a warp's sixteen staged lines go. Lines from `rows` on, and bytes from `bytes` on, do not exist.
struct LineDestination {
    u8* start;
    u64 row_bytes;
    u32 rows;
    u32 bytes;
};

// A warp copies lines that it has staged itself, each piece as `arrange(piece)`. Unless they are `kAligned`, they are
// of 16-bit values.
template <bool kAligned, class Arrange>
EW_DEVICE void flush_lines(u32 buffer, const LineDestination& to, const Arrange& arrange) {
    const u32 row = lane_index() / 8, offset = lane_index() % 8 * 16;
    uint4 values[4];
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) values[i] = load_shared(buffer + (4 * i + row) * kStagingPitch + offset);
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        u8* target = to.start + (4 * i + row) * to.row_bytes + offset;
        const bool exists = 4 * i + row < to.rows && offset < to.bytes;
        if constexpr (kAligned) {
            store_piece_if(exists, target, arrange(values[i]));
        } else if (exists) {
            store_elements(reinterpret_cast<u16*>(target), values[i], min((to.bytes - offset) / 2, 8u));
        }
    }
}

// Stores a warp's 16 by 64 values, held in `pairs` as accumulators are, from `to.out`'s row `first_row` on.
template <bool kAligned = true>
EW_DEVICE void store_lines(const u32* pairs, u32 buffer, const Destination& to, u32 first_row, u32 rows) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) store_square(buffer + i * 32, kStagingPitch, pairs + 4 * i);
    u8* start = reinterpret_cast<u8*>(to.out.row<u16>(first_row) + to.first_column);
    const u32 bytes = count_between(to.first_column, to.end_column) * 2;
    flush_lines<kAligned>(buffer, {start, to.out.row_stride * 2, rows, bytes}, [](uint4 piece) { return piece; });
}

// Where block `block` of a tile of weights goes, with no activation.
template <class Cfg>
EW_DEVICE Destination plain_destination(const GemmParams& p, const Array& out, u32 feature_tile, u32 block) {
    const u32 end = Cfg::kEpilogue == Epilogue::kHalves && block == 0 ? p.width : p.outputs;
    return {out, first_output<Cfg>(p, feature_tile, block), end};
}

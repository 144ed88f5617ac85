// How staged results leave shared memory. A buffer holds `kStagedSteps` times sixteen rows of 64 results.
#pragma once
#include "gemm/cuda/common/gemm.cuh"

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

// Whether result rows start and end on 16-byte boundaries. Those at `row_addresses` do.
enum class Target { kAligned, kUnaligned, kScattered };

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

// A thread's share of staged rows is one piece of every sixteenth row.
EW_DEVICE u32 flushed_row() { return threadIdx.x % kWarpgroupThreads / 8; }
EW_DEVICE u32 flushed_piece() { return threadIdx.x % 8; }

template <class Cfg>
EW_DEVICE void read_staged(uint4 (&pieces)[Cfg::kStagedSteps], u32 buffer) {
    const u32 first = buffer + flushed_row() * kStagingPitch + flushed_piece() * 16;
#pragma unroll
    for (u32 i = 0; i < Cfg::kStagedSteps; ++i) pieces[i] = load_shared(first + i * kStagedStepBytes);
}

// Stores those shares, for each of `kParts` destinations in one array.
template <class Cfg, u32 kParts, Target kTarget>
struct RowFlusher {
    u16* targets[kParts];
    u32 counts[kParts];  // of the piece's results that exist
    u32 rows_left;
    u64 stride;

    EW_DEVICE RowFlusher(const GemmParams&, const Tile& tile, const Destination (&to)[kParts])
        : rows_left(count_between(flushed_row(), tile.rows)), stride(to[0].out.row_stride * kRowStep) {
#pragma unroll
        for (u32 part = 0; part < kParts; ++part) {
            const u32 column = to[part].first_column + flushed_piece() * 8;
            targets[part] = to[part].out.template row<u16>(tile.first_row + flushed_row()) + column;
            counts[part] = count_between(column, to[part].end_column);
        }
    }

    // Each part's buffers come in order. This one starts at the tile's row `first`.
    EW_DEVICE void write(const uint4 (&pieces)[Cfg::kStagedSteps], u32 first, u32 part) {
#pragma unroll
        for (u32 i = 0; i < Cfg::kStagedSteps; ++i, targets[part] += stride) {
            bool exists = first + i * kRowStep < rows_left && counts[part];
            if constexpr (kTarget == Target::kAligned) {
                store_piece_if(exists, targets[part], pieces[i]);
            } else if (exists) {
                store_elements(targets[part], pieces[i], min(counts[part], 8u));
            }
        }
    }
};

// To save registers, the eight threads of a row hold their rows' addresses between them.
template <class Cfg, u32 kParts>
struct RowFlusher<Cfg, kParts, Target::kScattered> {
    static constexpr u32 kHeld = divide_up(Cfg::kTileM / kRowStep, 8);
    u64 addresses[kHeld];
    u32 columns[kParts], width;

    EW_DEVICE RowFlusher(const GemmParams& p, const Tile& tile, const Destination (&to)[kParts]) : width(p.n) {
#pragma unroll
        for (u32 i = 0; i < kHeld; ++i) {
            const u32 row = (8 * i + flushed_piece()) * kRowStep + flushed_row();
            addresses[i] = row < tile.rows ? reinterpret_cast<u64>(p.epilogue.row_addresses[tile.first_row + row]) : 0;
        }
#pragma unroll
        for (u32 part = 0; part < kParts; ++part) columns[part] = to[part].first_column + flushed_piece() * 8;
    }

    EW_DEVICE void write(const uint4 (&pieces)[Cfg::kStagedSteps], u32 first, u32 part) const {
#pragma unroll
        for (u32 i = 0; i < Cfg::kStagedSteps; ++i) {
            const u32 step = first / kRowStep + i;
            u16* row = reinterpret_cast<u16*>(__shfl_sync(kAllLanes, addresses[step / 8], step % 8, 8));
            store_piece_if(row && columns[part] < width, row + columns[part], pieces[i]);
        }
    }
};

// Brings the addresses of a tile's rows near, so that its epilogue does not wait for them. A warpgroup calls this.
template <class Cfg>
EW_DEVICE void prefetch_addresses(const GemmParams& p, const Tile& tile) {
    const u32 row = 2 * (threadIdx.x % kWarpgroupThreads);
    if (Cfg::kScatters && p.epilogue.row_addresses && row <= tile.rows) {
        prefetch_to_l1(p.epilogue.row_addresses + tile.first_row + min(row, tile.rows - 1));
    }
}

// Where a warp's sixteen staged lines go. A lane stores a piece of the lines `4 * i + lane / 8`.
struct StridedLines {
    u8* start;
    u64 row_bytes;
    u32 rows;

    EW_DEVICE bool has(u32 i) const { return 4 * i + lane_index() / 8 < rows; }
    EW_DEVICE u8* line(u32 i) const { return start + (4 * i + lane_index() / 8) * row_bytes; }
};

struct ScatteredLines {
    u8* starts[4];

    EW_DEVICE ScatteredLines(u8* const* addresses, u32 rows) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u32 row = 4 * i + lane_index() / 8;
            starts[i] = row < rows ? addresses[row] : nullptr;
        }
    }

    EW_DEVICE bool has(u32 i) const { return starts[i]; }
    EW_DEVICE u8* line(u32 i) const { return starts[i]; }
};

// The rows of `out` from `first_row` on.
template <class T>
EW_DEVICE StridedLines lines_of(const Array& out, u32 first_row, u32 rows) {
    return {reinterpret_cast<u8*>(out.row<T>(first_row)), out.row_stride * sizeof(T), rows};
}

// A warp copies lines that it has staged itself, each piece as `arrange(piece)`, to the bytes of `to` from `first` on
// and before `end`. Unless they are `kAligned`, they are of 16-bit values.
template <bool kAligned, class Lines, class Arrange>
EW_DEVICE void flush_lines(u32 buffer, const Lines& to, u32 first, u32 end, const Arrange& arrange) {
    const u32 row = lane_index() / 8, offset = lane_index() % 8 * 16;
    uint4 values[4];
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) values[i] = load_shared(buffer + (4 * i + row) * kStagingPitch + offset);
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        u8* target = to.line(i) + first + offset;
        const bool exists = to.has(i) && first + offset < end;
        if constexpr (kAligned) {
            store_piece_if(exists, target, arrange(values[i]));
        } else if (exists) {
            store_elements(reinterpret_cast<u16*>(target), values[i], min((end - first - offset) / 2, 8u));
        }
    }
}

// Stores a warp's 16 by 64 values, held in `pairs` as accumulators are, from `first_column` on and before `end_column`.
template <bool kAligned = true, class Lines>
EW_DEVICE void store_lines(const u32* pairs, u32 buffer, const Lines& to, u32 first_column, u32 end_column) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) store_square(buffer + i * 32, kStagingPitch, pairs + 4 * i);
    flush_lines<kAligned>(buffer, to, 2 * first_column, 2 * end_column, [](uint4 piece) { return piece; });
}

// Where block `block` of a tile of weights goes, with no activation.
template <class Cfg>
EW_DEVICE Destination plain_destination(const GemmParams& p, const Array& out, u32 n_tile, u32 block) {
    const u32 end = Cfg::kGating == Gating::kHalves && block == 0 ? p.epilogue.width : p.n;
    return {out, first_output<Cfg>(p, n_tile, block), end};
}

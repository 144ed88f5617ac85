// How a block casts a tile that it holds, by rows and by columns.
#pragma once
#include "quant/cast/history.cuh"
#include "quant/cast/tile.cuh"
#include "numeric/scale.cuh"
#include "groups/schedule.cuh"

struct EW_REPR_C CastParams {
    Matrices x;
    CodedMatrices copies[2];  // by rows, and by columns
    const int* gather;
    TileTable table;  // with no `swizzle_groups`, the rows are one group
    float* partial_magnitudes;
    float* tried_multipliers;  // with a history: what each block cast its tiles with while it measured them, or 0
    HistoryParams history;
    const float* delayed_multiplier;
    u32* delayed_magnitude;
    ScaleRule rule;
    SmallFloat element;
    float inverse_of_largest;
    Blocking blocking;
    u32 measuring;  // whether this launch writes `partial_magnitudes`, one for each block
    u32 source_rows;
    u32 rows;
    u32 columns;
    u32 slabs;       // in a matrix. Tiles go slab by slab, and along rows within one.
    u32 slab_tiles;  // across a slab
    u32 tiles;
};

// A number for each piece of each line. The gaps keep every access free of bank conflicts.
struct alignas(16) PieceTable {
    static constexpr u32 kSecondHalf = 80, kPitch = 148;
    float numbers[kLinePieces][kPitch];

    EW_DEVICE float& at(u32 piece, u32 line) {
        return numbers[piece][line / 8 * 4 + line % 4 + (line & 4) / 4 * kSecondHalf];
    }

    // Those of lines `line` to `line + 3` of the calling thread.
    template <bool kColumns>
    EW_DEVICE float4& own(u32 piece, u32 line) {
        return reinterpret_cast<float4&>(at(piece, 8 * (kColumns ? thread_row_piece() : thread_column_piece()) + line));
    }
};

struct CastMemory {
    PieceTable tables[2];  // each piece's magnitude, and then at a block's first piece its multiplier
    uint2 turned[kTileSide][kLinePieces];
    float of_warp[kTileThreads / kWarpLanes];
};

// The whole block calls this.
EW_DEVICE float greatest_in_block(CastMemory& memory, float magnitude) {
#pragma unroll
    for (u32 distance = 1; distance < kWarpLanes; distance *= 2) {
        magnitude = fmaxf(magnitude, __shfl_xor_sync(kAllLanes, magnitude, distance));
    }
    if (lane_index() == 0) memory.of_warp[threadIdx.x / kWarpLanes] = magnitude;
    __syncthreads();
#pragma unroll
    for (float other : memory.of_warp) magnitude = fmaxf(magnitude, other);
    __syncthreads();
    return magnitude;
}

// A tile's place among the rows and among the columns, where each group is padded to whole tiles.
struct CastTile {
    u32 matrix;
    u32 first_row;
    u32 rows;
    u32 first_column;
    u32 columns;
    u32 row_tile;

    EW_DEVICE CastTile(const CastParams& p, u32 tile) {
        const u32 strip = tile / p.slab_tiles, slab = strip / p.table.entries;
        row_tile = strip - slab * p.table.entries;
        matrix = slab / p.slabs;
        first_column = ((slab - matrix * p.slabs - strip) * p.slab_tiles + tile) * kTileSide;
        columns = min(p.columns - min(first_column, p.columns), kTileSide);
        const SwizzleGroup swizzle =
            p.table.swizzle_groups ? p.table.swizzle_groups[row_tile] : SwizzleGroup{0, 0, p.rows, 0};
        const u32 skipped = (row_tile - swizzle.first_tile) * kTileSide;
        first_row = swizzle.first_row + skipped;
        rows = min(swizzle.rows - min(skipped, swizzle.rows), kTileSide);
    }

    EW_DEVICE TileSpan span(const CastParams& p, bool of_columns) const {
        if (!of_columns) return {matrix, first_row, rows, first_column, columns};
        return {matrix, first_column, columns, row_tile * kTileSide, p.table.swizzle_groups ? kTileSide : rows};
    }
};

// The pieces along a line that share a scale.
EW_DEVICE u32 block_pieces(Blocking blocking) {
    return blocking == Blocking::kMx ? 4 : blocking == Blocking::kNv ? 2 : kLinePieces;
}

template <bool kColumns, DType kType>
EW_DEVICE void measure_pieces(PieceTable& table, const Patch<kType>& patch) {
    const auto of = [&](u32 line) { return patch.template magnitude<kColumns>(line); };
#pragma unroll
    for (u32 i = 0; i < 8; i += 4) {
        table.own<kColumns>(kColumns ? thread_column_piece() : thread_row_piece(), i) =
            make_float4(of(i), of(i + 1), of(i + 2), of(i + 3));
    }
}

// A thread takes one row or one column: it stores the scales of its blocks, and leaves their multipliers in the table.
EW_DEVICE void scale_lines(const CastParams& p, CastMemory& memory, const CastTile& tile, float tensor_multiplier,
                           float tensor_scale) {
    const u32 side = threadIdx.x / kTileSide, line = threadIdx.x % kTileSide, pieces = block_pieces(p.blocking);
    const CodedMatrices& copy = p.copies[side];
    const TileSpan span = tile.span(p, side);
    if (!copy.codes.data || line >= span.lines) return;
    PieceTable& table = memory.tables[side];
    u32 block = span.first_value / 8 >> (__ffs(pieces) - 1);
#pragma unroll 1
    for (u32 first = 0; 8 * first < span.values; first += pieces, ++block) {
        float magnitude = 0.0f, multiplier;
        if (p.blocking == Blocking::kLine) {
#pragma unroll
            for (u32 piece = 0; piece < kLinePieces; ++piece) magnitude = fmaxf(magnitude, table.at(piece, line));
            multiplier = scaling(p.rule, magnitude, copy.scale<float>(span.matrix, span.first_line + line, block));
        } else {
#pragma unroll 1
            for (u32 i = 0; i < pieces; ++i) magnitude = fmaxf(magnitude, table.at(first + i, line));
            u32 code;
            if (p.blocking == Blocking::kMx) {
                code = mx_exponent(magnitude, p.inverse_of_largest);
                multiplier = mx_value(0xfe - code);
            } else {
                code = pack_e4m3(__fmul_rn(magnitude, __fmul_rn(tensor_multiplier, p.inverse_of_largest)), 0.0f);
                const float restoring = __fmul_rn(SmallFloat::e4m3_value(code), tensor_scale);
                multiplier = fminf(1.0f / restoring, p.rule.overflow);
            }
            copy.scale<u8>(span.matrix, span.first_line + line, block) = code;
        }
        table.at(first, line) = multiplier;
    }
}

// Rounds one orientation and stores it. Unless `from_table`, all lines have the one `multiplier`.
template <bool kColumns, DType kType>
EW_DEVICE void write_copy(const CastParams& p, CastMemory& memory, const CastTile& tile, const Patch<kType>& patch,
                          bool from_table, float multiplier) {
    const u32 r = thread_column_piece(), c = thread_row_piece();
    const u32 first_piece = (kColumns ? r : c) & ~(block_pieces(p.blocking) - 1);
    const Matrices& out = p.copies[kColumns].codes;
    // Four lines at a time, because the codes of eight do not fit in registers beside the patch.
#pragma unroll
    for (u32 first = 0; first < 8; first += 4) {
        float4 four = make_float4(multiplier, multiplier, multiplier, multiplier);
        if (from_table) four = memory.tables[kColumns].template own<kColumns>(first_piece, first);
        const float multipliers[4] = {four.x, four.y, four.z, four.w};
        uint2 codes[4];
        p.element.with_rounding([&](auto round_piece) {
#pragma unroll
            for (u32 line = first; line < first + 4; ++line) {
                float values[8];
#pragma unroll
                for (u32 i = 0; i < 8; ++i) {
                    values[i] = __fmul_rn(patch.template at<kColumns>(line, i), multipliers[line % 4]);
                }
                (kColumns ? memory.turned[8 * c + line][r ^ c] : codes[line % 4]) = round_piece(values);
            }
        });
        if constexpr (!kColumns) store_lines(out, p.element.bits, tile.span(p, false), first, codes);
    }
    if constexpr (kColumns) {
        __syncthreads();
        uint2 codes[8];
#pragma unroll
        for (u32 line = 0; line < 8; ++line) codes[line] = memory.turned[8 * r + line][r ^ c];
        store_lines(out, p.element.bits, tile.span(p, true), 0, codes);
    }
}

// Stores each orientation that is wanted. Unless `by_lines`, all values have the one `multiplier`.
template <DType kType>
EW_DEVICE void cast_patch(const CastParams& p, CastMemory& memory, const CastTile& tile, const Patch<kType>& patch,
                          bool by_lines, float multiplier, float tensor_scale) {
    const bool by_rows = p.copies[0].codes.data, by_columns = p.copies[1].codes.data;
    if (by_lines) {
        if (by_rows) measure_pieces<false>(memory.tables[0], patch);
        if (by_columns) measure_pieces<true>(memory.tables[1], patch);
        __syncthreads();
        scale_lines(p, memory, tile, multiplier, tensor_scale);
        __syncthreads();
    }
    if (by_rows) write_copy<false>(p, memory, tile, patch, by_lines, multiplier);
    if (by_columns) write_copy<true>(p, memory, tile, patch, by_lines, multiplier);
    __syncthreads();
}

// A tile of 128 by 128 values in the registers of 256 threads, and how it is read and written.
//
// A piece is eight values that follow one another along a line, which is a row or a column. Thread `16 * r + c` holds
// piece `c` of rows `8 * r` to `8 * r + 7`, and so also piece `r` of columns `8 * c` to `8 * c + 7`.
#pragma once
#include "base/array.cuh"
#include "numeric/small.cuh"

constexpr u32 kTileSide = 128;
constexpr u32 kLinePieces = kTileSide / 8;
constexpr u32 kTileThreads = kLinePieces * kLinePieces;

// How a format is scaled.
enum class EW_REPR_C Blocking : u32 { kWhole, kLine, kSquare, kMx, kNv };

// Matrices with contiguous rows. `data` is null for an operand that was left out.
struct EW_REPR_C Matrices {
    u8* data;
    u64 matrix_bytes;
    u64 row_bytes;
    u32 aligned;  // whether a whole piece can be moved at once

    EW_DEVICE u8* row(u32 matrix, u32 index) const { return data + matrix * matrix_bytes + index * row_bytes; }
};

// One orientation of a cast.
struct EW_REPR_C CodedMatrices {
    Matrices codes;
    void* scales;
    u64 scale_strides[3];  // to the next matrix, block of lines, and block along a line
    float* tensor_scale;

    template <class T>
    EW_DEVICE T& scale(u32 matrix, u32 line_block, u32 block) const {
        const u64 index = matrix * scale_strides[0] + line_block * scale_strides[1] + block * scale_strides[2];
        return static_cast<T*>(scales)[index];
    }
};

// Where a tile lies in one orientation.
struct TileSpan {
    u32 matrix;
    u32 first_line;
    u32 lines;
    u32 first_value;
    u32 values;
};

EW_DEVICE u32 thread_row_piece() { return threadIdx.x % kLinePieces; }
EW_DEVICE u32 thread_column_piece() { return threadIdx.x / kLinePieces; }

// A thread's 8 by 8 values. They stay packed, so that four blocks fit an SM and hide each other's loads.
template <DType kType>
struct Patch {
    static constexpr u32 kValueBytes = kType == DType::kF32 ? 4 : 2, kRowWords = 2 * kValueBytes;
    u32 words[8][kRowWords];

    // Value `i` of the thread's piece of its row, or column, `line`.
    template <bool kColumns>
    EW_DEVICE float at(u32 line, u32 i) const {
        const u32 row = kColumns ? i : line, column = kColumns ? line : i;
        if constexpr (kType == DType::kF32) {
            return __uint_as_float(words[row][column]);
        } else if constexpr (kType == DType::kBF16) {
            return column % 2 ? BF16::high(words[row][column / 2]) : BF16::low(words[row][column / 2]);
        } else {
            return column % 2 ? F16::high(words[row][column / 2]) : F16::low(words[row][column / 2]);
        }
    }

    // NaN is skipped.
    template <bool kColumns>
    EW_DEVICE float magnitude(u32 line) const {
        float most = 0.0f;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) most = fmaxf(most, fabsf(at<kColumns>(line, i)));
        return most;
    }

    EW_DEVICE float magnitude() const {
        float most = 0.0f;
#pragma unroll
        for (u32 line = 0; line < 8; ++line) most = fmaxf(most, magnitude<false>(line));
        return most;
    }

    // What lies outside `span`, or in a row that is not among the `source_rows`, is zeros.
    EW_DEVICE void load(const Matrices& x, u32 source_rows, const int* gather, const TileSpan& span) {
        const u32 first_line = 8 * thread_column_piece(), first_value = 8 * thread_row_piece();
        const u8* start = x.row(span.matrix, 0) + static_cast<u64>(span.first_value + first_value) * kValueBytes;
        u32 sources[8];
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const u32 row = span.first_line + first_line + i;
            sources[i] = first_line + i >= span.lines || first_value >= span.values ? ~0u : gather ? gather[row] : row;
        }
        if (x.aligned && first_value + 8 <= span.values) {
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
#pragma unroll
                for (u32 w = 0; w < kRowWords; w += 4) {
                    const uint4* vectors = reinterpret_cast<const uint4*>(start + sources[i] * x.row_bytes);
                    const uint4 v = sources[i] < source_rows ? vectors[w / 4] : uint4{};
                    words[i][w] = v.x, words[i][w + 1] = v.y, words[i][w + 2] = v.z, words[i][w + 3] = v.w;
                }
            }
            return;
        }
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const u16* halves = reinterpret_cast<const u16*>(start + sources[i] * x.row_bytes);
            const u32 count = sources[i] < source_rows ? min(span.values - first_value, 8u) * kValueBytes / 2 : 0;
#pragma unroll
            for (u32 w = 0; w < kRowWords; ++w) {
                const u32 low = 2 * w < count ? halves[2 * w] : 0, high = 2 * w + 1 < count ? halves[2 * w + 1] : 0;
                words[i][w] = low | high << 16;
            }
        }
    }
};

// Writes the `codes` of piece `c` of the lines from `8 * r + skipped` on. Half a warp writes a line.
template <u32 kLines>
EW_DEVICE void store_lines(const Matrices& out, u32 bits, const TileSpan& span, u32 skipped,
                           const uint2 (&codes)[kLines]) {
    const u32 first_line = 8 * thread_column_piece() + skipped, first_value = 8 * thread_row_piece();
    if (first_value >= span.values) return;
    const u32 bytes = min(span.values - first_value, 8u) * bits / 8;
    u8* target = out.row(span.matrix, span.first_line + first_line) + (span.first_value + first_value) / 8 * bits;
    const auto each_line = [&](auto store) {
#pragma unroll
        for (u32 i = 0; i < kLines; ++i, target += out.row_bytes) {
            if (first_line + i < span.lines) store(codes[i]);
        }
    };
    if (out.aligned && bytes == 8) {
        each_line([&](uint2 piece) { *reinterpret_cast<uint2*>(target) = piece; });
    } else if (out.aligned && bytes == bits) {
        each_line([&](uint2 piece) { *reinterpret_cast<u32*>(target) = piece.x; });
    } else {
        each_line([&](uint2 piece) {
#pragma unroll 1
            for (u32 byte = 0; byte < bytes; ++byte) target[byte] = __byte_perm(piece.x, piece.y, byte);
        });
    }
}

// Casts tiles to 8 or 4 bits, by rows and by columns from one read, and restores the values.
#include "quant/cast/cast.cuh"

// The multiplier of the whole tensor. `scale` becomes what restores it.
EW_DEVICE float scale_tensor(const CastParams& p, CastMemory& memory, float& scale) {
    float multiplier;
    if (p.delayed_multiplier) {
        multiplier = *p.delayed_multiplier;
        scale = 1.0f / multiplier;
    } else {
        float magnitude = 0.0f;
        for (u32 i = threadIdx.x; i < gridDim.x; i += kTileThreads)
            magnitude = fmaxf(magnitude, p.partial_magnitudes[i]);
        magnitude = greatest_in_block(memory, magnitude);
        multiplier = scaling(p.rule, magnitude, scale);
        // The last block has the fewest tiles.
        if (p.history.floats && blockIdx.x == gridDim.x - 1) {
            p.history.record(p.rule, magnitude, multiplier, [&](float own) { return greatest_in_block(memory, own); });
        }
    }
    if (blockIdx.x == 0 && threadIdx.x < 2 && p.copies[threadIdx.x].tensor_scale) {
        *p.copies[threadIdx.x].tensor_scale = scale;
    }
    return multiplier;
}

template <DType kType>
EW_DEVICE void cast_tiles(const CastParams& p) {
    __shared__ CastMemory memory;
    const bool by_lines = p.blocking != Blocking::kWhole && p.blocking != Blocking::kSquare;
    follow_previous_kernel();
    float multiplier = 0.0f, scale = 0.0f, seen = 0.0f;
    if (!p.measuring && (p.partial_magnitudes || p.delayed_multiplier)) multiplier = scale_tensor(p, memory, scale);
    // Both launches give a block the same tiles, so each block has only its own first try to check.
    if (p.history.floats && p.measuring) {
        multiplier = greatest_in_block(memory, p.history.predict(p.rule));
        if (threadIdx.x == 0) p.tried_multipliers[blockIdx.x] = multiplier;
    } else if (p.history.floats && multiplier != 0.0f && multiplier == p.tried_multipliers[blockIdx.x]) {
        return;
    }

#pragma unroll 1
    for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x) {
        const CastTile tile(p, index);
        if (!tile.rows || !tile.columns) continue;
        Patch<kType> patch;
        patch.load(p.x, p.source_rows, p.gather, tile.span(p, false));
        if (p.measuring || p.delayed_magnitude || p.blocking == Blocking::kSquare)
            seen = fmaxf(seen, patch.magnitude());
        // The vote tells the compiler that the warp agrees, which saves registers.
        if (p.measuring && __all_sync(kAllLanes, multiplier == 0.0f)) continue;

        if (p.blocking == Blocking::kSquare) {
            multiplier = scaling(p.rule, greatest_in_block(memory, seen), scale);
            seen = 0.0f;
            if (threadIdx.x < 2 && p.copies[threadIdx.x].codes.data) {
                const TileSpan span = tile.span(p, threadIdx.x);
                p.copies[threadIdx.x].scale<float>(span.matrix, span.first_line / kTileSide,
                                                   span.first_value / kTileSide) = scale;
            }
        }
        cast_patch(p, memory, tile, patch, by_lines, multiplier, scale);
    }

    if (!p.measuring && !p.delayed_magnitude) return;
    seen = greatest_in_block(memory, seen);
    if (threadIdx.x != 0) return;
    if (p.measuring) {
        p.partial_magnitudes[blockIdx.x] = seen;
    } else {
        // Floats that are not negative are ordered as their bits are.
        atomicMax(p.delayed_magnitude, __float_as_uint(seen));
    }
}

struct EW_REPR_C RestoreParams {
    CodedMatrices copy;
    Matrices out;
    SmallFloat element;
    Blocking blocking;
    DType dtype;
    u32 matrices;
    u32 rows;
    u32 columns;
    u32 block_rows;
};

// A thread takes a piece.
EW_DEVICE void restore_values(const RestoreParams& p) {
    const u32 row_pieces = divide_up(p.columns, 8), bits = p.element.bits;
    const u64 items = static_cast<u64>(p.matrices) * p.rows * row_pieces;
    follow_previous_kernel();
    for (u64 item = blockIdx.x * blockDim.x + threadIdx.x; item < items; item += gridDim.x * blockDim.x) {
        const u64 line = item / row_pieces;
        const u32 piece = item - line * row_pieces, matrix = line / p.rows,
                  row = line - static_cast<u64>(matrix) * p.rows;
        const u32 count = min(p.columns - 8 * piece, 8u), block = piece / block_pieces(p.blocking);
        float scale = 1.0f;
        if (p.blocking == Blocking::kMx || p.blocking == Blocking::kNv) {
            const u32 code = p.copy.scale<u8>(matrix, row, block);
            scale = p.blocking == Blocking::kMx ? mx_value(code) : SmallFloat::e4m3_value(code);
        } else if (p.blocking != Blocking::kWhole) {
            scale = p.copy.scale<float>(matrix, row / p.block_rows, block);
        }
        const float tensor_scale = p.copy.tensor_scale ? *p.copy.tensor_scale : 1.0f;
        const u8* codes = p.copy.codes.row(matrix, row) + piece * bits;
        float values[8];
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const u32 code = i < count ? codes[i * bits / 8] >> i * bits % 8 : 0;
            values[i] = __fmul_rn(__fmul_rn(p.element.value(code), scale), tensor_scale);
        }

        u8* out = p.out.row(matrix, row);
        if (p.dtype == DType::kF32) {
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                if (i < count) reinterpret_cast<float*>(out)[8 * piece + i] = values[i];
            }
            continue;
        }
        const uint4 packed = p.dtype == DType::kBF16 ? pack_piece<BF16>(values) : pack_piece<F16>(values);
        if (p.out.aligned && count == 8) {
            reinterpret_cast<uint4*>(out)[piece] = packed;
            continue;
        }
        const u32 pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            if (i < count) reinterpret_cast<u16*>(out)[8 * piece + i] = pairs[i / 2] >> i % 2 * 16;
        }
    }
}

// Gives rows the type and order that a GEMM reads. It casts 16-bit rows to FP8, restores FP8 rows to 16 bits, or only
// reorders them. Rows in the order of `interleave.cuh` are padded with zeros to a multiple of 32 inputs.
#include "gemm/cuda/common/interleave.cuh"
#include "gemm/cuda/common/params.cuh"
#include "groups/used_rows.cuh"
#include "ptx/e4m3.cuh"

struct EW_REPR_C RowCastParams {
    Array x;
    Array out;
    ScaleArray scales;  // written for 16-bit rows, and otherwise read
    UsedRows used;
    u32 rows;
    u32 inputs;
    u32 interleaves;
    u32 starts_early;  // whether the previous kernel leaves its operands alone
};

// A lane's two pieces of eight inputs, which lie 16 apart. The row is `kNoRow` for a lane past the last.
struct LanePieces {
    static constexpr u32 kNoRow = ~0u;
    const RowCastParams& p;
    u32 row, input;

    EW_DEVICE bool exists(u32 piece) const { return row != kNoRow && input + 16 * piece < p.inputs; }

    template <class Piece, class Element>
    EW_DEVICE Piece load(u32 piece) const {
        return exists(piece) ? __ldcg(reinterpret_cast<const Piece*>(p.x.row<Element>(row) + input + 16 * piece))
                             : Piece{};
    }

    template <class Element, class Piece>
    EW_DEVICE void store(u32 piece, Piece value) const {
        if (exists(piece)) *reinterpret_cast<Piece*>(p.out.row<Element>(row) + input + 16 * piece) = value;
    }
};

template <class T>
EW_DEVICE uint4 restore_piece(uint2 codes, float scale) {
    float values[8];
    unpack_piece<F16>(make_uint4(widen_e4m3<F16>(codes.x), widen_e4m3<F16>(codes.x >> 16), widen_e4m3<F16>(codes.y),
                                 widen_e4m3<F16>(codes.y >> 16)),
                      values);
#pragma unroll
    for (float& value : values) value *= scale;
    return pack_piece<T>(values);
}

EW_DEVICE void restore_block(const RowCastParams& p, const LanePieces& own, u32 block) {
    if (!own.exists(0)) return;
    const float scale =
        __ldcg(p.scales.of_row(p.used.padded_group(own.row), own.row) + block * p.scales.k_block_stride);
    const uint2 codes[2] = {own.load<uint2, u8>(0), own.load<uint2, u8>(1)};
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
        own.store<u16>(i, p.out.dtype == DType::kBF16 ? restore_piece<BF16>(codes[i], scale)
                                                      : restore_piece<F16>(codes[i], scale));
    }
}

// The lane's codes, interleaved.
EW_DEVICE uint4 codes_of(const RowCastParams& p, const LanePieces& own, u32 block) {
    if (p.x.dtype == DType::kF8E4M3) {
        const uint2 early = own.load<uint2, u8>(0), late = own.load<uint2, u8>(1);
        return make_uint4(__byte_perm(early.x, late.x, 0x5140), __byte_perm(early.x, late.x, 0x7362),
                          __byte_perm(early.y, late.y, 0x5140), __byte_perm(early.y, late.y, 0x7362));
    }
    const uint4 early = own.load<uint4, u16>(0), late = own.load<uint4, u16>(1);
    float scale;
    const uint4 codes = p.x.dtype == DType::kBF16 ? cast_interleaved<BF16>(early, late, deep_ep_rule(false), scale)
                                                  : cast_interleaved<F16>(early, late, deep_ep_rule(false), scale);
    if (own.exists(0) && lane_index() % 8 == 0) p.scales.of_row(own.row)[block * p.scales.k_block_stride] = scale;
    return codes;
}

// Eight lanes take a block of a row.
EW_DEVICE void cast_used_rows(const RowCastParams& p) {
    p.starts_early ? start_next_kernel() : follow_previous_kernel();
    const u32 blocks = divide_up(p.inputs, 128);
    const u64 items = u64{p.used.size(p.rows)} * blocks, step = u64{gridDim.x} * blockDim.x / 8;
    for (u64 item = (u64{blockIdx.x} * blockDim.x + threadIdx.x) / 8; item - lane_index() / 8 < items; item += step) {
        const u32 index = items >> 32 ? item / blocks : static_cast<u32>(item) / blocks;
        const u32 block = item - u64{index} * blocks;
        const LanePieces own = {p, item < items ? p.used.row(index) : LanePieces::kNoRow,
                                block * 128 + interleaved_input()};
        if (p.out.dtype != DType::kF8E4M3) {
            restore_block(p, own, block);
            continue;
        }
        const uint4 codes = codes_of(p, own, block);
        if (item < items)
            store_block(p.out.row<u8>(own.row) + block * 128, p.inputs - block * 128, codes, p.interleaves);
    }
    if (blockIdx.x == 0) follow_previous_kernel();
}

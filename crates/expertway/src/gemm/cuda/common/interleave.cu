// Puts rows in the order of `interleave.cuh`, padded with zeros to a multiple of 32 inputs. It casts 16-bit ones.
#include "gemm/cuda/common/interleave.cuh"
#include "gemm/cuda/common/params.cuh"

struct EW_REPR_C InterleaveParams {
    Array x;
    Array out;
    ScaleArray scales;  // written for 16-bit rows
    u32 rows;
    u32 inputs;
};

template <class Piece, class Element>
EW_DEVICE Piece load_piece(const InterleaveParams& p, u32 row, u32 input) {
    return row < p.rows && input < p.inputs ? *reinterpret_cast<const Piece*>(p.x.row<Element>(row) + input) : Piece{};
}

// Eight lanes take a block of a row.
EW_DEVICE void interleave_rows(const InterleaveParams& p) {
    follow_previous_kernel();
    const u32 blocks = divide_up(p.inputs, 128);
    const u64 items = u64{p.rows} * blocks, step = u64{gridDim.x} * blockDim.x / 8;
    for (u64 item = (u64{blockIdx.x} * blockDim.x + threadIdx.x) / 8; item - lane_index() / 8 < items; item += step) {
        const u32 row = items >> 32 ? item / blocks : static_cast<u32>(item) / blocks, block = item - u64{row} * blocks;
        const u32 input = block * 128 + interleaved_input();
        uint4 codes;
        if (p.x.dtype == DType::kF8E4M3) {
            const uint2 early = load_piece<uint2, u8>(p, row, input), late = load_piece<uint2, u8>(p, row, input + 16);
            codes = make_uint4(__byte_perm(early.x, late.x, 0x5140), __byte_perm(early.x, late.x, 0x7362),
                               __byte_perm(early.y, late.y, 0x5140), __byte_perm(early.y, late.y, 0x7362));
        } else {
            const uint4 early = load_piece<uint4, u16>(p, row, input),
                        late = load_piece<uint4, u16>(p, row, input + 16);
            float scale;
            codes = p.x.dtype == DType::kBF16 ? cast_interleaved<BF16>(early, late, deep_ep_rule(false), scale)
                                              : cast_interleaved<F16>(early, late, deep_ep_rule(false), scale);
            if (row < p.rows && lane_index() % 8 == 0) p.scales.of_row(row)[block * p.scales.k_block_stride] = scale;
        }
        const u32 place = block * 128 + lane_index() % 8 * 16;
        if (row < p.rows && place / 32 * 32 < p.inputs) *reinterpret_cast<uint4*>(p.out.row<u8>(row) + place) = codes;
    }
}

// Decodes a range of the inputs of low-bit matrices, one value to a thread.
#include "quant/packed/codes.cuh"

struct EW_REPR_C DequantizeParams {
    const u8* codes;
    u64 group_stride;
    u64 rows;  // of `out`: matrices times outputs
    PackedParams packed;
    Array out;
    u32 outputs;
    u32 first_input;
    u32 count;
};

// `place` counts the inputs in their stored order. This knows three kinds of weight: 6-bit floats with a scale for each
// output, 4-bit floats with E8M0 scales, and 4-bit integers in groups.
EW_DEVICE float weight_at(const DequantizeParams& p, u32 matrix, u32 output, u32 place) {
    const PackedParams& packed = p.packed;
    const u32 k_block = place / kPackedK, eighth = place / 8 % 8, odd = place % 2, words = packed.bits / 2;
    const u64 line = (u64{output / kStripOutputs} * packed.k_blocks + k_block) * kStripOutputs + output % kStripOutputs;
    const u32* own =
        reinterpret_cast<const u32*>(p.codes + matrix * p.group_stride) + (4 * line + place / 2 % 4) * words;
    const Minifloat<BF16> small(packed.bits, max(packed.exponent_bits, 1u));
    if (packed.bits == 6) {
        const u32 word = eighth < 6 ? own[eighth / 2] : fourth_word(own[0], own[1], own[2]);
        return BF16::low(small.pair(word >> 8 * (eighth % 2 + 2 * odd), false)) * packed.scales.real(matrix, output);
    }
    const u32 code = own[eighth / 4] >> 4 * (eighth % 4 + 4 * odd) & 15;
    const u64 scale_row = packed.exponent_bits ? k_block : place / kMinGroupSize / packed.group_halves;
    u8* scales = const_cast<u8*>(packed.scales_of(matrix)) + scale_row * packed.scale_row_bytes;
    if (packed.exponent_bits) {
        return BF16::low(small.pair(code << 4, false)) * BF16::low(e8m0_pair(scales[2 * output + eighth / 4], false));
    }
    const auto real = [&](u64 offset) { return Array{scales + offset, 0, packed.scales.dtype}.real(0, output); };
    const float zero = packed.zeros == Zeros::kSymmetric ? 8.0f : real(packed.zeros_offset);
    return packed.zeros == Zeros::kFloat ? fmaf(code - 8.0f, real(0), zero) : (code - zero) * real(0);
}

// A warp takes a row.
EW_DEVICE void dequantize_weights(const DequantizeParams& p) {
    follow_previous_kernel();
    const u32 warps = blockDim.x / kWarpLanes;
    for (u64 row = blockIdx.x * warps + warp_index(); row < p.rows; row += gridDim.x * warps) {
        const u32 matrix = row / p.outputs, output = row % p.outputs;
#pragma unroll 2
        for (u32 i = lane_index(); i < p.count; i += kWarpLanes) {
            const u32 input = p.first_input + i;
            const u32 place = p.packed.positions_offset ? p.packed.positions_of(matrix)[input] : input;
            const float value = weight_at(p, matrix, output, min(place, p.packed.k_blocks * kPackedK - 1));
            if (p.out.dtype == DType::kF32) {
                p.out.row<float>(row)[i] = value;
            } else {
                p.out.row<u16>(row)[i] = p.out.dtype == DType::kBF16 ? BF16::pack(value, 0.0f) : F16::pack(value, 0.0f);
            }
        }
    }
}

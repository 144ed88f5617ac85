// Decodes a range of the inputs of low-bit matrices, one value to a thread.
#include "numeric/scale.cuh"
#include "numeric/small.cuh"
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

// `place` counts the inputs in their stored order.
EW_DEVICE float weight_at(const DequantizeParams& p, u32 matrix, u32 output, u32 place) {
    const PackedParams& packed = p.packed;
    const u32 bits = packed.bits, shift = code_shift(bits, place / 8 % 8, place % 2);
    const u64 line =
        (u64{output / kStripOutputs} * packed.k_blocks + place / kPackedK) * kStripOutputs + output % kStripOutputs;
    const u32* own =
        reinterpret_cast<const u32*>(p.codes + matrix * p.group_stride) + (4 * line + place / 2 % 4) * (bits / 2);
    const u32 word = bits == 6 && shift / 32 == 3 ? fourth_word(own[0], own[1], own[2]) : own[shift / 32];
    const u32 code = word >> shift % 32 & (1 << bits) - 1;

    const u8* source = packed.scales_of(matrix) + packed.scale_offset(output, place);
    const u32 stored = load_bits(source, packed.scale_bytes());
    const float scale = packed.scales.dtype == DType::kU8 ? mx_value(stored)
                        : packed.has_byte_scales()
                            ? SmallFloat::e4m3_value(stored) * packed.output_scales.real(matrix, output)
                            : packed.widen(stored);
    if (packed.exponent_bits && bits == 8) return SmallFloat::e4m3_value(code) * scale;
    if (packed.exponent_bits)
        return BF16::low(Minifloat<BF16>(bits, packed.exponent_bits).pair(code << 8 - bits, false)) * scale;
    const float middle = 1 << bits - 1;
    if (packed.zeros == Zeros::kSymmetric) return (code - middle) * scale;
    const float zero = packed.widen(load_bits(source + packed.zeros_offset, packed.scale_bytes()));
    return packed.zeros == Zeros::kFloat ? fmaf(code - middle, scale, zero) : (code - zero) * scale;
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
                p.out.row<u16>(row)[i] = narrow_float(value, p.out.dtype);
            }
        }
    }
}

// Decodes a range of the inputs of low-bit matrices. A thread takes eight inputs of a strip of outputs.
#include "numeric/scale.cuh"
#include "numeric/small.cuh"
#include "quant/packed/codes.cuh"

struct EW_REPR_C DequantizeParams {
    const u8* codes;
    u64 group_stride;
    PackedParams packed;
    Array out;
    u32 matrices;
    u32 outputs;
    u32 first_input;
    u32 pieces;  // of eight values, in a row of `out`
};

// Writes the `kCount` values that one output stores from `place` on, which is a multiple of that count.
template <u32 kBits, u32 kCount>
EW_DEVICE void decode(const DequantizeParams& p, u32 matrix, u32 output, u32 place, float* values) {
    const PackedParams& packed = p.packed;
    const u64 line =
        (u64{output / kStripOutputs} * packed.k_blocks + place / kPackedK) * kStripOutputs + output % kStripOutputs;
    const u32* words = reinterpret_cast<const u32*>(p.codes + matrix * p.group_stride) + 4 * line * (kBits / 2);
    u32 codes[kCount];
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
        const u32 within = kCount == 1 ? place % 8 : i, shift = code_shift(kBits, place / 8 % 8, within % 2);
        const u32 *own = words + within / 2 * (kBits / 2), index = code_shift(kBits, place / 8 % 8, 0) / 32;
        const u32 word = kBits == 6 && index == 3 ? fourth_word(own[0], own[1], own[2]) : own[index];
        codes[i] = word >> shift % 32 & (1 << kBits) - 1;
    }
    const auto each = [&](const auto& value_of) {
#pragma unroll
        for (u32 i = 0; i < kCount; ++i) values[i] = value_of(codes[i]);
    };

    const u8* source = packed.scales_of(matrix) + packed.scale_offset(output, place);
    const u32 stored = load_bits(source, packed.scale_bytes());
    const float scale = packed.scales.dtype == DType::kU8 ? mx_value(stored)
                        : packed.has_byte_scales()
                            ? SmallFloat::e4m3_value(stored) * packed.output_scales.real(matrix, output)
                            : packed.widen(stored);
    if (packed.exponent_bits && kBits == 8) return each([&](u32 code) { return SmallFloat::e4m3_value(code) * scale; });
    if (packed.exponent_bits) {
        const Minifloat<BF16> minifloat(kBits, packed.exponent_bits);
        return each([&](u32 code) { return BF16::low(minifloat.pair(code << 8 - kBits, false)) * scale; });
    }
    const bool has_zeros = packed.zeros != Zeros::kSymmetric, adds_zero = packed.zeros == Zeros::kFloat;
    const float zero = has_zeros ? packed.widen(load_bits(source + packed.zeros_offset, packed.scale_bytes())) : 0.0f;
    const float middle = has_zeros && !adds_zero ? zero : 1 << kBits - 1, added = adds_zero ? zero : -0.0f;
    each([&](u32 code) { return fmaf(code - middle, scale, added); });
}

template <u32 kBits>
EW_DEVICE void decode_strips(const DequantizeParams& p) {
    const u32 strips = divide_up(p.outputs, kStripOutputs), last_place = p.packed.k_blocks * kPackedK - 1;
    const u64 items = u64{p.matrices} * strips * p.pieces;
    for (u64 item = blockIdx.x * blockDim.x + threadIdx.x; item < items; item += gridDim.x * blockDim.x) {
        const u64 strip = item / p.pieces;
        const u32 piece = item - strip * p.pieces, matrix = strip / strips, input = p.first_input + 8 * piece;
        const u32 first_output = (strip - u64{matrix} * strips) * kStripOutputs;
        const auto store = [&](u32 output, const float (&v)[8]) {
            if (output >= p.outputs) return;
            const u64 row = u64{matrix} * p.outputs + output;
            if (p.out.dtype == DType::kF32) {
                float4* target = reinterpret_cast<float4*>(p.out.row<float>(row)) + 2 * piece;
                target[0] = {v[0], v[1], v[2], v[3]}, target[1] = {v[4], v[5], v[6], v[7]};
            } else {
                reinterpret_cast<uint4*>(p.out.row<u16>(row))[piece] =
                    p.out.dtype == DType::kBF16 ? pack_piece<BF16>(v) : pack_piece<F16>(v);
            }
        };
        float values[8];
        if (!p.packed.positions_offset) {
#pragma unroll 1
            for (u32 i = 0; i < kStripOutputs; ++i) {
                decode<kBits, 8>(p, matrix, first_output + i, input, values);
                store(first_output + i, values);
            }
            continue;
        }
#pragma unroll 1
        for (u32 output = first_output; output < first_output + kStripOutputs; ++output) {
#pragma unroll
            for (u32 i = 0; i < 8; ++i)
                decode<kBits, 1>(p, matrix, output, min(p.packed.positions_of(matrix)[input + i], last_place),
                                 values + i);
            store(output, values);
        }
    }
}

EW_DEVICE void dequantize_weights(const DequantizeParams& p) {
    follow_previous_kernel();
    p.packed.bits == 4 ? decode_strips<4>(p) : p.packed.bits == 6 ? decode_strips<6>(p) : decode_strips<8>(p);
}

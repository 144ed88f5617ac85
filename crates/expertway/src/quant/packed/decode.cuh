// How low-bit codes become pairs of 16-bit floats. `layout.rs` says where they lie.
#pragma once
#include "base/array.cuh"
#include "ptx/pairs.cuh"

constexpr u32 kStripOutputs = 8;
constexpr u32 kPackedStep = 64;
constexpr u32 kGroupStep = 32;

enum class Zeros : u32 { kSymmetric, kInteger, kFloat };

// What a kernel needs besides the codes.
struct PackedParams {
    Array scales;          // a row for each matrix. MXFP4's are bytes.
    u64 zeros_offset;      // in bytes from the scales, as is the next
    u64 positions_offset;  // 0 unless the inputs are reordered
    u32 scale_row_bytes;
    u32 group_steps;  // of `kGroupStep` inputs
    u32 padded_outputs;
    u32 steps;
    u32 bits;
    u32 exponent_bits;  // 0 for int4
    Zeros zeros;

    EW_DEVICE u32 scale_bytes() const { return scales.dtype == DType::kF32 ? 4 : scales.dtype == DType::kU8 ? 1 : 2; }
    EW_DEVICE const u8* scales_of(u32 matrix) const { return scales.row<u8>(u64{matrix} * scale_bytes()); }
    EW_DEVICE const u32* positions_of(u32 matrix) const {
        return reinterpret_cast<const u32*>(scales_of(matrix) + positions_offset);
    }
};

template <class T>
constexpr u32 kMantissaBits = T::kIsBF16 ? 7 : 10;
template <class T>
constexpr u32 kExponentBias = T::kIsBF16 ? 127 : 15;
constexpr u32 kBothHalves = 0x10001;

template <class T>
EW_DEVICE constexpr u32 power_pair(u32 exponent) {
    return (kExponentBias<T> + exponent << kMantissaBits<T>)*kBothHalves;
}

// The last place of this number is worth 1, so a small integer can be put in its low bits.
template <class T>
constexpr u32 kCarrier = power_pair<T>(kMantissaBits<T>);

// What `int4_pair` takes for the whole numbers `zeros`.
template <class T>
EW_DEVICE u32 int4_offset(u32 zeros) {
    return fma_pairs<T>(zeros, power_pair<T>(0) | 0x80008000, kCarrier<T> | 0x80008000);
}

// Nibbles `index` and `index + 4` of `word`, less their zero.
template <class T>
EW_DEVICE u32 int4_pair(u32 word, u32 index, u32 offset) {
    return fma_pairs<T>(mask_and_set(word >> 4 * index, 15 * kBothHalves, kCarrier<T>), power_pair<T>(0), offset);
}

// Returns the offset for a pair of stored `zeros`. Integer ones become part of it, and float ones stay.
template <class T>
EW_DEVICE u32 take_integer_zeros(const PackedParams& packed, u32& zeros) {
    const u32 integer = packed.zeros == Zeros::kInteger ? ~0u : 0, taken = zeros & integer;
    zeros &= ~integer;
    return int4_offset<T>(taken | power_pair<T>(3) & ~integer);
}

// A scale or zero of another type than `T`, in the low bits of `word`.
template <class T>
EW_DEVICE float mixed_scale(const PackedParams& packed, u32 word) {
    return packed.scales.dtype == DType::kF32 ? __uint_as_float(word) : T::kIsBF16 ? F16::low(word) : BF16::low(word);
}

// The weights that nibbles `index` and `index + 4` of `word` stand for, by FP32 arithmetic.
template <class T>
EW_DEVICE u32 mixed_pair(const PackedParams& packed, u32 word, u32 index, float scale, float zero) {
    const bool integer = packed.zeros == Zeros::kInteger;
    const float carried_zero = BF16::low(kCarrier<BF16>) + (integer ? zero : 8.0f);
    const u32 carried = mask_and_set(word >> 4 * index, 15 * kBothHalves, kCarrier<BF16>);
    const auto value = [&](float code) { return fmaf(code - carried_zero, scale, integer ? 0.0f : zero); };
    return T::pack(value(BF16::low(carried)), value(BF16::high(carried)));
}

template <class T>
EW_DEVICE u32 from_bf16(u32 pair) {
    return T::kIsBF16 ? pair : T::pack(BF16::low(pair), BF16::high(pair));
}

// Floats that lie in the high bits of their bytes. Moved into a `T`'s fields they are too small by a power of two,
// subnormals included.
template <class T>
struct Minifloat {
    u32 shifter, mask, factor;

    EW_DEVICE Minifloat(u32 bits, u32 exponent_bits)
        : shifter(1 << (kMantissaBits<T> + exponent_bits - 7)),
          mask((0x8000 | (0x80 - (0x100 >> bits)) * shifter) * kBothHalves),
          factor(power_pair<T>(kExponentBias<T> + 1 - (1 << (exponent_bits - 1)))) {}

    // Bytes 0 and 2 of `word`, or the `odd` ones, not yet multiplied by `factor`.
    EW_DEVICE u32 fields(u32 word, bool odd) const { return widen_signed_bytes(word, odd) * shifter & mask; }
    EW_DEVICE u32 pair(u32 word, bool odd) const { return multiply_pairs<T>(fields(word, odd), factor); }
};

// The word of FP6 codes that is spread over the low bits of the three stored ones.
EW_DEVICE u32 fourth_fp6_word(u32 first, u32 second, u32 third) {
    const auto merge = [](u32 high, u32 low, u32 mask) { return high & mask | low & ~mask; };
    return merge(merge(first << 6, second << 4, 0xc0c0c0c0), third << 2, 0xf0f0f0f0);
}

// The low or the `high` byte of each half, as the exponent of a BF16.
EW_DEVICE u32 exponent_pair(u32 bytes, bool high) { return (high ? bytes >> 1 : bytes << 7) & 0x7f807f80; }

// The same bytes' values as E8M0.
EW_DEVICE u32 e8m0_pair(u32 bytes, bool high) {
    const u32 powers = __vmaxu2(exponent_pair(bytes, high), 0x00400040);
    // This makes infinity NaN.
    return fma_pairs<BF16>(powers, 0, powers);
}

// The parameters of packed weights, and the bit moves that several decoders share. `layout.rs` says where codes lie.
#pragma once
#include "base/array.cuh"
#include "ptx/pairs.cuh"

constexpr u32 kStripOutputs = 8;
constexpr u32 kPackedK = 64;
constexpr u32 kMinGroupSize = kPackedK / 2;

enum class Zeros : u32 { kSymmetric, kInteger, kFloat };

// What a kernel needs besides the codes.
struct EW_REPR_C PackedParams {
    Array scales;          // a row for each matrix. E8M0 scales are `kU8`.
    Array output_scales;   // what multiplies a whole output, if anything does
    u64 zeros_offset;      // in bytes from the scales, as is the next
    u64 positions_offset;  // 0 unless the inputs are reordered
    u32 scale_row_bytes;
    u32 group_halves;  // the half k-blocks of a group
    u32 padded_outputs;
    u32 k_blocks;
    u32 bits;
    u32 exponent_bits;  // 0 for integers
    Zeros zeros;

    EW_DEVICE u32 scale_bytes() const { return scales.dtype == DType::kF32 ? 4 : has_byte_scales() ? 1 : 2; }
    EW_DEVICE bool has_byte_scales() const { return scales.dtype >= DType::kU8; }
    // The float scale or zero in the low bits of `word`.
    EW_DEVICE float widen(u32 word) const { return widen_float(word, scales.dtype); }
    EW_DEVICE const u8* scales_of(u32 matrix) const { return scales.row<u8>(u64{matrix} * scale_bytes()); }
    // Where the bits of an output's scale lie, from `scales_of`. `place` counts the inputs in their stored order.
    EW_DEVICE u64 scale_offset(u32 output, u32 place) const {
        if (!has_byte_scales())
            return u64{place / kMinGroupSize / group_halves} * scale_row_bytes + output * scale_bytes();
        const u32 bytes = scales.dtype == DType::kU8 ? 2 : 4;
        return u64{place / kPackedK} * scale_row_bytes + output * bytes + place % kPackedK * bytes / kPackedK;
    }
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

// Where a lane's words hold one of its codes, in bits. Of 6-bit codes, this counts the word that is not stored.
EW_DEVICE u32 code_shift(u32 bits, u32 eighth, u32 odd) {
    if (bits == 4) return 32 * (eighth / 4) + 4 * (eighth % 4 + 4 * odd);
    return 32 * (eighth / 2) + (bits == 6 ? 8 * (eighth % 2 + 2 * odd) + 2 : 8 * (eighth % 2 * 2 + odd));
}

// The word of 6-bit codes that is spread over the low bits of the three stored ones.
EW_DEVICE u32 fourth_word(u32 first, u32 second, u32 third) {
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

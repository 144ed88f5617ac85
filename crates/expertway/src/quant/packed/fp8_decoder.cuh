// What the sm90 GEMM needs of a 4-bit format to multiply it by FP8 rows. A k-block is then two packed ones, or four
// slices of 32 inputs. A lane has one word of each slice, whose even nibbles become its first four FP8 codes, and the
// odd ones its last four. `gemm/cuda/common/interleave.cuh` puts the rows in that order.
#pragma once
#include "ptx/e4m3.cuh"
#include "quant/packed/decoder.cuh"

constexpr u32 kEachByte = 0x01010101, kSigns = 0x80 * kEachByte;

// A decoder defines:
//
// - `load_group(packed, address, half_bytes, slice)`: what an output's words share in `kGroupSlices` slices. `address`
//   is that of its staged scales, of which a packed k-block's take `half_bytes`.
// - `decode_word(codes, word, group, slice)`.
// - With `kPerGroup`, `scale(packed, address)`, which multiplies a k-block's sums, and `group_of_zero(packed, bits)`,
//   which makes from a stored zero what `load_group` gives. Byte scales are their own group.
//
// Byte scales are instead folded into the codes, if they all lie from `kLeastScale` to `kGreatestScale`. Otherwise each
// group is multiplied alone. `decode_alone(codes, word, scale, group)` then gives the codes of one `group` of a slice,
// and zeros for any other. It returns what multiplies their sums.
struct Fp8DecoderBase : DecoderBase {
    using Weight = E4M3;
    static constexpr u32 kBits = 4;
};

// Has one of `kSigns` set if any of these four byte scales cannot be folded.
template <class Decoder>
EW_DEVICE u32 outside_folding(u32 scales) {
    return scales - Decoder::kLeastScale * kEachByte | Decoder::kGreatestScale * kEachByte - scales;
}

// What the sm90 GEMM needs of a 4-bit format to multiply it by FP8 rows. A k-block is then two packed ones, or four
// slices of 32 inputs. A lane has one word of each slice, whose even nibbles become its first four FP8 codes, and the
// odd ones its last four. `gemm/cuda/common/interleave.cuh` puts the rows in that order.
#pragma once
#include "ptx/e4m3.cuh"
#include "quant/packed/decoder.cuh"

constexpr u32 kEachByte = 0x01010101, kSigns = 0x80 * kEachByte;

// A decoder defines:
//
// - `group(packed, address, half_bytes, part)`: what the two words of an output share in one packed k-block, the first
//   or the second `part`. `address` is that of the output's staged scales, whose parts take `half_bytes` each.
// - `decode_word(codes, word, group, half)`, for one `half` of that packed k-block.
// - With `kPerGroup`, `scale(packed, address)`, which multiplies a k-block's sums.
//
// Byte scales are instead folded into the codes, if they all lie from `kLeastScale` to `kGreatestScale`. Otherwise each
// group is multiplied alone. `decode_alone(codes, word, group)` then gives the codes of one `group` of a slice, and
// zeros for any other. `byte_scale(byte)` multiplies their sums.
struct Fp8DecoderBase : DecoderBase {
    using Weight = E4M3;
    static constexpr u32 kBits = 4;
};

// The E2M1 codes of MXFP4 and NVFP4, as BF16.
#pragma once
#include "quant/packed/codes.cuh"

// Two pairs, from the low and the high codes of bytes 0 and 2 of `word`, or of the `odd` ones. `factor` multiplies
// them, and must include that of their `Minifloat`.
EW_DEVICE void decode_e2m1(u32 (&pairs)[2], u32 word, bool odd, u32 factor) {
    // This has the fields of the high codes in place, and those of the low ones four bits further down.
    const u32 both = odd ? select_bits(0x88008800, word, word >> 6) : select_bits(0x88008800, word << 8, word << 2);
#pragma unroll
    for (u32 i = 0; i < 2; ++i)
        pairs[i] = multiply_pairs<BF16>((i ? both : both << 4) & Minifloat<BF16>(4, 2).mask, factor);
}

// Copies a factor to the dense 16-bit form that the other kernels read, padded with zeros. A thread writes a piece.
#include "base/strided.cuh"

struct EW_REPR_C LoraPackParams {
    Strided factor;
    uint4* out;  // [experts, lines, pieces]
    u32 lines;
    u32 pieces;
};

template <class T>
EW_DEVICE void lora_pack(const LoraPackParams& p) {
    const u32 experts = p.factor.shape[0], expert = blockIdx.x % experts;
    const u32 index = blockIdx.x / experts * blockDim.x + threadIdx.x;
    // Neighbouring threads read neighbouring elements.
    const bool by_lines = p.factor.strides[1] < p.factor.strides[2];
    const u32 line = by_lines ? index % p.lines : index / p.pieces,
              piece = by_lines ? index / p.lines : index % p.pieces;
    follow_previous_kernel();
    if (index >= p.lines * p.pieces) return;
    float values[8];
#pragma unroll
    for (u32 i = 0; i < 8; ++i) values[i] = p.factor.real(expert, line, 8 * piece + i);
    p.out[(u64{expert} * p.lines + line) * p.pieces + piece] = pack_piece<T>(values);
}

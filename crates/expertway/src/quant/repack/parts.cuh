// One low-bit matrix in its saved form, which `quant/packed/unpacked.rs` describes.
#pragma once
#include "quant/packed/codes.cuh"

struct EW_REPR_C SavedParts {
    u8* codes;
    u8* scales;
    u8* zeros;
    const int* input_groups;
    float* global_scales;
    u32* fault;  // becomes 1 for values that the CPU would refuse
    u32 outputs;
    u32 inputs;
    u32 group_size;
    u32 groups;
};

EW_DEVICE u32 zero_bytes(const PackedParams& packed) {
    return packed.zeros == Zeros::kFloat ? packed.scale_bytes() : packed.zeros == Zeros::kInteger;
}

EW_DEVICE u64 thread_in_grid() { return u64{blockIdx.x} * blockDim.x + threadIdx.x; }
EW_DEVICE u64 threads_in_grid() { return u64{gridDim.x} * blockDim.x; }

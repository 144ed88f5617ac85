// The GEMM kernels' parameters.
#pragma once
#include "base/activation_gradient.cuh"
#include "base/array.cuh"
#include "groups/schedule.cuh"
#include "numeric/scale.cuh"
#include "permute/cuda/slots.cuh"
#include "ptx/tma.cuh"
#include "quant/packed/codes.cuh"

// A scale for each `block_lines` lines by `kScaleK` inputs. `data` is null where there are none.
struct EW_REPR_C ScaleArray {
    float* data;
    u64 group_stride;
    u64 line_stride;
    u64 k_block_stride;
    u32 block_lines;

    EW_DEVICE float* of_row(u32 row) const { return data + row * line_stride; }
    // Each group's rows may have their scales in a place of their own.
    EW_DEVICE float* of_row(u32 group, u32 row) const { return of_row(row) + group * group_stride; }
    EW_DEVICE float* of_output(u32 group, u32 output) const { return of_row(group, output / block_lines); }
};

// A layer's slots, where there are so few that the small-M kernel needs no sort. Otherwise `count` is 0.
struct EW_REPR_C Slots {
    Array ids;
    ExpertMap expert_map;
    int* rows;  // given to the GEMM that gathers, which writes each slot's row here
    u32 count;
    u32 top_k;
    u32 groups;
};

struct EW_REPR_C WeightParams {
    const u8* data;
    u64 stride;  // in bytes, as is the next
    u64 group_stride;
    ScaleArray scales;
};

struct EW_REPR_C RowParams {
    const u8* data;
    const u32* gather;  // if given, each row's row of `data`
    ScaleArray scales;
    u32 stride;  // in bytes
};

// Where the gates and their ups lie along N.
enum class EW_REPR_C Gating : u32 {
    kNone,
    kHalves,       // block 0 of a tile holds gates, and block 1 their ups
    kInterleaved,  // even outputs are gates, and odd ones their ups
};

// `rows[M, rank] * weights[N, rank]^T` is added to the sums. The rank is a multiple of 16, and 0 for no such product.
struct EW_REPR_C LowRankParams {
    const u16* rows;
    const u16* weights;
    u64 group_stride;
    u32 row_stride;
    u32 rank;
};

struct EW_REPR_C EpilogueParams {
    Array bias;
    LowRankParams low_rank;
    Array sums;  // gets the sums plus the bias: the pre-activation if the GEMM `activates`, and otherwise the result
    Array out;
    u8* const* row_addresses;  // if given, rows are scattered to these and not to `out`; a null one is left out
    ScaleArray cast_scales;    // given when the activation is cast to E4M3, by `cast_rule`
    ActivationParams activation;
    ScaleRule cast_rule;
    u32 width;        // of a result row
    u32 out_aligned;  // whether result rows start and end on 16-byte boundaries
    u32 activates;
    u32 rounds_to_bf16;  // for FP8 rows, whose type does not say
    Gating gating;       // for the small-M kernel, whose `Cfg` does not say
};

struct EW_REPR_C WgradParams {
    const SwizzleGroup* extents;  // each group's part of K, if there is more than one group
    u64 out_group_stride;
    u32 out_transposed;  // whether the result is stored as [N, M]
    u32 adds;            // whether the sums are added to an FP32 result
};

struct EW_REPR_C SmallMParams {
    Slots slots;
    u32 starts_early;  // whether the previous kernel writes only the rows
    u32 splits;        // the warps that share a tile's K
};

// Lets a layer's second GEMM start on the rows that its first has finished. Without `finished`, it waits for them all.
struct EW_REPR_C OverlapParams {
    u32* finished;  // counters, which the first GEMM raises
    u32 awaited;    // the count that the second waits for. For the first it is 0.
    // The rest is for an exchange that runs beside the sm90 kernel. `arrived` has `pullers` words, and the gathered
    // rows below all of them are there.
    u32 pullers;
    // The GEMM is then launched twice. The second launch has its last `pullers` blocks, and takes over their SMs.
    u32 first_block, later_blocks;
    const u32* arrived;
    u32* reached;  // if given, gets a row of the swizzle group that each math warp has reached, and at the end ~0
};

// Buffers in shared memory, and their slots. All are offsets or sizes in bytes.
struct EW_REPR_C RingParams {
    u32 first_buffer;
    u32 buffer_bytes;
    u32 first_slot;
    u32 end_slot;
};

struct EW_REPR_C FewRowsParams {
    RingParams stages;
    RingParams results;
    u32 rows_offset;  // within a stage, as are the next two
    u32 weight_scales_offset;
    u32 row_scales_offset;
    u32 result_pitch;
    u32 weight_tiles;          // those of 128 outputs that a block multiplies at once: 1 or 2
    u32 span;                  // those that it claims at once
    u32 inverse_group_halves;  // 2^31 over `PackedParams::group_halves`, rounded up
};

struct EW_REPR_C GemmParams {
    TensorMap weights_map;
    TensorMap rows_map;
    WeightParams weights;
    PackedParams packed;
    RowParams x;
    EpilogueParams epilogue;
    Schedule schedule;
    WgradParams wgrad;
    RowGradientParams gradient;
    SmallMParams small_m;
    FewRowsParams few_rows;
    OverlapParams overlap;
    u32 k;
    u32 n;
    u32 coarse_scales;   // whether each 64 lines of the MMA's B operand share their scales
    u32 channel_scales;  // whether each output of FP8 weights has one scale, its own
};

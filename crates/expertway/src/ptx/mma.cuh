// The warp-wide MMA: 16x8x16 for every GPU from sm_75 on, and 16x8x32 of E4M3 from sm_89 on.
#pragma once
#include "ptx/e4m3.cuh"

// How many `mma` steps of a loop are worth unrolling: sm_75 spells a BF16 one out in about 160 instructions.
template <class T>
constexpr int kMmaUnroll = EW_ARCH < 80 && T::kIsBF16 ? 1 : 4;
template <>
constexpr int kMmaUnroll<E4M3> = 4;

// d += a * b, on the four accumulators at `d`, in the fragment layouts of mma.m16n8k16.
template <class T>
EW_DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#if EW_ARCH >= 80
#define EW_MMA(type)                                                           \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (T::kIsBF16) {
        EW_MMA("bf16");
    } else {
        EW_MMA("f16");
    }
#undef EW_MMA
#else
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
        const u32 top = a[2 * half], bottom = a[2 * half + 1], b = half ? b1 : b0;
        if constexpr (!T::kIsBF16) {
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                : "r"(top), "r"(bottom), "r"(b));
        } else {
            // These tensor cores take only FP16, which BF16 values overflow: fetch the operands and use FP32 units.
            const u32 row_lanes = lane_index() / 4 * 4, column_lanes = lane_index() % 4 * 8;
#pragma unroll
            for (u32 pair = 0; pair < 4; ++pair) {
                const u32 rows[2] = {__shfl_sync(kAllLanes, top, row_lanes + pair),
                                     __shfl_sync(kAllLanes, bottom, row_lanes + pair)};
                const u32 columns[2] = {__shfl_sync(kAllLanes, b, column_lanes + pair),
                                        __shfl_sync(kAllLanes, b, column_lanes + 4 + pair)};
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    d[i] = fmaf(T::low(rows[i / 2]), T::low(columns[i % 2]), d[i]);
                    d[i] = fmaf(T::high(rows[i / 2]), T::high(columns[i % 2]), d[i]);
                }
            }
        }
    }
#endif
}

// The same for mma.m16n8k32, whose fragments have four inputs wherever those of mma.m16n8k16 have two.
//
// Only sm_89 and sm_120 have it. For other GPUs the compiler spells it out in FP16, which for sm_100 spills registers.
// NVRTC knows it from 12.4 on, but that version silently drops the old `d` for Hopper, so it is trusted from 12.8 on.
template <>
EW_DEVICE void mma<E4M3>(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#if (EW_ARCH == 89 || EW_ARCH >= 120) && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1208
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    // FP16 holds every code exactly, and both operands get the same order.
#pragma unroll
    for (u32 shift = 0; shift < 32; shift += 16) {
        const auto widen = [&](u32 codes) { return widen_e4m3<F16>(codes >> shift); };
        mma<F16>(d, {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])}, widen(b0), widen(b1));
    }
#endif
}

// Warpgroup MMAs and register budgets (sm_90a only).
#pragma once
#include "ptx/copy.cuh"
#include "ptx/e4m3.cuh"

template <int kRegisters>
EW_DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
EW_DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes an operand stored as 128-byte lines with the 128-byte swizzle, eight lines to every `group_bytes`. Adding
// `bytes / 16` moves its start. A transposed one that is wider than a line goes on `block_bytes` further.
EW_DEVICE u64 swizzled_operand(u32 address, u32 block_bytes = 16, u64 group_bytes = 1024) {
    constexpr u64 kSwizzle128 = 1ull << 62;
    return kSwizzle128 | group_bytes / 16 << 32 | block_bytes / 16 << 16 | (address & 0x3ffff) / 16;
}

EW_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

EW_DEVICE void wgmma_close_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `kPending` groups still read their operands or write their accumulators.
template <int kPending>
EW_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of the accumulators across a `wgmma_begin` or `wgmma_wait`.
template <u32 kCount>
EW_DEVICE void pin_accumulators(float* d) {
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// Gives accumulators whose values do not matter a definition, which costs no instruction.
template <u32 kCount>
EW_DEVICE void declare_accumulators(float* d) {
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) asm volatile("" : "=f"(d[i])::"memory");
}

// clang-format off
#define EW_EIGHT(i) \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define EW_VALUES_16 EW_EIGHT(0)
#define EW_VALUES_32 EW_VALUES_16, EW_EIGHT(8)
#define EW_VALUES_48 EW_VALUES_32, EW_EIGHT(16)
#define EW_VALUES_64 EW_VALUES_48, EW_EIGHT(24)
#define EW_VALUES_80 EW_VALUES_64, EW_EIGHT(32)
#define EW_VALUES_96 EW_VALUES_80, EW_EIGHT(40)
#define EW_VALUES_112 EW_VALUES_96, EW_EIGHT(48)
#define EW_VALUES_128 EW_VALUES_112, EW_EIGHT(56)
#define EW_VALUES_144 EW_VALUES_128, EW_EIGHT(64)
#define EW_VALUES_160 EW_VALUES_144, EW_EIGHT(72)
#define EW_VALUES_176 EW_VALUES_160, EW_EIGHT(80)
#define EW_NAMES_16 "%5, %6, %7, %8, %9, %10, %11, %12"
#define EW_NAMES_32 EW_NAMES_16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define EW_NAMES_48 EW_NAMES_32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define EW_NAMES_64 EW_NAMES_48 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define EW_NAMES_80 EW_NAMES_64 ", %37, %38, %39, %40, %41, %42, %43, %44"
#define EW_NAMES_96 EW_NAMES_80 ", %45, %46, %47, %48, %49, %50, %51, %52"
#define EW_NAMES_112 EW_NAMES_96 ", %53, %54, %55, %56, %57, %58, %59, %60"
#define EW_NAMES_128 EW_NAMES_112 ", %61, %62, %63, %64, %65, %66, %67, %68"
#define EW_NAMES_144 EW_NAMES_128 ", %69, %70, %71, %72, %73, %74, %75, %76"
#define EW_NAMES_160 EW_NAMES_144 ", %77, %78, %79, %80, %81, %82, %83, %84"
#define EW_NAMES_176 EW_NAMES_160 ", %85, %86, %87, %88, %89, %90, %91, %92"

// The inputs are listed as five outputs so that they come first, and the accumulators always have the same numbers.
#define EW_START(n, depth_and_types) "wgmma.mma_async.sync.aligned.m64n" #n depth_and_types " {" EW_NAMES_##n "}, "
#define EW_SHARED(n, depth_and_types, options)                                                     \
    asm volatile(EW_START(n, depth_and_types) "%1, %0, " options ";"                               \
                 : "+l"(b), "+l"(a), "=r"(unused[0]), "=r"(unused[1]), "=r"(unused[2]), EW_VALUES_##n)
#define EW_HELD(n, depth_and_types, options)                                                       \
    asm volatile(EW_START(n, depth_and_types) "{%1, %2, %3, %4}, %0, " options ";"                 \
                 : "+l"(b), "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), EW_VALUES_##n)
#define EW_WIDTH(form, n)                                                                          \
    if constexpr (kWidth == n) {                                                                   \
        if constexpr (T::kIsBF16) { form(n, "k16.f32.bf16.bf16") } else { form(n, "k16.f32.f16.f16") } \
    }
#define EW_WIDTHS(form)                                                                            \
    static_assert(kWidth % 16 == 0 && kWidth >= 16 && kWidth <= 176, "no wrapper for this width"); \
    EW_WIDTH(form, 16) EW_WIDTH(form, 32) EW_WIDTH(form, 48) EW_WIDTH(form, 64)                    \
    EW_WIDTH(form, 80) EW_WIDTH(form, 96) EW_WIDTH(form, 112) EW_WIDTH(form, 128)                  \
    EW_WIDTH(form, 144) EW_WIDTH(form, 160) EW_WIDTH(form, 176)
#define EW_SHARED_HALVES(n, types)                                                                 \
    if constexpr (kTransposed == 2) EW_SHARED(n, types, "1, 1, 1, 1, 1");                          \
    else if constexpr (kTransposed == 1) EW_SHARED(n, types, "1, 1, 1, 1, 0");                     \
    else EW_SHARED(n, types, "1, 1, 1, 0, 0");
#define EW_HELD_HALVES(n, types) EW_HELD(n, types, "1, 1, 1, 0");
#define EW_BYTES(types)                                                                            \
    if constexpr (kAdds) EW_SHARED(128, "k32.f32." types, "1, 1, 1");                              \
    else EW_SHARED(128, "k32.f32." types, "0, 1, 1");
#define EW_HELD_BYTES(n)                                                                           \
    if constexpr (kWidth == n) {                                                                   \
        if constexpr (kIsE5M2<A> && kAdds) EW_HELD(n, "k32.f32.e5m2.e4m3", "1, 1, 1");             \
        else if constexpr (kIsE5M2<A>) EW_HELD(n, "k32.f32.e5m2.e4m3", "0, 1, 1");                 \
        else if constexpr (kAdds) EW_HELD(n, "k32.f32.e4m3.e4m3", "1, 1, 1");                      \
        else EW_HELD(n, "k32.f32.e4m3.e4m3", "0, 1, 1");                                           \
    }

// d += a * b^T, for 64 rows of `a`, `kWidth` rows of `b` and a depth of 16, on `kWidth / 2` accumulators. The first
// `kTransposed` of the two operands have a line for each step of the depth.
template <class T, u32 kWidth, u32 kTransposed>
EW_DEVICE void wgmma(float* d, u64 a, u64 b) {
    u32 unused[3];
    EW_WIDTHS(EW_SHARED_HALVES)
}

// The same with `a` in registers, laid out as for `mma`. They must not change until the MMA has been waited for.
template <class T, u32 kWidth>
EW_DEVICE void wgmma(float* d, u32 (&a)[4], u64 b) {
    EW_WIDTHS(EW_HELD_HALVES)
}

// For FP8 operands of types `A` and `B`, a width of 128 and a depth of 32. It replaces `d` unless it `kAdds`. The sums
// keep only about 14 bits.
template <class A, class B, bool kAdds>
EW_DEVICE void wgmma_fp8(float* d, u64 a, u64 b) {
    u32 unused[3];
    if constexpr (kIsE5M2<A>) { EW_BYTES("e5m2.e4m3") }
    else if constexpr (kIsE5M2<B>) { EW_BYTES("e4m3.e5m2") }
    else { EW_BYTES("e4m3.e4m3") }
}

// The same with `a` in registers, and `kWidth` rows of E4M3 in `b`.
template <class A, u32 kWidth, bool kAdds>
EW_DEVICE void wgmma_fp8(float* d, u32 (&a)[4], u64 b) {
    static_assert(kWidth % 16 == 0 && kWidth >= 16 && kWidth <= 128, "no wrapper for this width");
    EW_HELD_BYTES(16) EW_HELD_BYTES(32) EW_HELD_BYTES(48) EW_HELD_BYTES(64)
    EW_HELD_BYTES(80) EW_HELD_BYTES(96) EW_HELD_BYTES(112) EW_HELD_BYTES(128)
}
// clang-format on

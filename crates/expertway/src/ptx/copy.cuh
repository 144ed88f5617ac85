// Per-thread copies into shared memory, and 8x8 matrix moves between shared memory and registers.
#pragma once
#include "ptx/base.cuh"

EW_DEVICE uint4 load_shared(u32 address) {
    uint4 v;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
    return v;
}

EW_DEVICE uint2 load_shared_pair(u32 address) {
    uint2 v;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
    return v;
}

EW_DEVICE u32 load_shared_word(u32 address) {
    u32 word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
    return word;
}

EW_DEVICE u32 load_shared_half(u32 address) {
    u32 half;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(half) : "r"(address) : "memory");
    return half;
}

EW_DEVICE u32 load_shared_byte(u32 address) {
    u32 byte;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(address) : "memory");
    return byte;
}

EW_DEVICE void store_shared(u32 address, uint4 v) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

EW_DEVICE void store_shared_word(u32 address, u32 word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

EW_DEVICE void store_shared_half(u32 address, u32 half) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(static_cast<u16>(half)) : "memory");
}

// Spelt as a branch, the store would draw the work for its operands into that branch, where nothing overlaps it.
EW_DEVICE void store_piece_if(bool wanted, void* target, uint4 v) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(target),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(static_cast<u32>(wanted))
                 : "memory");
}

// The same for a load, which leaves `v` as it is unless it is `wanted`. It reads from L2.
EW_DEVICE void load_piece_if(bool wanted, uint4& v, const void* source) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
                 : "l"(source), "r"(static_cast<u32>(wanted))
                 : "memory");
}

// Has L2 add `v` to four floats, so that the thread need not wait for the old ones. Subnormals may count as zeros.
EW_DEVICE void add_to_global(float* target, float4 v) {
#if EW_ARCH >= 90
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(v.x), "f"(v.y),
                 "f"(v.z), "f"(v.w)
                 : "memory");
#else
    atomicAdd(target, v.x), atomicAdd(target + 1, v.y), atomicAdd(target + 2, v.z), atomicAdd(target + 3, v.w);
#endif
}

// If `wanted`, raises a counter in global memory. Nothing waits for what it was `before` until that is used.
// Given no limit, the compiler would merge the lanes' increments, and wait for the result at once.
EW_DEVICE void increment_if(bool wanted, u32* counter, u32& before) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff; }"
                 : "+r"(before)
                 : "l"(counter), "r"(static_cast<u32>(wanted))
                 : "memory");
}

// As `copy_async`, for 4 bytes, or for a zero unless the word `exists`.
EW_DEVICE void copy_word_async(u32 target, const void* source, bool exists) {
#if EW_ARCH >= 80
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(exists ? 4 : 0)
                 : "memory");
#else
    store_shared_word(target, exists ? *static_cast<const u32*>(source) : 0);
#endif
}

// Fills 16 bytes of shared memory with the first `bytes` (an even number) at `source`, then zeros. The copy has landed
// once `wait_for_copies` covers its group.
EW_DEVICE void copy_async(u32 target, const void* source, u32 bytes) {
#if EW_ARCH >= 80
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
                 : "memory");
#else
    uint4 v = {};
    if (bytes == 16) {
        v = *static_cast<const uint4*>(source);
    } else {
        u64 low = 0, high = 0;
#pragma unroll 1
        for (u32 i = 0; i < bytes / 2; ++i) {
            const u64 element = static_cast<u64>(static_cast<const u16*>(source)[i]) << i % 4 * 16;
            low |= i < 4 ? element : 0;
            high |= i < 4 ? 0 : element;
        }
        v = make_uint4(low, low >> 32, high, high >> 32);
    }
    store_shared(target, v);
#endif
}

// Has the compiler work a pointer out here, and not where it is used.
template <class T>
EW_DEVICE void pin_pointer(const T*& pointer) {
    asm volatile("" : "+l"(pointer));
}

// The same for the operand of an MMA.
template <u32 kCount>
EW_DEVICE void pin_words(u32* a) {
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) asm volatile("" : "+r"(a[i])::"memory");
}

EW_DEVICE void close_copy_group() {
#if EW_ARCH >= 80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `kPending` of this thread's groups are still in flight.
template <int kPending>
EW_DEVICE void wait_for_copies() {
#if EW_ARCH >= 80
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Loads four 8x8 matrices of 16-bit values. Lane `l` gives the address of row `l % 8` of matrix `l / 8`.
template <bool kTranspose>
EW_DEVICE void load_matrices(u32 (&m)[4], u32 row_address) {
    if constexpr (kTranspose) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(row_address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(row_address)
                     : "memory");
    }
}

// Stores a warp's 16 by 16 values, held as an accumulator is, in lines that are `pitch` bytes apart.
EW_DEVICE void store_square(u32 address, u32 pitch, const u32* m) {
#if EW_ARCH >= 90
    const u32 row_address = address + lane_index() % 16 * pitch + lane_index() / 16 * 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(m[0]),
                 "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
#else
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        store_shared_word(address + (lane_index() / 4 + i % 2 * 8) * pitch + i / 2 * 16 + lane_index() % 4 * 4, m[i]);
    }
#endif
}

// The inverse of `load_matrices<true>`.
EW_DEVICE void store_matrices_transposed(u32 row_address, const u32 (&m)[4]) {
#if EW_ARCH >= 90
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(m[0]),
                 "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
#else
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        u32 pair;
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(m[i]));
        const u32 address = __shfl_sync(kAllLanes, row_address, i * 8 + lane_index() / 4) + lane_index() % 4 * 4;
        store_shared_word(address, pair);
    }
#endif
}

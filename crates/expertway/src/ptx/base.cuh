// Integer names, thread positions and launch ordering. EW_ARCH is the architecture whose source path is compiled.
#pragma once

#define EW_DEVICE __device__ __forceinline__

// Marks a struct or an enum of which `build.rs` writes a twin in Rust.
#define EW_REPR_C

// Rust states where it puts each field of a parameter struct. `offsetof` needs a header, and this is what it expands
// to.
#define EW_CHECK_FIELD(type, field, offset, bytes)                                                            \
    static_assert(__INTADDR__(&static_cast<type*>(nullptr)->field) == offset && sizeof(type::field) == bytes, \
                  "Rust and CUDA disagree on " #type "::" #field)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kWarpLanes = 32;
constexpr u32 kAllLanes = 0xffffffff;
constexpr u32 kWarpgroupThreads = 128;

__host__ __device__ constexpr u32 divide_up(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }

EW_DEVICE u32 lane_index() { return threadIdx.x % kWarpLanes; }

// The shuffle tells the compiler that the value is the same across the warp.
EW_DEVICE u32 warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpLanes, 0); }

// Has the compiler keep `value` in a register. It would otherwise work it out again from the thread's slow index.
EW_DEVICE u32 kept(u32 value) { return __shfl_xor_sync(kAllLanes, value, 0); }

EW_DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

EW_DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
EW_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Waits for the 128 threads that use barrier `id`, which must not be 0 unless they are the whole block.
EW_DEVICE void sync_warpgroup(u32 id) { asm volatile("bar.sync %0, 128;" ::"r"(id) : "memory"); }

EW_DEVICE void sync_warp_pair(u32 id) { asm volatile("bar.sync %0, 64;" ::"r"(id) : "memory"); }
EW_DEVICE void arrive_in_warp_pair(u32 id) { asm volatile("bar.arrive %0, 64;" ::"r"(id) : "memory"); }

// One warpgroup waits at barrier `id` until another has arrived at it.
EW_DEVICE void sync_warpgroup_pair(u32 id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
EW_DEVICE void arrive_in_warpgroup_pair(u32 id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

// Lets the next kernel start once every block has called this or ended. Alone, it suits a kernel that needs only what
// was written before the previous one started. One of its threads must still follow that one before it ends.
EW_DEVICE void start_next_kernel() {
#if EW_ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Programmatic dependent launch (PDL). A kernel that may start while the one before it still runs calls this before it
// writes global memory, or reads what may not be written yet. It waits for that one, then lets the next one start.
EW_DEVICE void follow_previous_kernel() {
#if EW_ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    start_next_kernel();
}

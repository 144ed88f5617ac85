// The rows of a small-M tile as WGMMA's B operand, a chunk of 128 inputs at a time. Each thread of the block casts one
// piece of a chunk, while the chunk before is multiplied.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"
#include "numeric/fp8.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 kChunkSlices = kScaleK / 32;

// Within a slice, inputs are in the order of `interleave.cuh` if `kInterleaves`, and else in that of `Fp8WgmmaReader`.
template <class T, bool kInterleaves>
struct Fp8Rows {
    using Rows = uint4;
    static constexpr u32 kRowsLead = 1, kBytes = kSmallTileM * kLineBytes;
    u32 buffers, current = 0;
    u32 inputs;

    EW_DEVICE Fp8Rows(u32 k) : inputs(k) {
        __shared__ __align__(1024) u8 memory[2 * kBytes + 2 * kSmallTileM * 4];
        buffers = shared_address(memory);
    }

    static EW_DEVICE u32 line() { return threadIdx.x / kBlockLanes; }
    static EW_DEVICE u32 own_row(u32 row_of_quad) { return __shfl_sync(kAllLanes, row_of_quad, 4 * line()); }

    EW_DEVICE void load_rows(Rows& piece, const u8* row, u32 chunk) const {
        const u32 input = chunk * kScaleK + threadIdx.x % kBlockLanes * 8;
        piece = input < inputs ? *reinterpret_cast<const uint4*>(row + input * 2) : uint4{};
    }

    EW_DEVICE void start(const u8* row) {
        Rows piece;
        load_rows(piece, row, 0);
        current = 1;
        cast_next(piece);
    }

    // Fills the other buffer, and makes it the current one. All warps have finished with it before the last barrier.
    EW_DEVICE void cast_next(const Rows& piece) {
        current ^= 1;
        float scale;
        const uint2 codes = cast_piece<T>(piece, deep_ep_rule(false), scale);
        const u32 slice = threadIdx.x % kBlockLanes / 4, quarter = threadIdx.x % 4;
        const auto store = [&](u32 byte, u32 word) {
            store_shared_word(buffers + current * kBytes + swizzled(line(), 2 * slice + byte / 16) + byte % 16, word);
        };
        if constexpr (kInterleaves) {
            const u32 other = __shfl_xor_sync(kAllLanes, quarter < 2 ? codes.y : codes.x, 2);
            const u32 early = quarter < 2 ? codes.x : other, late = quarter < 2 ? other : codes.y;
            const u32 byte = quarter % 2 * 16 + quarter / 2 * 8;
            store(byte, __byte_perm(early, late, 0x5140)), store(byte + 4, __byte_perm(early, late, 0x7362));
        } else {
            const u32 byte = quarter % 2 * 8 + quarter / 2 * 4;
            store(byte, codes.x), store(byte + 16, codes.y);
        }
        if (threadIdx.x % kBlockLanes == 0) store_shared_word(scale_address(line()), __float_as_uint(scale));
        fence_shared_for_async_reads();
    }

    // These two follow a barrier of the block. The scales are those of this lane's two columns of sums.
    EW_DEVICE u64 operand(u32 slice) const { return swizzled_operand(buffers + current * kBytes) + 2 * slice; }
    EW_DEVICE void load_scales(float (&scales)[2]) const {
        const uint2 pair = load_shared_pair(scale_address(lane_index() % 4 * 2));
        scales[0] = __uint_as_float(pair.x), scales[1] = __uint_as_float(pair.y);
    }

    EW_DEVICE u32 scale_address(u32 row) const { return buffers + 2 * kBytes + (current * kSmallTileM + row) * 4; }

    // Starts to multiply both blocks by `kSlices` slices from `first` on. The sums start from zero.
    template <class Weight, u32 kSlices>
    EW_DEVICE void start_sums(SmallSums& sums, u32 (&weights)[kSlices][2][4], u32 first = 0) const {
        pin_accumulators<8>(sums[0]);
        pin_words<8 * kSlices>(weights[0][0]);
        wgmma_begin();
#pragma unroll
        for (u32 i = 0; i < 2; ++i) wgmma_fp8<Weight, kSmallTileM, false>(sums[i], weights[0][i], operand(first));
#pragma unroll
        for (u32 i = 2; i < 2 * kSlices; ++i)
            wgmma_fp8<Weight, kSmallTileM, true>(sums[i % 2], weights[i / 2][i % 2], operand(first + i / 2));
        wgmma_close_group();
    }

    static EW_DEVICE void await_sums(SmallSums& sums) {
        wgmma_wait<0>();
        pin_accumulators<8>(sums[0]);
    }
};

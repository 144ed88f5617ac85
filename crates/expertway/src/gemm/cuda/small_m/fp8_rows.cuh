// The rows of a small-M tile as WGMMA's B operand, a chunk of 128 inputs at a time.
//
// Each warp may be at a chunk of its own, but one MMA serves all four. So each casts its rows into eight lines of its
// own, and keeps only those columns of the sums.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 kChunkSlices = kScaleK / 32;
using Fp8Operands = u32[kChunkSlices][4];

// `Order::input(byte)` says which of a slice's 32 inputs goes where.
template <class T, class Order>
struct Fp8Rows {
    static constexpr u32 kLines = kWarpgroupThreads / kWarpLanes * kSmallTileM;
    // Each lane of a quad has one slice of its row.
    using Rows = uint4[4];
    u32 lines, warp = warp_index(), inputs;
    float row_scales[2];  // of this lane's two columns of sums

    EW_DEVICE Fp8Rows(u32 k) : inputs(k) {
        __shared__ __align__(1024) u8 memory[kLines * kLineBytes];
        lines = shared_address(memory);
    }

    EW_DEVICE void load_rows(Rows& pieces, const u8* row, u32 chunk) const {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u32 input = chunk * kScaleK + lane_index() % 4 * 32 + i * 8;
            pieces[i] = input < inputs ? *reinterpret_cast<const uint4*>(row + input * 2) : uint4{};
        }
    }

    EW_DEVICE void cast(const Rows& pieces) {
        u32 pairs[16], words[8];
#pragma unroll
        for (u32 i = 0; i < 16; ++i) pairs[i] = word_of(pieces, i);
        float scale;
        const float multiplier = scaling(deep_ep_rule(false), greatest_in_quad<T, 16>(pairs), scale);
        const auto value = [&](u32 byte) {
            const u32 input = Order::input(byte);
            return (input % 2 ? T::high(pairs[input / 2]) : T::low(pairs[input / 2])) * multiplier;
        };
#pragma unroll
        for (u32 i = 0; i < 32; i += 4)
            words[i / 4] = pack_e4m3(value(i), value(i + 1)) | pack_e4m3(value(i + 2), value(i + 3)) << 16;
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const u32 target = lines + swizzled(warp * kSmallTileM + lane_index() / 4, lane_index() % 4 * 2 + i);
            store_shared(target, {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]});
            row_scales[i] = __shfl_sync(kAllLanes, scale, (lane_index() % 4 * 2 + i) * 4);
        }
        fence_shared_for_async_reads();
        __syncwarp();
    }

    // Multiplies a block by `kSlices` slices from `first` on. Its sums start from zero.
    template <class Weight, u32 kSlices>
    EW_DEVICE void multiply_slices(float (&sums)[4], u32 (&weights)[kSlices][4], u32 first = 0) const {
        const u64 rows = swizzled_operand(lines) + 2 * first;
        float wide[kLines / 2] = {};
        pin_accumulators<kLines / 2>(wide);
        pin_words<4 * kSlices>(weights[0]);
        wgmma_begin();
        wgmma_fp8<Weight, kLines, false>(wide, weights[0], rows);
#pragma unroll
        for (u32 k = 1; k < kSlices; ++k) wgmma_fp8<Weight, kLines, true>(wide, weights[k], rows + 2 * k);
        wgmma_close_group();
        wgmma_wait<0>();
        pin_accumulators<kLines / 2>(wide);
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            sums[i] = warp < 2 ? warp % 2 ? wide[i + 4] : wide[i] : warp % 2 ? wide[i + 12] : wide[i + 8];
    }
};

// The grouped GEMM on `mma.sync`, for every GPU from sm_75 on. A block is one warpgroup that both loads and multiplies;
// several share an SM and cover each other's epilogues.
#include "gemm/cuda/common/codes.cuh"
#include "gemm/cuda/common/epilogue.cuh"
#include "gemm/cuda/common/rows.cuh"
#include "gemm/cuda/sm80/fragments.cuh"
#include "ptx/mma.cuh"

template <class Cfg>
EW_DEVICE void copy_codes(const GemmParams& p, const Tile& tile, u32 stage, u32 k_block) {
    constexpr u32 kStripBytes = kStripOutputs * kCodeBytes<Cfg>;
#pragma unroll
    for (u32 first = 0; first < kRowsOffset<Cfg>; first += 16 * kWarpgroupThreads) {
        const u32 offset = first + 16 * threadIdx.x, strip = offset / kStripBytes;
        const u32 output = first_output<Cfg>(p, tile.n_tile, strip / 8) + strip % 8 * kStripOutputs;
        const u64 place = u64{min(output, p.n - 1) / kStripOutputs} * p.packed.k_blocks + k_block;
        copy_async(stage + offset,
                   p.weights.data + tile.group * p.weights.group_stride + place * kStripBytes + offset % kStripBytes,
                   16);
    }
}

// The scales of FP8 rows. Each stage has one for each row, and they lie after all the stages.
template <class Cfg>
struct RowScales {
    static constexpr u32 kBytes = kIsFp8<Cfg> ? Cfg::kTileM * sizeof(float) : 0;
    const float* source;  // of the row that has this thread's number
    u32 first;

    EW_DEVICE RowScales(const GemmParams& p, const Tile& tile, u32 base)
        : first(base + Cfg::kStages * kStageBytes<Cfg>) {
        if constexpr (kIsFp8<Cfg>) {
            const u32 row = tile.first_row + min(threadIdx.x, tile.rows - 1);
            source = Cfg::kGathers ? p.x.scales.of_row(tile.group, p.x.gather[row]) : p.x.scales.of_row(row);
        }
    }

    EW_DEVICE u32 address(u32 k_block, u32 row) const { return first + k_block % Cfg::kStages * kBytes + row * 4; }

    EW_DEVICE void copy(const GemmParams& p, u32 k_block) const {
        if constexpr (kIsFp8<Cfg>) {
            if (threadIdx.x < Cfg::kTileM)
                copy_word_async(address(k_block, threadIdx.x), source + k_block * p.x.scales.k_block_stride, true);
        }
    }

    // Those of this thread's two rows among the eight from `row` on.
    EW_DEVICE float2 load(u32 k_block, u32 row) const {
        if (!kIsFp8<Cfg>) return {1.0f, 1.0f};
        const uint2 bits = load_shared_pair(address(k_block, row + lane_index() % 4 * 2));
        return {__uint_as_float(bits.x), __uint_as_float(bits.y)};
    }
};

// Multiplies the inputs of a k-block's MMA `k`.
template <class Cfg, u32 kWidth>
EW_DEVICE void multiply_slice(Accumulators<Cfg>& acc, const u32 (&weights)[2][4], u32 stage, u32 k) {
    using T = typename Cfg::Element;
#pragma unroll
    for (u32 row = 0; row < kWidth; row += kRowStep) {
        u32 rows[4];
        load_rows<Cfg>(rows, stage, row, k);
#pragma unroll
        for (u32 block = 0; block < 2; ++block) {
            mma<T>(&acc[block][row / 2], weights[block], rows[0], rows[1]);
            mma<T>(&acc[block][row / 2 + 4], weights[block], rows[2], rows[3]);
        }
    }
}

template <class Cfg, u32 kWidth>
EW_DEVICE void multiply_stage(Accumulators<Cfg>& acc, u32 stage) {
    constexpr int kUnroll = kMmaUnroll<typename Cfg::Element>;
#pragma unroll kUnroll
    for (u32 k = 0; k < 4; ++k) {
        u32 weights[2][4];
        load_weights<Cfg>(weights[0], stage, k);
        load_weights<Cfg>(weights[1], stage + kSliceBytes, k);
        multiply_slice<Cfg, kWidth>(acc, weights, stage, k);
    }
}

// The same for low-bit weights, which are decoded once for all widths.
template <class Cfg>
EW_DEVICE void multiply_codes(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc, u32 stage) {
    constexpr int kUnroll = kMmaUnroll<typename Cfg::Element>;
    u32 weights[4][2][4];
    CodeReader<Cfg> reader(p, 0);
    reader.fetch(stage);
    reader.decode(weights, 0);
    const auto multiply = [&](auto width) {
#pragma unroll kUnroll
        for (u32 k = 0; k < 4; ++k) multiply_slice<Cfg, decltype(width)::value>(acc, weights[k], stage, k);
    };
    tile.rows <= kRowStep ? multiply(Constant<kRowStep>()) : multiply(Constant<Cfg::kTileM>());
}

// The same for FP8 weights, whose products are scaled before they are added. `sources` are the scales of this thread's
// two outputs in each block.
template <class Cfg, u32 kWidth>
EW_DEVICE void multiply_scaled(const GemmParams& p, const float* const (&sources)[4], const RowScales<Cfg>& row_scales,
                               Accumulators<Cfg>& acc, u32 stage, u32 k_block) {
    const u64 offset = k_block * kBlockK<Cfg> / kScaleK * p.weights.scales.k_block_stride;
    const float scales[4] = {sources[0][offset], sources[1][offset], sources[2][offset], sources[3][offset]};
    Accumulators<Cfg> sums = {};
    multiply_stage<Cfg, kWidth>(sums, stage);
#pragma unroll
    for (u32 row = 0; row < kWidth; row += 8) {
        const float2 pair = row_scales.load(k_block, row);
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const u32 block = i / 4, index = row / 2 + i % 4;
            acc[block][index] = fmaf((i % 2 ? pair.y : pair.x) * scales[i / 2], sums[block][index], acc[block][index]);
        }
    }
}

template <class Cfg>
EW_DEVICE void multiply(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc, u32 base) {
    constexpr u32 kAhead = Cfg::kStages - 1, kWidthStep = kIsWgrad<Cfg> ? Cfg::kTileM : Cfg::kTileM / 2;
    const Extent<Cfg> extent(p, tile.group);
    const u32 k_blocks = extent.k_blocks();
    GroupCopier<Cfg> groups(p, tile);
    RowCopier<Cfg> rows(p, tile);
    const RowScales<Cfg> row_scales(p, tile, base);
    const float* scales[4];
#pragma unroll
    for (u32 i = 0; i < 4 && kHasFp8Weights<Cfg>; ++i) {
        scales[i] = p.weights.scales.of_output(tile.group, min(output_of<Cfg>(p, tile, i / 2, i % 2 * 2), p.n - 1));
    }
    const auto stage = [&](u32 k_block) { return base + k_block % Cfg::kStages * kStageBytes<Cfg>; };
#pragma unroll 1
    for (u32 loading = 0; loading < k_blocks + kAhead; ++loading) {
        if (loading < k_blocks) rows.prepare(p, extent, loading);
        // After this, k-block `loading - kAhead` has landed, and no warp still reads the stage about to be refilled.
        wait_for_copies<kAhead - 1>();
        __syncthreads();
        if (loading < k_blocks) {
            if constexpr (kIsPacked<Cfg>) {
                copy_codes<Cfg>(p, tile, stage(loading), loading);
            } else {
#pragma unroll
                for (u32 block = 0; block < 2; ++block)
                    copy_weights<Cfg>(p, tile, extent, stage(loading), loading, block);
            }
            if constexpr (kGroupBytes<Cfg> > 0) groups.copy(p, stage(loading), loading);
            rows.copy(stage(loading));
            row_scales.copy(p, loading);
        }
        close_copy_group();
        if (loading < kAhead) continue;
        const u32 k_block = loading - kAhead;
        if constexpr (kIsPacked<Cfg>) {
            multiply_codes<Cfg>(p, tile, acc, stage(k_block));
        } else {
            with_width<Cfg::kTileM, kWidthStep>(tile.rows, [&](auto width) {
                if constexpr (kHasFp8Weights<Cfg>) {
                    multiply_scaled<Cfg, decltype(width)::value>(p, scales, row_scales, acc, stage(k_block), k_block);
                } else {
                    multiply_stage<Cfg, decltype(width)::value>(acc, stage(k_block));
                }
            });
        }
    }
}

template <class Cfg>
EW_DEVICE void sm80_gemm(const GemmParams& p) {
    static_assert(Cfg::kStages * (kStageBytes<Cfg> + RowScales<Cfg>::kBytes) == Cfg::kSmemBytes,
                  "plan and kernel disagree on shared memory");
    static_assert(2 * kStagingBytes<Cfg> <= Cfg::kSmemBytes, "the epilogue borrows the stages");
    extern __shared__ __align__(1024) u8 memory[];
    follow_previous_kernel();
    for (u32 work = blockIdx.x;; work += gridDim.x) {
        const SwizzleGroup swizzle = p.schedule.swizzle_group<kIsWgrad<Cfg>>(work, Cfg::kTileM);
        if (!swizzle.rows) break;
        const Tile tile = p.schedule.tile(work, swizzle, Cfg::kTileM);
        Accumulators<Cfg> acc = {};
        multiply<Cfg>(p, tile, acc, shared_address(memory));
        store_tile<Cfg>(p, tile, acc, {shared_address(memory), 0});
    }
}

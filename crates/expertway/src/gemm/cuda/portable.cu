// The grouped GEMM on `mma.sync`, for every GPU from sm_75 on. A block is one warpgroup that both loads and multiplies;
// several share an SM and cover each other's epilogues.
#include "gemm/cuda/epilogue.cuh"
#include "ptx/mma.cuh"

template <class Cfg>
EW_DEVICE void copy_weights(const GemmParams& p, const Tile& tile, u32 stage, u32 step) {
    const u32 piece = threadIdx.x % 8, first_line = threadIdx.x / 8;
    const u32 lines = Cfg::kTransposed ? p.inputs : p.outputs, line_length = Cfg::kTransposed ? p.outputs : p.inputs;
#pragma unroll
    for (u32 block = 0; block < 2; ++block) {
        const u32 output = first_output<Cfg>(p, tile.feature_tile, block), input = step * kStepInputs;
        const u32 line = (Cfg::kTransposed ? input : output) + first_line;
        const u32 column = (Cfg::kTransposed ? output : input) + piece * 8;
        const u32 bytes = column < line_length ? min(line_length - column, 8u) * 2 : 0;
        const u16* source = p.weights + tile.group * p.group_stride + (bytes ? column : 0);
#pragma unroll
        for (u32 i = 0; i < kBlockOutputs; i += kWarpgroupThreads / 8) {
            copy_async(stage + block * kBlockBytes + swizzled(first_line, piece) + i * kLineBytes,
                       source + min(line + i, lines - 1) * p.weight_stride, line + i < lines ? bytes : 0);
        }
    }
}

template <class Cfg, u32 kWidth>
EW_DEVICE void multiply_stage(float (&acc)[2][Cfg::kTileRows / 2], u32 stage) {
    using T = typename Cfg::Element;
    const u32 warp = threadIdx.x / kWarpLanes, lane = lane_index();
    const u32 odd_matrix = lane / 8 % 2, late_matrix = lane / 16;
    constexpr int kUnroll = kMmaUnroll<T>;
#pragma unroll kUnroll
    for (u32 k = 0; k < kStepInputs / 16; ++k) {
        const u32 weight_offset = Cfg::kTransposed
                                      ? swizzled(16 * k + late_matrix * 8 + lane % 8, 2 * warp + odd_matrix)
                                      : swizzled(16 * warp + lane % 16, 2 * k + late_matrix);
        u32 weights[2][4];
        load_matrices<Cfg::kTransposed>(weights[0], stage + weight_offset);
        load_matrices<Cfg::kTransposed>(weights[1], stage + kBlockBytes + weight_offset);
        const u32 rows_address = stage + kRowsOffset<Cfg> + swizzled(late_matrix * 8 + lane % 8, 2 * k + odd_matrix);
#pragma unroll
        for (u32 row = 0; row < kWidth; row += kRowStep) {
            u32 rows[4];
            load_matrices<false>(rows, rows_address + row * kLineBytes);
#pragma unroll
            for (u32 block = 0; block < 2; ++block) {
                mma<T>(&acc[block][row / 2], weights[block], rows[0], rows[1]);
                mma<T>(&acc[block][row / 2 + 4], weights[block], rows[2], rows[3]);
            }
        }
    }
}

template <class Cfg>
EW_DEVICE void multiply(const GemmParams& p, const Tile& tile, float (&acc)[2][Cfg::kTileRows / 2], u32 base) {
    constexpr u32 kAhead = Cfg::kStages - 1;
    const u32 steps = divide_up(p.inputs, kStepInputs);
    const RowCopier<Cfg> rows(p, tile);
    const auto stage = [&](u32 step) { return base + step % Cfg::kStages * kStageBytes<Cfg>; };
#pragma unroll 1
    for (u32 loading = 0; loading < steps + kAhead; ++loading) {
        // After this, step `loading - kAhead` has landed, and no warp still reads the stage about to be refilled.
        wait_for_copies<kAhead - 1>();
        __syncthreads();
        if (loading < steps) {
            copy_weights<Cfg>(p, tile, stage(loading), loading);
            rows.copy(p, stage(loading), loading);
        }
        close_copy_group();
        if (loading < kAhead) continue;
        with_width<Cfg::kTileRows, Cfg::kTileRows / 2>(
            tile.rows, [&](auto width) { multiply_stage<Cfg, decltype(width)::value>(acc, stage(loading - kAhead)); });
    }
}

template <class Cfg>
EW_DEVICE void portable_gemm(const GemmParams& p) {
    static_assert(Cfg::kStages * kStageBytes<Cfg> == Cfg::kSmemBytes, "plan and kernel disagree on shared memory");
    static_assert(kStagingBytes <= Cfg::kSmemBytes, "the epilogue borrows the stages");
    extern __shared__ __align__(1024) u8 memory[];
    follow_previous_kernel();
    for (u32 work = blockIdx.x;; work += gridDim.x) {
        const Band band = p.schedule.band<Cfg::kTileRows>(work);
        if (!band.rows) break;
        const Tile tile = p.schedule.tile<Cfg::kTileRows>(work, band);
        float acc[2][Cfg::kTileRows / 2] = {};
        multiply<Cfg>(p, tile, acc, shared_address(memory));
        store_tile<Cfg>(p, tile, acc, shared_address(memory), 0);
    }
}

// The grouped GEMM on `mma.sync` for many 16-bit rows, where an SM has room for three of its stages.
//
// A block has two warpgroups. Each copies half of the rows and one tile of weights, as a block of `gemm.cu` would, and
// `Cfg` describes that share. But each multiplies its rows by both tiles of weights. A warp so has 64 rows of 64
// outputs, which reads the least from shared memory.
#include "gemm/cuda/common/epilogue.cuh"
#include "gemm/cuda/common/rows.cuh"
#include "gemm/cuda/sm80/fragments.cuh"
#include "ptx/mma.cuh"

constexpr u32 kStageBarrier = 3;

// A warpgroup's share of a tile, and its copies. Those have three parts: two blocks of weights, and the rows. A thread
// holds the address of each of its lines, which spares the main loop most of its integer arithmetic.
template <class Cfg>
struct Share {
    static constexpr u32 kLines = kSliceN / kRowStep;
    static_assert(Cfg::kTileM == kSliceN, "the parts have equally many lines");
    Tile tile;
    const u8* sources[3][kLines];

    // Lines that do not exist repeat the last. Their results are never stored.
    EW_DEVICE Share(const GemmParams& p, const Tile& whole, u32 warpgroup) : tile(half_of(whole, warpgroup, kRowStep)) {
        tile.n_tile = 2 * tile.n_tile + warpgroup;
        const u8* weights = p.weights.data + tile.group * p.weights.group_stride + copied_piece() * 16;
#pragma unroll
        for (u32 i = 0; i < kLines; ++i) {
            const u32 line = i * kRowStep + copied_line(), row = tile.first_row + min(line, tile.rows - 1);
#pragma unroll
            for (u32 block = 0; block < 2; ++block)
                sources[block][i] =
                    weights + min(first_output<Cfg>(p, tile.n_tile, block) + line, p.n - 1) * p.weights.stride;
            sources[2][i] = p.x.data + u64{Cfg::kGathers ? p.x.gather[row] : row} * p.x.stride + copied_piece() * 16;
        }
    }

    // Starts one `part` of a k-block's copies. K-blocks come in order, and past the last they give zeros.
    EW_DEVICE void copy(const GemmParams& p, u32 stage, u32 k_block, u32 part) {
        // The bounds of transposed weights leave no registers for their addresses.
        if (Cfg::kTransposed && part < 2) return copy_weights<Cfg>(p, tile, {p, tile.group}, stage, k_block, part);
        const u32 target = stage + part * kSliceBytes + swizzled(copied_line(), copied_piece());
        const u32 bytes = k_block * kBlockK<Cfg> + copied_piece() * 8 < p.k ? 16 : 0;
#pragma unroll
        for (u32 i = 0; i < kLines; ++i) {
            copy_async(target + i * kRowStep * kLineBytes, sources[part][i], bytes);
            pin_pointer(sources[part][i] += kLineBytes);
        }
        if (part == 2) close_copy_group();
    }
};

// The operands of sixteen inputs.
template <class Cfg, u32 kWidth>
struct Fragments {
    u32 weights[4][4], rows[kWidth / kRowStep][4];

    // `stage` is that of both warpgroups.
    EW_DEVICE void load(u32 stage, u32 warpgroup, u32 k) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            load_weights<Cfg>(weights[i], stage + i / 2 * kStageBytes<Cfg> + i % 2 * kSliceBytes, k);
#pragma unroll
        for (u32 row = 0; row < kWidth; row += kRowStep)
            load_rows<Cfg>(rows[row / kRowStep], stage + warpgroup * kStageBytes<Cfg>, row, k);
    }

    EW_DEVICE void multiply(Accumulators<Cfg> (&acc)[2]) const {
#pragma unroll
        for (u32 i = 0; i < kWidth / 2; ++i) {
            const u32 eighth = i / 4, block = eighth % 2 ? 3 - i % 4 : i % 4;
            const u32* pair = rows[eighth / 2] + eighth % 2 * 2;
            mma<typename Cfg::Element>(&acc[block / 2][block % 2][4 * eighth], weights[block], pair[0], pair[1]);
        }
    }
};

// The first two k-blocks must be on their way. Each step loads the next one's operands, and starts a part of the
// copies.
template <class Cfg, u32 kWidth>
EW_DEVICE void multiply_tile(const GemmParams& p, Share<Cfg>& share, Accumulators<Cfg> (&acc)[2], u32 base,
                             u32 warpgroup) {
    constexpr u32 kBytes = 2 * kStageBytes<Cfg>;
    const u32 k_blocks = divide_up(p.k, kBlockK<Cfg>);
    u32 read = base, written = base + 2 * kBytes;
    const auto await_stage = [] { wait_for_copies<1>(), sync_warpgroup_pair(kStageBarrier); };
    Fragments<Cfg, kWidth> fragments[2];
    await_stage();
    fragments[0].load(read, warpgroup, 0);
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks; ++k_block) {
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            if (k == 3) {
                await_stage();
                written = read, read = read == base + 2 * kBytes ? base : read + kBytes;
            }
            fragments[1 - k % 2].load(read, warpgroup, (k + 1) % 4);
            if (k < 3) share.copy(p, written + warpgroup * kStageBytes<Cfg>, k_block + 2, k);
            fragments[k % 2].multiply(acc);
        }
    }
    wait_for_copies<0>();
}

template <class Cfg>
EW_DEVICE void sm80_cooperative_gemm(const GemmParams& p) {
    constexpr u32 kStaging = 2 * Cfg::kStages * kStageBytes<Cfg>, kRows = 2 * Cfg::kTileM;
    static_assert(Cfg::kStages == 3 && kStaging + 2 * kStagingBytes<Cfg> == Cfg::kSmemBytes,
                  "plan and kernel disagree on shared memory");
    extern __shared__ __align__(1024) u8 memory[];
    const u32 base = shared_address(memory), warpgroup = warp_index() / 4;
    const Staging staging = {base + kStaging + warpgroup * kStagingBytes<Cfg>, 1 + warpgroup};
    const auto start = [&](u32 work, const SwizzleGroup& swizzle) {
        Share<Cfg> share(p, p.schedule.tile(work, swizzle, kRows), warpgroup);
#pragma unroll
        for (u32 i = 0; i < 6; ++i) share.copy(p, base + (i / 3 * 2 + warpgroup) * kStageBytes<Cfg>, i / 3, i % 3);
        return share;
    };
    follow_previous_kernel();
    SwizzleGroup swizzle = p.schedule.swizzle_group<false>(blockIdx.x, kRows);
    if (!swizzle.rows) return;
    Share<Cfg> share = start(blockIdx.x, swizzle);
    for (u32 next = blockIdx.x + gridDim.x; swizzle.rows; next += gridDim.x) {
        swizzle = p.schedule.swizzle_group<false>(next, kRows);
        Tile tile = share.tile;
        Accumulators<Cfg> acc[2] = {};
        with_width<Cfg::kTileM, kRowStep>(__shfl_sync(kAllLanes, tile.rows, 0), [&](auto width) {
            multiply_tile<Cfg, decltype(width)::value>(p, share, acc, base, warpgroup);
        });
        // The next tile's first k-blocks load during the epilogue. Since the last barrier, only unused operands were
        // read.
        if (swizzle.rows) share = start(next, swizzle);
        tile.n_tile -= warpgroup;
#pragma unroll 1
        for (u32 half = 0; half < 2; ++half, ++tile.n_tile) {
            store_tile<Cfg>(p, tile, acc[0], staging);
#pragma unroll
            for (u32 i = 0; i < Cfg::kTileM; ++i) acc[0][i % 2][i / 2] = acc[1][i % 2][i / 2];
        }
    }
}

// What the GEMM kernels share: their configuration, and the layout of a tile in shared memory.
//
// They compute `out[M, N] = x[M, K] * weights[N, K]^T`. An index along M is a row, along N an output, and along K an
// input. Most kernels have `swap_ab`: weights are the MMA's A operand, in two slices of 64 outputs for each warpgroup,
// and rows are its B operand, whose width each tile chooses. On Hopper, FP8 weights are not swapped, since a scale for
// each column of B would make them a seventh slower.
//
// `kernel.rs` writes the struct `Config`, which templates call `Cfg`:
// - The plan: `kTileM`, `kTileN`, `kThreads`, `kSmemBytes`, and what its architecture's planner adds.
// - The operands: `Element`, the type of the rows; `kMainLoop`; `Decoder`, for low-bit weights; `kTransposed`, for
//   weights stored as [K, N]; `kGathers`; and `kCastsRows`, where the rows are multiplied as FP8.
// - The epilogue: `kGating`; `kNonlinearities`, the activations that it has code for; `kScatters`; and `kOutput`.
//   The bias, the pre-activation store and the cast to FP8 run wherever `EpilogueParams` gives their arrays.
#pragma once
#include "gemm/cuda/common/params.cuh"
#include "ptx/copy.cuh"
#include "ptx/e4m3.cuh"
#include "ptx/stream.cuh"
#include "quant/packed/decoder.cuh"

// A slice is the 64 outputs that one MMA takes. A line is one 128-byte row of a swizzled tile in shared memory, and a
// piece is 16 bytes of it.
constexpr u32 kSliceN = 64;
constexpr u32 kLineBytes = 128;
constexpr u32 kSliceBytes = kSliceN * kLineBytes;
constexpr u32 kWeightTileBytes = 2 * kSliceBytes;
constexpr u32 kScaleK = 128;

enum class MainLoop { kPlain, kFp8, kWgrad, kPacked };

// In a wgrad, each group has its own result, and its own extent of K. `kActivationGradient` is sm90's alone.
enum class Output { kSixteenBit, kFloat, kWgrad, kActivationGradient };

// The L2 policy for a tile's weights. Off 256-byte boundaries, an early eviction has some of them fetched twice.
EW_DEVICE u64 weight_policy(const GemmParams& p, bool sole_reader, bool is_packed) {
    const bool is_aligned = is_packed || (reinterpret_cast<u64>(p.weights.data) | p.weights.stride) % 256 == 0;
    return sole_reader && is_aligned ? evict_first() : evict_normal();
}

template <class Cfg>
constexpr bool kIsFp8 = kElementBytes<typename Cfg::Element> == 1;
template <class Cfg>
constexpr bool kIsWgrad = Cfg::kOutput == Output::kWgrad;
template <class Cfg>
constexpr bool kIsWgrad16 = Cfg::kMainLoop == MainLoop::kWgrad;
template <class Cfg>
constexpr bool kIsPacked = Cfg::kMainLoop == MainLoop::kPacked;
template <class Cfg>
constexpr bool kScalesSums = Cfg::Decoder::kScaling == Scaling::kPerRow || Cfg::Decoder::kScaling == Scaling::kNv;

// What multiplies all the sums of an output.
template <class Cfg, bool kEarly = false>
EW_DEVICE float output_scale(const GemmParams& p, u32 group, u32 output) {
    return Cfg::Decoder::kGain * (kScalesSums<Cfg> ? p.packed.output_scales.real<kEarly>(group, output) : 1.0f);
}

// A stage is one k-block: 128 lines for each tile of weights, then a line for each row. In a 16-bit wgrad the
// rows are laid out as transposed weights are, in blocks of 64 with a line for each input. Low-bit weights have shorter
// lines, and the scales of their groups come last.
template <class Cfg>
constexpr u32 kBlockK = kLineBytes / kElementBytes<typename Cfg::Element>;
template <class Cfg>
constexpr u32 kWeightTiles = Cfg::kTileN / (2 * kSliceN);
template <class Cfg>
constexpr u32 kCodeBytes = kIsPacked<Cfg> ? kBlockK<Cfg> * Cfg::Decoder::kBits / 8 : kLineBytes;
template <class Cfg>
constexpr u32 kGroupBytes = Cfg::Decoder::kStagedScaleBytes;
template <class Cfg>
constexpr u32 kRowsOffset = kWeightTiles<Cfg> * 2 * kSliceN * kCodeBytes<Cfg>;
template <class Cfg>
constexpr u32 kGroupsOffset = kRowsOffset<Cfg> + Cfg::kTileM * kLineBytes;
template <class Cfg>
constexpr u32 kStageBytes = kGroupsOffset<Cfg> + kWeightTiles<Cfg> * 2 * kSliceN * kGroupBytes<Cfg>;

// Where the 128-byte swizzle puts a line's 16-byte piece, from a base that is a multiple of 1024.
EW_DEVICE u32 swizzled(u32 line, u32 piece) { return line * kLineBytes + (piece ^ line % 8) * 16; }

template <class Cfg>
EW_DEVICE u32 first_output(const GemmParams& p, u32 n_tile, u32 block) {
    if constexpr (Cfg::kGating == Gating::kHalves) return block * p.epilogue.width + n_tile * kSliceN;
    return (2 * n_tile + block) * kSliceN;
}

// The part of K that a group's sums run over.
template <class Cfg>
struct Extent {
    u32 first = 0;
    u32 count;

    EW_DEVICE Extent(const GemmParams& p, u32 group) : count(p.k) {
        if (!kIsWgrad<Cfg> || !p.wgrad.extents) return;
        const SwizzleGroup swizzle = p.wgrad.extents[group];
        first = kIsFp8<Cfg> ? swizzle.first_tile * kScaleK : swizzle.first_row;
        count = swizzle.rows;
    }

    // An empty group takes one k-block, of zeros.
    EW_DEVICE u32 k_blocks() const { return divide_up(kIsWgrad<Cfg> ? max(count, 1u) : count, kBlockK<Cfg>); }
    EW_DEVICE u32 start(u32 k_block) const { return first + k_block * kBlockK<Cfg>; }
    // In a 16-bit wgrad, a k-block that is short starts with this many lines of zeros.
    EW_DEVICE u32 missing(u32 k_block) const { return max((k_block + 1) * kBlockK<Cfg>, count) - count; }
};

template <u32 kValue>
struct Constant {
    static constexpr u32 value = kValue;
};

// Calls `body` with the least multiple of `kStep` that holds `rows`, as a `Constant`.
template <u32 kWidth, u32 kStep, class Body>
EW_DEVICE void with_width(u32 rows, const Body& body) {
    if constexpr (kWidth > kStep) {
        if (rows <= kWidth - kStep) return with_width<kWidth - kStep, kStep>(rows, body);
    }
    body(Constant<kWidth>());
}

// Calls `body` with each `Constant` from `kFirst` on and below `kEnd`, while it returns true. A loop of this size is
// not always unrolled, and its indices would then put the accumulators in memory.
template <u32 kFirst, u32 kEnd, class Body>
EW_DEVICE void unrolled_while(const Body& body) {
    if constexpr (kFirst < kEnd) {
        if (body(Constant<kFirst>())) unrolled_while<kFirst + 1, kEnd>(body);
    }
}

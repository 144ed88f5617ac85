// What the GEMM kernels share: their parameters, and the layout of a tile in shared memory.
//
// The operands are swapped: weights are the matrix instructions' M side, in two blocks of 64 outputs, and rows are the
// N side, whose width each tile chooses. A warpgroup owns a whole tile. Only FP8 products are upright, since a scale
// for each column of the N side would make them a seventh slower.
//
// A kernel's `Cfg` gives: `Element`, the type of the rows; the fields of the plan in `plan.rs`; `kTransposed`, for
// weights stored as [inputs, outputs]; `kDecoder`, for low-bit ones; `kEpilogue`; `kGate`; and `kCastsRows`, where
// FP8 weights meet FP8 rows.
#pragma once
#include "base/array.cuh"
#include "numeric/scale.cuh"
#include "gemm/epilogue/gate.cuh"
#include "groups/schedule.cuh"
#include "quant/packed/decode.cuh"
#include "ptx/copy.cuh"
#include "ptx/e4m3.cuh"
#include "ptx/stream.cuh"
#include "ptx/tma.cuh"

constexpr u32 kBlockN = 64;
constexpr u32 kLineBytes = 128;
constexpr u32 kBlockBytes = kBlockN * kLineBytes;
constexpr u32 kWeightTileBytes = 2 * kBlockBytes;
constexpr u32 kScaleK = 128;

enum class MainLoop { kPlain, kScaled, kWgrad, kPacked };

// `kInt4Mixed` has scales of another type than the rows.
enum class Decoder { kNone, kInt4, kInt4Mixed, kFp6, kMxfp4 };

// The last three find their rows through `token_of_row`.
enum class Epilogue : u32 {
    kPlain,
    kFloat,        // FP32 results
    kWgrad,        // each group has its own result, and its own extent of the inputs
    kUngated,      // squared ReLU, if `activates`
    kHalves,       // gated: block 0 holds gates and block 1 their ups
    kInterleaved,  // gated: even outputs are gates and odd ones their ups
};

// A scale for each `block_lines` lines by `kScaleK` inputs. `data` is null where there are none.
struct ScaleArray {
    float* data;
    u64 group_stride;
    u64 line_stride;
    u64 k_block_stride;
    u32 block_lines;

    EW_DEVICE float* of_row(u32 row) const { return data + row * line_stride; }
    EW_DEVICE float* of_output(u32 group, u32 output) const {
        return of_row(output / block_lines) + group * group_stride;
    }
};

// A layer's slots, where there are so few that the small-M kernel needs no sort. Otherwise `count` is 0.
struct Slots {
    Array ids;
    int* rows;  // given to the product that gathers, which writes each slot's row here
    u32 count;
    u32 top_k;
    u32 groups;
};

struct GemmParams {
    TensorMap weights_map;
    TensorMap rows_map;
    const u8* weights;
    u64 weight_stride;  // in bytes, as is the next
    u64 group_stride;
    const u8* x;
    const u32* token_of_row;
    u8* const* row_addresses;     // if given, plain 16-bit results go to these and not to `out`; a null one is left out
    const SwizzleGroup* extents;  // for a wgrad with more than one group
    u64 out_group_stride;
    ScaleArray weight_scales;
    ScaleArray row_scales;
    ScaleArray out_scales;  // given when the activation is cast to E4M3, by `rule`
    PackedParams packed;
    Array bias;
    Array pre_activation;  // gets the values before the activation, which are the result unless it `activates`
    Array out;
    Schedule schedule;
    GateParams gate;
    ScaleRule rule;
    u32 x_row_bytes;
    u32 k;
    u32 n;
    u32 width;           // of a result row
    u32 out_aligned;     // whether result rows start and end on 16-byte boundaries
    u32 out_transposed;  // whether a wgrad is stored as [outputs, rows]
    u32 activates;
    u32 coarse_scales;   // whether each 64 lines of the N side share their scales
    u32 rounds_to_bf16;  // for FP8 rows, whose type does not say
    // For the small-M kernel:
    u32 starts_early;  // whether the previous kernel writes only the rows
    Slots slots;
    Epilogue epilogue;
    u32 splits;
};

// The L2 policy for a tile's weights. Off 256-byte boundaries, an early eviction has some of them fetched twice.
EW_DEVICE u64 weight_policy(const GemmParams& p, bool sole_reader, bool is_packed) {
    const bool is_aligned = is_packed || (reinterpret_cast<u64>(p.weights) | p.weight_stride) % 256 == 0;
    return sole_reader && is_aligned ? evict_first() : evict_normal();
}

template <class Cfg>
constexpr bool kIsFp8 = kElementBytes<typename Cfg::Element> == 1;
template <class Cfg>
constexpr bool kIsWgrad = Cfg::kEpilogue == Epilogue::kWgrad;
template <class Cfg>
constexpr bool kSwapAB = !kIsFp8<Cfg> || kIsWgrad<Cfg>;
template <class Cfg>
constexpr bool kGathers = Cfg::kEpilogue >= Epilogue::kUngated;
template <class Cfg>
constexpr bool kIsWgrad16 = Cfg::kMainLoop == MainLoop::kWgrad;
template <class Cfg>
constexpr bool kIsPacked = Cfg::kMainLoop == MainLoop::kPacked;

// A stage is one k-block of the inputs: 128 lines for each tile of weights, then a line for each row. In `kWgrad` the
// rows are laid out as transposed weights are, in blocks of 64 with a line for each input. Low-bit weights have shorter
// lines, and the scales of their groups come last.
template <class Cfg>
constexpr u32 kBlockK = kLineBytes / kElementBytes<typename Cfg::Element>;
template <class Cfg>
constexpr u32 kWeightTiles = Cfg::kCooperative ? 2 : 1;
template <class Cfg>
constexpr u32 kCodeBytes = !kIsPacked<Cfg>                  ? kLineBytes
                           : Cfg::kDecoder == Decoder::kFp6 ? 48
                                                            : 32;
template <class Cfg>
constexpr u32 kGroupBytes = !kIsPacked<Cfg> || Cfg::kDecoder == Decoder::kFp6 ? 0
                            : Cfg::kDecoder == Decoder::kInt4Mixed            ? 16
                                                                              : 8;
template <class Cfg>
constexpr u32 kRowsOffset = kWeightTiles<Cfg> * 2 * kBlockN * kCodeBytes<Cfg>;
template <class Cfg>
constexpr u32 kGroupsOffset = kRowsOffset<Cfg> + Cfg::kTileM * kLineBytes;
template <class Cfg>
constexpr u32 kStageBytes = kGroupsOffset<Cfg> + kWeightTiles<Cfg> * 2 * kBlockN * kGroupBytes<Cfg>;

// Where the 128-byte swizzle puts a line's 16-byte piece, from a base that is a multiple of 1024.
EW_DEVICE u32 swizzled(u32 line, u32 piece) { return line * kLineBytes + (piece ^ line % 8) * 16; }

template <class Cfg>
EW_DEVICE u32 first_output(const GemmParams& p, u32 n_tile, u32 block) {
    if constexpr (Cfg::kEpilogue == Epilogue::kHalves) return block * p.width + n_tile * kBlockN;
    return (2 * n_tile + block) * kBlockN;
}

// The inputs that a group's products are summed over.
template <class Cfg>
struct Extent {
    u32 first = 0;
    u32 count;

    EW_DEVICE Extent(const GemmParams& p, u32 group) : count(p.k) {
        if (!kIsWgrad<Cfg> || !p.extents) return;
        const SwizzleGroup swizzle = p.extents[group];
        first = kIsFp8<Cfg> ? swizzle.first_tile * kScaleK : swizzle.first_row;
        count = swizzle.rows;
    }

    // An empty group takes one k-block, of zeros.
    EW_DEVICE u32 k_blocks() const { return divide_up(kIsWgrad<Cfg> ? max(count, 1u) : count, kBlockK<Cfg>); }
    EW_DEVICE u32 start(u32 k_block) const { return first + k_block * kBlockK<Cfg>; }
    // In `kWgrad`, a k-block that is short starts with this many lines of zeros.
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

// What the GEMM kernels share: their parameters, and the layout of a tile in shared memory.
//
// The operands are swapped: weights are the matrix instructions' M side, in two blocks of 64 outputs, and rows are the
// N side, whose width each tile chooses. A warpgroup owns a whole tile.
//
// A kernel's `Cfg` gives: `Element`; the fields of the plan in `plan.rs`; `kTransposed`, for weights stored as
// [inputs, outputs]; `kGather`, for rows found through `token_of_row`; `kEpilogue`; and `kGate`.
#pragma once
#include "format/array.cuh"
#include "gemm/cuda/gate.cuh"
#include "gemm/cuda/schedule.cuh"
#include "ptx/copy.cuh"
#include "ptx/tma.cuh"

constexpr u32 kBlockOutputs = 64;
constexpr u32 kStepInputs = 64;
constexpr u32 kLineBytes = 128;
constexpr u32 kBlockBytes = kBlockOutputs * kLineBytes;
constexpr u32 kWeightTileBytes = 2 * kBlockBytes;

enum class Epilogue {
    kPlain,
    kFloat,  // FP32 results
    kRelu2,
    kHalves,       // gated: block 0 holds gates and block 1 their ups
    kInterleaved,  // gated: even outputs are gates and odd ones their ups
};

struct GemmParams {
    TensorMap weights_map;
    TensorMap rows_map;
    const u16* weights;
    u64 weight_stride;
    u64 group_stride;
    const u8* x;
    const u32* token_of_row;
    Array bias;
    Array out;
    Schedule schedule;
    GateParams gate;
    u32 x_row_bytes;
    u32 inputs;
    u32 outputs;
    u32 width;        // of a result row
    u32 out_aligned;  // whether result rows start and end on 16-byte boundaries
};

// A stage is one step of the inputs: 128 lines for each tile of weights, then a line for each row.
template <class Cfg>
constexpr u32 kWeightTiles = Cfg::kPaired ? 2 : 1;
template <class Cfg>
constexpr u32 kRowsOffset = kWeightTiles<Cfg> * kWeightTileBytes;
template <class Cfg>
constexpr u32 kStageBytes = kRowsOffset<Cfg> + Cfg::kTileRows * kLineBytes;

// Where the 128-byte swizzle puts a line's 16-byte piece, from a base that is a multiple of 1024.
EW_DEVICE u32 swizzled(u32 line, u32 piece) { return line * kLineBytes + (piece ^ line % 8) * 16; }

template <class Cfg>
EW_DEVICE u32 first_output(const GemmParams& p, u32 feature_tile, u32 block) {
    if constexpr (Cfg::kEpilogue == Epilogue::kHalves) return block * p.width + feature_tile * kBlockOutputs;
    return (2 * feature_tile + block) * kBlockOutputs;
}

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

// Copies a tile's rows with a warpgroup: eight threads to a line, so each thread serves every sixteenth row.
template <class Cfg>
struct RowCopier {
    u32 source_row[Cfg::kTileRows / kRowStep];
    u32 rows;

    EW_DEVICE RowCopier(const GemmParams& p, const Tile& tile) : rows(tile.rows) {
#pragma unroll
        for (u32 i = 0; i < Cfg::kTileRows / kRowStep; ++i) {
            // The lines that pad a tile to a whole step repeat its last row. Their results are never stored.
            const u32 row = tile.first_row + min(i * kRowStep + line(), rows - 1);
            source_row[i] = Cfg::kGather ? p.token_of_row[row] : row;
        }
    }

    EW_DEVICE void copy(const GemmParams& p, u32 stage, u32 step) const {
        const u32 piece = threadIdx.x % 8, input = step * kStepInputs + piece * 8;
        const bool exists = input < p.inputs;
        const u8* column = p.x + (exists ? input * 2 : 0);
        const u32 target = stage + kRowsOffset<Cfg> + swizzled(line(), piece);
#pragma unroll
        for (u32 i = 0; i < Cfg::kTileRows / kRowStep; ++i) {
            const u8* source = column + static_cast<u64>(source_row[i]) * p.x_row_bytes;
            if (i * kRowStep < rows) copy_async(target + i * kRowStep * kLineBytes, source, exists ? 16 : 0);
        }
    }

    static EW_DEVICE u32 line() { return threadIdx.x % kWarpgroupThreads / 8; }
};

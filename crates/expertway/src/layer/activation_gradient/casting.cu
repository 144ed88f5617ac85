// The activation's gradient for the block recipe. A block takes 128 rows by 128 activations, and casts its three
// results to FP8 while they are in its registers. The activation is gated and common, with all the gates first.
#include "base/activation_gradient.cuh"
#include "quant/cast/cast.cuh"

struct EW_REPR_C CastingGradientParams {
    CastParams wide;    // reads the pre-activation, and casts its gradient
    CastParams narrow;  // reads the gradient of the activation, and casts the weighted activation
    RowGradientParams gradient;
    ActivationParams activation;
};

template <class T>
EW_DEVICE void casting_activation_gradient(const CastingGradientParams& p) {
    __shared__ CastMemory memory;
    follow_previous_kernel();
    const CastTile tile(p.narrow, blockIdx.x);
    if (!tile.rows) return;
    CastTile of_ups = tile;
    of_ups.first_column += p.narrow.columns;
    Patch<T::kIsBF16 ? DType::kBF16 : DType::kF16> gates, ups, grads;
    const auto piece = [](auto& patch, u32 line) -> uint4& { return reinterpret_cast<uint4&>(patch.words[line]); };
    const u32 first_line = 8 * thread_column_piece(), own_piece = tile.first_column / 8 + thread_row_piece();
#pragma unroll
    for (u32 line = 0; line < 8; ++line) {
        const bool exists = first_line + line < tile.rows;
        const u32 row = tile.first_row + first_line + line;
        const uint4* wide = reinterpret_cast<const uint4*>(p.wide.x.row(0, row)) + own_piece;
        piece(gates, line) = exists ? wide[0] : uint4{};
        piece(ups, line) = exists ? wide[p.narrow.columns / 8] : uint4{};
        piece(grads, line) = exists ? reinterpret_cast<const uint4*>(p.narrow.x.row(0, row))[own_piece] : uint4{};
    }
    const u32 own_line = first_line + thread_row_piece() % 8;
    const float own_weight = own_line < tile.rows ? p.gradient.row_weights[tile.first_row + own_line] : 0.0f;
    float own_sum = 0.0f;
    with_derivative<Nonlinearities::kCommon, true>(p.activation, [&](auto activation) {
#pragma unroll
        for (u32 line = 0; line < 8; ++line) {
            const float weight = __shfl_sync(kAllLanes, own_weight, line, kLinePieces);
            const float sum = sum_of_pieces<kLinePieces>(
                differentiate_piece<T>(activation, weight, piece(gates, line), piece(ups, line), piece(grads, line)));
            if (line == thread_row_piece()) own_sum = sum;
        }
    });
    if (thread_row_piece() < 8 && own_line < tile.rows) {
        const u64 row = tile.first_row + own_line;
        p.gradient.partial_sums[row * (p.narrow.columns / kTileSide) + tile.first_column / kTileSide] = own_sum;
    }
#pragma unroll 1
    for (u32 turn = 0; turn < 3; ++turn) {
        cast_patch(turn < 2 ? p.wide : p.narrow, memory, turn == 1 ? of_ups : tile, gates, true, 0.0f, 0.0f);
        gates = ups, ups = grads;
    }
}

// The epilogue of down's dgrad, which goes on through a gated activation. It stores the gradients of the
// pre-activation, and the weighted activation.
//
// The sums are first stored as ever, and each thread then reads its own pieces back from L2 and replaces them. That
// frees the accumulators' registers for loads, and lets a short loop do the work.
#pragma once
#include "gemm/cuda/common/epilogue.cuh"

// Where a thread's pieces lie. It has one in each block of outputs, in every sixteenth row.
struct GradientPieces {
    u32 first_row, rows, first_piece, row_pieces, spread, to_ups;

    EW_DEVICE GradientPieces(const GemmParams& p, const Tile& tile)
        : first_row(tile.first_row + flushed_row()),
          rows(count_between(flushed_row(), tile.rows)),
          first_piece(tile.n_tile * kSummedColumns / 8 + flushed_piece()),
          row_pieces(p.n / 8),
          spread(p.gradient.interleaved ? 2 : 1),
          to_ups(p.gradient.interleaved ? 1 : row_pieces) {}

    EW_DEVICE bool has_row(u32 step) const { return step * kRowStep < rows; }
    EW_DEVICE bool exists(u32 step, u32 block) const { return has_row(step) && piece(block) < row_pieces; }
    EW_DEVICE u64 row(u32 step) const { return first_row + step * kRowStep; }
    EW_DEVICE u32 piece(u32 block) const { return first_piece + block * kSliceN / 8; }
    EW_DEVICE u64 narrow(u32 step, u32 block) const { return row(step) * row_pieces + piece(block); }
    EW_DEVICE u64 gates(u32 step, u32 block) const { return 2 * row(step) * row_pieces + piece(block) * spread; }
};

template <class Cfg, class Function>
EW_DEVICE void differentiate_tile(const GemmParams& p, const Tile& tile, const Function& activation) {
    constexpr u32 kSteps = 3;
    struct Step {
        uint4 gates[2], ups[2], grads[2];
        float weight;
    } steps[kSteps];
    const RowGradientParams& own = p.gradient;
    const GradientPieces at(p, tile);
    uint4* const out = static_cast<uint4*>(p.epilogue.out.data);
    const auto load = [&](Step& step, u32 index) {
        step = {};
        if (at.has_row(index)) step.weight = own.row_weights[at.row(index)];
#pragma unroll
        for (u32 block = 0; block < 2; ++block) {
            const uint4* gates = own.pre_activation + at.gates(index, block);
            load_piece_if(at.exists(index, block), step.gates[block], gates);
            load_piece_if(at.exists(index, block), step.ups[block], gates + at.to_ups);
            load_piece_if(at.exists(index, block), step.grads[block], out + at.narrow(index, block));
        }
    };
    const auto finish = [&](Step& step, u32 index) {
        float sums[2];
#pragma unroll
        for (u32 block = 0; block < 2; ++block) {
            uint4 &gates = step.gates[block], &ups = step.ups[block], &grads = step.grads[block];
            if (own.interleaved) separate(gates, ups);
            sums[block] = differentiate_piece<typename Cfg::Element>(activation, step.weight, gates, ups, grads);
            if (own.interleaved) alternate(gates, ups);
            uint4* target = own.pre_activation_grads + at.gates(index, block);
            store_piece_if(at.exists(index, block), target, gates);
            store_piece_if(at.exists(index, block), target + at.to_ups, ups);
            store_piece_if(at.exists(index, block), out + at.narrow(index, block), grads);
        }
        const float sum = sum_of_pieces<8>(sums[0] + sums[1]);
        if (at.exists(index, 0) && flushed_piece() == 0)
            own.partial_sums[at.row(index) * divide_up(p.n, kSummedColumns) + tile.n_tile] = sum;
    };
#pragma unroll
    for (u32 i = 0; i < kSteps; ++i) load(steps[i], i);
#pragma unroll 1
    for (u32 first = 0; first * kRowStep < tile.rows; first += kSteps) {
#pragma unroll
        for (u32 i = 0; i < kSteps; ++i) {
            if (i && (first + i) * kRowStep >= tile.rows) break;
            finish(steps[i], first + i);
            load(steps[i], first + i + kSteps);
        }
    }
}

template <class Cfg>
EW_DEVICE void store_gradients(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc, Staging staging) {
    add_low_rank<Cfg>(p, tile, acc);
    store_rows<Cfg>(p, tile, acc, staging, p.epilogue.out);
    with_derivative<Nonlinearities::kCommon, true>(
        p.epilogue.activation, [&](auto activation) { differentiate_tile<Cfg>(p, tile, activation); });
}

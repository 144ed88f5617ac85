// Bias, activation and store of one tile, by the warpgroup that holds its accumulators.
//
// `acc[block][8 * step + i]` belongs to output `16 * warp + lane / 4 + 8 * (i / 2 % 2)` of that block, and to row
// `16 * step + 2 * (lane % 4) + i % 2 + 8 * (i / 4)` of the tile. Results are turned the right way round in shared
// memory, and leave in 16-byte pieces.
#pragma once
#include "gemm/cuda/common/low_rank.cuh"
#include "gemm/cuda/common/main_grad.cuh"
#include "gemm/cuda/common/staging.cuh"

template <class Cfg>
using Accumulators = float[2][Cfg::kTileM / 2];

template <class Cfg>
constexpr bool kIsGated = Cfg::kGating != Gating::kNone;

// Calls `body` with `activation`, or with the shorter code for plain SwiGLU where that is the same.
template <class Cfg, Gating kGating, class Function, class Body>
EW_DEVICE void with_shortcut(const GemmParams& p, const Function& activation, const Body& body) {
    if constexpr (kGating == Gating::kHalves && Cfg::kNonlinearities == Nonlinearities::kCommon) {
        if (p.epilogue.activation.is_plain_swiglu) return body(PlainSwiglu{p.epilogue.activation});
    }
    body(activation);
}

struct Identity {
    EW_DEVICE float operator()(float value) const { return value; }
};

template <class Cfg>
EW_DEVICE u32 pack(const GemmParams& p, float low, float high) {
    if constexpr (kIsFp8<Cfg>) {
        return p.epilogue.rounds_to_bf16 ? BF16::pack(low, high) : F16::pack(low, high);
    } else {
        return Cfg::Element::pack(low, high);
    }
}

// This thread's share of 64 results of each of sixteen rows: the activations of both blocks if it is gated, or else
// those of block `part`.
template <class Cfg, Gating kGating, class Function>
EW_DEVICE void finish_step(const GemmParams& p, const Accumulators<Cfg>& acc, u32 step, u32 part,
                           const Function& activation, u32 (&matrices)[4]) {
    const u32 lane = lane_index();
    const float* value[2] = {&acc[0][8 * step], &acc[1][8 * step]};
    if constexpr (kGating == Gating::kInterleaved) {
        // A gate and its up lie four lanes apart. The gate's lane takes the pair among the warp's first eight outputs
        // and the up's lane the pair among the last eight; one more shuffle puts the results in order.
        const bool holds_up = lane / 4 % 2;
        const u32 source_lane = (lane / 4 % 4 * 2 + lane / 16) * 4 + lane % 4;
#pragma unroll
        for (u32 m = 0; m < 4; ++m) {
            float result[2];
#pragma unroll
            for (u32 i = 0; i < 2; ++i) {
                const float first = value[m % 2][m / 2 * 4 + i], last = value[m % 2][m / 2 * 4 + 2 + i];
                const float other = __shfl_xor_sync(kAllLanes, holds_up ? first : last, 4);
                result[i] = activation(holds_up ? other : first, holds_up ? last : other);
            }
            matrices[m] = __shfl_sync(kAllLanes, pack<Cfg>(p, result[0], result[1]), source_lane);
        }
    } else {
        const auto result = [&](u32 i) {
            if constexpr (kGating == Gating::kHalves) {
                return activation(value[0][i], value[1][i]);
            } else {
                return activation(value[part][i]);
            }
        };
#pragma unroll
        for (u32 m = 0; m < 4; ++m) matrices[m] = pack<Cfg>(p, result(2 * m), result(2 * m + 1));
    }
}

// Where this lane stages the matrices of `finish_step`.
EW_DEVICE u32 staged_offset(Gating gating) {
    const u32 lane = lane_index(), warp = threadIdx.x / kWarpLanes % 4, odd_matrix = lane / 8 % 2;
    const u32 column = gating == Gating::kInterleaved ? odd_matrix * 32 + warp * 8 : warp * 16 + odd_matrix * 8;
    return (lane / 16 * 8 + lane % 8) * kStagingPitch + column * 2;
}

// Stores the tile as 16-bit rows of `out`, after `activation`. A round is one buffer of one part. Shared memory answers
// slowly while MMAs run, so four rounds are under way at once: one is stored, the next read back, the next staged and
// the last computed.
template <class Cfg, Target kTarget = Target::kAligned, Gating kGating = Gating::kNone, class Function = Identity>
EW_DEVICE void store_rows(const GemmParams& p, const Tile& tile, const Accumulators<Cfg>& acc, Staging staging,
                          const Array& out, const Function& activation = {}) {
    constexpr bool kGated = kGating != Gating::kNone;
    constexpr u32 kParts = kGated ? 1 : 2, kRows = Cfg::kStagedSteps * kRowStep;
    constexpr u32 kRounds = Cfg::kTileM / kRows * kParts;
    static_assert(Cfg::kTileM % kRows == 0, "a tile is whole buffers");
    Destination to[kParts];
#pragma unroll
    for (u32 part = 0; part < kParts; ++part) {
        to[part] = kGated ? Destination{out, tile.n_tile * kSliceN, p.epilogue.width}
                          : plain_destination<Cfg>(p, out, tile.n_tile, part);
    }
    RowFlusher<Cfg, kParts, kTarget> flusher(p, tile, to);
    const u32 offset = staged_offset(kGating);
    const auto buffer = [&](u32 round) { return staging.buffers + round % 2 * kStagingBytes<Cfg> / 2; };
    u32 matrices[Cfg::kStagedSteps][4];
    const auto finish = [&](auto constant) {
        constexpr u32 kRound = decltype(constant)::value;
#pragma unroll
        for (u32 i = 0; i < Cfg::kStagedSteps; ++i) {
            const u32 step = kRound / kParts * Cfg::kStagedSteps + i;
            with_shortcut<Cfg, kGating>(p, activation, [&](const auto& function) {
                finish_step<Cfg, kGating>(p, acc, step, kRound % kParts, function, matrices[i]);
            });
        }
    };
    const auto stage = [&](u32 round) {
#pragma unroll
        for (u32 i = 0; i < Cfg::kStagedSteps; ++i) {
            store_matrices_transposed(buffer(round) + offset + i * kStagedStepBytes, matrices[i]);
        }
    };
    finish(Constant<0>());
    sync_warpgroup(staging.barrier);  // every warp has finished with whatever the buffers held
    stage(0);
    if constexpr (kRounds > 1) finish(Constant<1>());
    uint4 pieces[2][Cfg::kStagedSteps];
    const auto write = [&](u32 round) { flusher.write(pieces[round % 2], round / kParts * kRows, round % kParts); };
    unrolled_while<0, kRounds>([&](auto constant) {
        constexpr u32 kRound = decltype(constant)::value, kFirstRow = kRound / kParts * kRows;
        sync_warpgroup(staging.barrier);
        read_staged<Cfg>(pieces[kRound % 2], buffer(kRound));
        if constexpr (kRound + 1 < kRounds) stage(kRound + 1);
        if constexpr (kRound > 0) write(kRound - 1);
        if constexpr (kRound + 2 < kRounds) {
            if (!kGated || kFirstRow + 2 * kRows < tile.rows) finish(Constant<kRound + 2>());
        }
        const bool is_last = kRound + 1 == kRounds || ((kRound + 1) % kParts == 0 && kFirstRow + kRows >= tile.rows);
        if (is_last) write(kRound);
        return !is_last;
    });
}

// Stores the tile as it lies in the accumulators, with a row of `out` for each output. Each warp stages its own sixteen
// outputs, 64 of the tile's rows at a time.
template <class Cfg>
EW_DEVICE void store_transposed(const GemmParams& p, const Tile& tile, const Accumulators<Cfg>& acc, Staging staging,
                                const Array& out) {
    const u32 warp = threadIdx.x / kWarpLanes % 4;
    sync_warpgroup(staging.barrier);
#pragma unroll
    for (u32 block = 0; block < 2; ++block) {
        const u32 output = first_output<Cfg>(p, tile.n_tile, block) + warp * 16;
#pragma unroll
        for (u32 first = 0; first < Cfg::kTileM; first += 64) {
            u32 pairs[16];
#pragma unroll
            for (u32 i = 0; i < 16; ++i)
                pairs[i] = pack<Cfg>(p, acc[block][first / 2 + 2 * i], acc[block][first / 2 + 2 * i + 1]);
            store_lines(pairs, staging.buffers + warp * kStagedStepBytes,
                        lines_of<u16>(out, output, count_between(output, p.n)), tile.first_row + first,
                        tile.first_row + tile.rows);
        }
    }
}

template <class Cfg>
EW_DEVICE u32 output_of(const GemmParams& p, const Tile& tile, u32 block, u32 index) {
    const u32 line = threadIdx.x / kWarpLanes % 4 * 16 + lane_index() / 4 + index / 2 % 2 * 8;
    return first_output<Cfg>(p, tile.n_tile, block) + line;
}

// Makes each accumulator `its value * its output's scale + its output's bias`. Either may be left out.
template <class Cfg>
EW_DEVICE void scale_and_shift(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc) {
    float scales[4], biases[4];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        const u32 output = min(output_of<Cfg>(p, tile, i / 2, i % 2 * 2), p.n - 1);
        scales[i] = output_scale<Cfg>(p, tile.group, output);
        biases[i] = p.epilogue.bias.data ? p.epilogue.bias.real(tile.group, output) : -0.0f;
    }
#pragma unroll
    for (u32 i = 0; i < Cfg::kTileM; ++i) {
        float& value = acc[i % 2][i / 2];
        value = fmaf(value, scales[i % 2 * 2 + i / 4 % 2], biases[i % 2 * 2 + i / 4 % 2]);
    }
}

template <class Cfg>
EW_DEVICE void add_low_rank(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc) {
    for_each_low_rank_step<Cfg>(p, tile.group, tile.first_row, tile.rows, [&](const auto& step) {
        // The rows' numbers would otherwise be worked out once for all tiles, and take the main loop's registers.
        const u32 line = kept(lane_index()) / 4;
        uint2 weights[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) weights[i] = step.of_output(output_of<Cfg>(p, tile, i / 2, i % 2 * 2));
#pragma unroll
        for (u32 first = 0; first < Cfg::kTileM; first += 8) {
            const uint2 row = step.of_row(first + line);
            step.add(acc[0] + first / 2, weights[0], weights[1], row);
            step.add(acc[1] + first / 2, weights[2], weights[3], row);
        }
    });
}

template <class Cfg>
EW_DEVICE void store_floats(const GemmParams& p, const Tile& tile, const Accumulators<Cfg>& acc) {
#pragma unroll
    for (u32 step = 0; step < Cfg::kTileM / kRowStep; ++step) {
        if (step * kRowStep >= tile.rows) break;
#pragma unroll
        for (u32 i = 0; i < 16; ++i) {
            const u32 row = step * kRowStep + lane_index() % 4 * 2 + i % 2 + i / 4 % 2 * 8;
            const u32 output = output_of<Cfg>(p, tile, i / 8, i);
            float* target = p.epilogue.out.row<float>(tile.first_row + row) + output;
            if (row < tile.rows && output < p.epilogue.width) *target = acc[i / 8][8 * step + i % 8];
        }
    }
}

// `store_activations` takes the activation, and returns false to leave it to be stored in 16 bits.
template <class Cfg, class Store>
EW_DEVICE void store_tile(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc, Staging staging,
                          const Store& store_activations) {
    // Outside a branch, the compiler would want a second set of registers for the results.
    constexpr bool kScales = kScalesSums<Cfg> || Cfg::Decoder::kGain != 1.0f;
    if (!kIsWgrad<Cfg> && (p.epilogue.bias.data || (kScales && p.packed.scales.data)))
        scale_and_shift<Cfg>(p, tile, acc);
    if constexpr (!kIsWgrad<Cfg> && Cfg::kOutput != Output::kFloat) add_low_rank<Cfg>(p, tile, acc);
    if constexpr (Cfg::kOutput == Output::kFloat) {
        store_floats<Cfg>(p, tile, acc);
    } else if constexpr (Cfg::kOutput == Output::kSixteenBit && Cfg::kNonlinearities == Nonlinearities::kNone) {
        if constexpr (Cfg::kScatters) {
            if (p.epilogue.row_addresses)
                return store_rows<Cfg, Target::kScattered>(p, tile, acc, staging, p.epilogue.out);
        }
        if (p.epilogue.out_aligned) return store_rows<Cfg>(p, tile, acc, staging, p.epilogue.out);
        store_rows<Cfg, Target::kUnaligned>(p, tile, acc, staging, p.epilogue.out);
    } else if constexpr (kIsWgrad<Cfg>) {
        if (p.wgrad.adds) return add_to_main_grad<Cfg>(p, tile, acc);
        const Array out = {static_cast<u16*>(p.epilogue.out.data) + tile.group * p.wgrad.out_group_stride,
                           p.epilogue.out.row_stride};
        if (p.wgrad.out_transposed) {
            store_transposed<Cfg>(p, tile, acc, staging, out);
        } else {
            store_rows<Cfg>(p, tile, acc, staging, out);
        }
    } else {
        if (p.epilogue.sums.data) store_rows<Cfg>(p, tile, acc, staging, p.epilogue.sums);
        if (!p.epilogue.activates) return;
        with_activation<Cfg::kNonlinearities, kIsGated<Cfg>>(p.epilogue.activation, [&](auto activation) {
            if (!store_activations(activation))
                store_rows<Cfg, Target::kAligned, Cfg::kGating>(p, tile, acc, staging, p.epilogue.out, activation);
        });
    }
}

template <class Cfg>
EW_DEVICE void store_tile(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc, Staging staging) {
    store_tile<Cfg>(p, tile, acc, staging, [](const auto&) { return false; });
}

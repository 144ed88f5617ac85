// Bias, activation, cast and store of an upright tile. Each warp works alone, on sixteen rows of 256 outputs.
//
// `acc[half][32 * block + 4 * eighth + i]` belongs to output `8 * eighth + 2 * (lane % 4) + i % 2` of that block of
// that tile of weights, and to row `lane / 4 + 8 * (i / 2)`.
#pragma once
#include "gemm/cuda/epilogue.cuh"

constexpr u32 kBlockValues = 32, kBlockPairs = kBlockValues / 2;

EW_DEVICE u32 column_in_block(u32 value) { return value / 4 * 8 + lane_index() % 4 * 2 + value % 2; }

// Calls `visit(value, row, output)` for each accumulator.
template <class Cfg, class Visit>
EW_DEVICE void for_each_value(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc, const Visit& visit) {
#pragma unroll
    for (u32 block = 0; block < 4; ++block) {
        const u32 first = first_output<Cfg>(p, tile.feature_tile + block / 2, block % 2);
#pragma unroll
        for (u32 i = 0; i < kBlockValues; ++i) {
            visit(acc[block / 2][block % 2 * kBlockValues + i], lane_index() / 4 + i / 2 % 2 * 8,
                  first + column_in_block(i));
        }
    }
}

// Activation `i` of a tile of weights, in the order of accumulators.
template <class Cfg>
EW_DEVICE float activation_of(const GemmParams& p, const float* acc, u32 i) {
    if constexpr (Cfg::kEpilogue == Epilogue::kHalves) {
        return gated<Cfg::kGate>(p.gate, acc[i], acc[kBlockValues + i]);
    } else if constexpr (Cfg::kEpilogue == Epilogue::kInterleaved) {
        // Of each eight activations a lane makes `lane % 4` and the fourth after it, but holds two that are neighbours.
        const float* low = acc + i / 4 * 8 + i / 2 % 2 * 2;
        const u32 source = lane_index() / 4 * 4 + lane_index() % 2 * 2 + i % 2;
        const float early = __shfl_sync(kAllLanes, gated<Cfg::kGate>(p.gate, low[0], low[1]), source);
        const float late = __shfl_sync(kAllLanes, gated<Cfg::kGate>(p.gate, low[4], low[5]), source);
        return lane_index() % 4 < 2 ? early : late;
    } else {
        const float positive = at_least(acc[i], 0.0f);
        return positive * positive;
    }
}

// Casts 128 activations of each row, from `first_column` on, to E4M3.
template <class T>
EW_DEVICE void store_cast(const GemmParams& p, const Tile& tile, const u32* pairs, u32 first_column, u32 buffer) {
    const u32 columns = count_between(first_column, p.width);
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
        const u32 row = lane_index() / 4 + 8 * half;
        float magnitude = 0.0f, scale;
#pragma unroll
        for (u32 i = half; i < 2 * kBlockPairs; i += 2) {
            if (i / 4 * 16 < columns)
                magnitude = fmaxf(magnitude, fmaxf(fabsf(T::low(pairs[i])), fabsf(T::high(pairs[i]))));
        }
        magnitude = fmaxf(magnitude, __shfl_xor_sync(kAllLanes, magnitude, 1));
        magnitude = fmaxf(magnitude, __shfl_xor_sync(kAllLanes, magnitude, 2));
        const float multiplier = scaling(p.rule, magnitude, scale);
        if (lane_index() % 4 == 0 && row < tile.rows && columns) {
            p.out_scales.of_row(tile.first_row + row)[first_column / kScaleInputs * p.out_scales.step_stride] = scale;
        }
#pragma unroll
        for (u32 i = half; i < 2 * kBlockPairs; i += 2) {
            const u32 codes = pack_e4m3(T::low(pairs[i]) * multiplier, T::high(pairs[i]) * multiplier);
            store_shared_half(buffer + row * kStagingPitch + i / 2 * 8 + lane_index() % 4 * 2, codes);
        }
    }
    flush_lines(buffer, {p.out.row<u8>(tile.first_row) + first_column, p.out.row_stride, tile.rows, columns}, true);
}

template <class Cfg, class T>
EW_DEVICE void store_activations(const GemmParams& p, const Tile& tile, const Accumulators<Cfg>& acc, u32 buffer) {
    constexpr u32 kTileValues = kIsGated<Cfg::kEpilogue> ? kBlockValues : 2 * kBlockValues;
#pragma unroll
    for (u32 first = 0; first < 2 * kTileValues; first += 2 * kBlockValues) {
        const u32 first_column = 2 * (tile.feature_tile * kTileValues + first);
        const auto activation = [&](u32 i) {
            return activation_of<Cfg>(p, acc[(first + i) / kTileValues], i % kTileValues);
        };
        u32 pairs[2 * kBlockPairs];
#pragma unroll
        for (u32 i = 0; i < 2 * kBlockPairs; ++i) pairs[i] = T::pack(activation(2 * i), activation(2 * i + 1));
        if (p.out_scales.data) {
            store_cast<T>(p, tile, pairs, first_column, buffer);
            continue;
        }
#pragma unroll
        for (u32 block = 0; block < 2; ++block) {
            const Destination to = {p.out, first_column + block * kBlockOutputs, p.width};
            store_lines(pairs + block * kBlockPairs, buffer, to, tile.first_row, tile.rows, true);
        }
    }
}

template <class Cfg, class T>
EW_DEVICE void store_rounded(const GemmParams& p, const Tile& tile, const Accumulators<Cfg>& acc, u32 buffer) {
    if (p.kept.data) {
#pragma unroll
        for (u32 block = 0; block < 4; ++block) {
            const float* values = &acc[block / 2][block % 2 * kBlockValues];
            u32 pairs[kBlockPairs];
#pragma unroll
            for (u32 i = 0; i < kBlockPairs; ++i) pairs[i] = T::pack(values[2 * i], values[2 * i + 1]);
            const Destination to = plain_destination<Cfg>(p, p.kept, tile.feature_tile + block / 2, block % 2);
            store_lines(pairs, buffer, to, tile.first_row, tile.rows, kGathers<Cfg> || p.out_aligned);
        }
    }
    // Gradients, which alone are E5M2, meet no activation.
    if constexpr (kGathers<Cfg> && !kIsE5M2<typename Cfg::Element>) {
        if (p.activates) store_activations<Cfg, T>(p, tile, acc, buffer);
    }
}

// `tile` starts at the warp's first row, and `buffer` is its own `kStagedStepBytes`.
template <class Cfg>
EW_DEVICE void store_upright(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc, u32 buffer) {
    if (p.bias.data) {
        for_each_value<Cfg>(p, tile, acc, [&](float& value, u32, u32 output) {
            value += p.bias.real(tile.group, min(output, p.outputs - 1));
        });
    }
    if constexpr (Cfg::kEpilogue == Epilogue::kFloat) {
        for_each_value<Cfg>(p, tile, acc, [&](float value, u32 row, u32 output) {
            if (row < tile.rows && output < p.width) p.out.row<float>(tile.first_row + row)[output] = value;
        });
    } else if (p.rounds_to_bf16) {
        store_rounded<Cfg, BF16>(p, tile, acc, buffer);
    } else {
        store_rounded<Cfg, F16>(p, tile, acc, buffer);
    }
}

// Bias, activation and store of one tile, by the warpgroup that holds its accumulators.
//
// `acc[block][8 * step + i]` belongs to output `16 * warp + lane / 4 + 8 * (i / 2 % 2)` of that block, and to row
// `16 * step + 2 * (lane % 4) + i % 2 + 8 * (i / 4)` of the tile. Results are turned the right way round in shared
// memory, and leave in 16-byte pieces.
#pragma once
#include "gemm/cuda/staging.cuh"

template <class Cfg>
using Accumulators = float[2][Cfg::kTileRows / 2];

template <Epilogue kKind>
constexpr bool kIsGated = kKind == Epilogue::kHalves || kKind == Epilogue::kInterleaved;

template <class Cfg>
EW_DEVICE u32 pack(const GemmParams& p, float low, float high) {
    if constexpr (kIsFp8<Cfg>) {
        return p.rounds_to_bf16 ? BF16::pack(low, high) : F16::pack(low, high);
    } else {
        return Cfg::Element::pack(low, high);
    }
}

// Writes 64 results of each of sixteen rows to `buffer`: the activations of both blocks if it is gated, or else those
// of block `part`.
template <class Cfg, Epilogue kKind>
EW_DEVICE void stage_step(const GemmParams& p, const Accumulators<Cfg>& acc, u32 step, u32 part, u32 buffer) {
    const u32 lane = lane_index(), warp = threadIdx.x / kWarpLanes % 4;
    const u32 row_address = buffer + (lane / 16 * 8 + lane % 8) * kStagingPitch, odd_matrix = lane / 8 % 2;
    const float* value[2] = {&acc[0][8 * step], &acc[1][8 * step]};
    u32 matrices[4];
    if constexpr (kKind == Epilogue::kInterleaved) {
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
                result[i] = gated<Cfg::kGate>(p.gate, holds_up ? other : first, holds_up ? last : other);
            }
            matrices[m] = __shfl_sync(kAllLanes, pack<Cfg>(p, result[0], result[1]), source_lane);
        }
        store_matrices_transposed(row_address + (odd_matrix * 32 + warp * 8) * 2, matrices);
    } else {
        const auto result = [&](u32 i) {
            if constexpr (kIsGated<kKind>) return gated<Cfg::kGate>(p.gate, value[0][i], value[1][i]);
            const float positive = at_least(value[part][i], 0.0f);
            return kKind == Epilogue::kUngated ? positive * positive : value[part][i];
        };
#pragma unroll
        for (u32 m = 0; m < 4; ++m) matrices[m] = pack<Cfg>(p, result(2 * m), result(2 * m + 1));
        store_matrices_transposed(row_address + (warp * 16 + odd_matrix * 8) * 2, matrices);
    }
}

// Fills a buffer from the tile's row `first` on.
template <class Cfg, Epilogue kKind>
EW_DEVICE void stage_rows(const GemmParams& p, const Tile& tile, const Accumulators<Cfg>& acc, u32 first, u32 part,
                          u32 buffer) {
#pragma unroll
    for (u32 i = 0; i < Cfg::kStagedSteps; ++i) {
        const u32 row = first + i * kRowStep;
        if (row >= Cfg::kTileRows || (i && row >= tile.rows)) break;
        stage_step<Cfg, kKind>(p, acc, row / kRowStep, part, buffer + i * kStagedStepBytes);
    }
}

// Stores the tile as 16-bit rows of `out`, after the activation `kKind`, which may be `kPlain`.
template <class Cfg, Epilogue kKind>
EW_DEVICE void store_rows(const GemmParams& p, const Tile& tile, const Accumulators<Cfg>& acc, Staging staging,
                          const Array& out) {
    constexpr u32 kParts = kIsGated<kKind> ? 1 : 2, kRows = Cfg::kStagedSteps * kRowStep;
    const auto destination = [&](u32 part) -> Destination {
        if constexpr (kIsGated<kKind>) return {out, tile.feature_tile * kBlockOutputs, p.width};
        return plain_destination<Cfg>(p, out, tile.feature_tile, part);
    };
    sync_warpgroup(staging.barrier);  // every warp has finished with whatever the buffers held
#pragma unroll
    for (u32 first = 0; first < Cfg::kTileRows; first += kRows) {
        if (first >= tile.rows) break;
#pragma unroll
        for (u32 part = 0; part < kParts; ++part) {
            const u32 buffer = staging.buffers + (first / kRows * kParts + part) % 2 * kStagingBytes<Cfg> / 2;
            stage_rows<Cfg, kKind>(p, tile, acc, first, part, buffer);
            sync_warpgroup(staging.barrier);
            flush<Cfg>(p, tile, first, buffer, destination(part));
        }
    }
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
        const u32 output = first_output<Cfg>(p, tile.feature_tile, block) + warp * 16;
#pragma unroll
        for (u32 first = 0; first < Cfg::kTileRows; first += 64) {
            u32 pairs[16];
#pragma unroll
            for (u32 i = 0; i < 16; ++i)
                pairs[i] = pack<Cfg>(p, acc[block][first / 2 + 2 * i], acc[block][first / 2 + 2 * i + 1]);
            store_lines(pairs, staging.buffers + warp * kStagedStepBytes,
                        {out, tile.first_row + first, tile.first_row + tile.rows}, output,
                        count_between(output, p.outputs), true);
        }
    }
}

template <class Cfg>
EW_DEVICE u32 output_of(const GemmParams& p, const Tile& tile, u32 block, u32 index) {
    const u32 line = threadIdx.x / kWarpLanes % 4 * 16 + lane_index() / 4 + index / 2 % 2 * 8;
    return first_output<Cfg>(p, tile.feature_tile, block) + line;
}

// Replaces each accumulator by `apply(it, its output's entry of values)`.
template <class Cfg, class Apply>
EW_DEVICE void by_output(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc, const Array& values,
                         const Apply& apply) {
#pragma unroll
    for (u32 block = 0; block < 2; ++block) {
        const auto of = [&](u32 i) {
            return values.real(tile.group, min(output_of<Cfg>(p, tile, block, i), p.outputs - 1));
        };
        const float own[2] = {of(0), of(2)};
#pragma unroll
        for (u32 i = 0; i < Cfg::kTileRows / 2; ++i) acc[block][i] = apply(acc[block][i], own[i / 2 % 2]);
    }
}

template <class Cfg>
EW_DEVICE void store_floats(const GemmParams& p, const Tile& tile, const Accumulators<Cfg>& acc) {
#pragma unroll
    for (u32 step = 0; step < Cfg::kTileRows / kRowStep; ++step) {
        if (step * kRowStep >= tile.rows) break;
#pragma unroll
        for (u32 i = 0; i < 16; ++i) {
            const u32 row = step * kRowStep + lane_index() % 4 * 2 + i % 2 + i / 4 % 2 * 8;
            const u32 output = output_of<Cfg>(p, tile, i / 8, i);
            float* target = p.out.row<float>(tile.first_row + row) + output;
            if (row < tile.rows && output < p.width) *target = acc[i / 8][8 * step + i % 8];
        }
    }
}

template <class Cfg>
EW_DEVICE void store_tile(const GemmParams& p, const Tile& tile, Accumulators<Cfg>& acc, Staging staging) {
    if constexpr (Cfg::kDecoder == Decoder::kFp6) {
        by_output<Cfg>(p, tile, acc, p.packed.scales, [](float sum, float scale) { return sum * scale; });
    }
    if (!kIsGradient<Cfg> && p.bias.data) {
        by_output<Cfg>(p, tile, acc, p.bias, [](float sum, float bias) { return sum + bias; });
    }
    if constexpr (Cfg::kEpilogue == Epilogue::kFloat) {
        store_floats<Cfg>(p, tile, acc);
    } else if constexpr (Cfg::kEpilogue == Epilogue::kPlain) {
        store_rows<Cfg, Epilogue::kPlain>(p, tile, acc, staging, p.out);
    } else if constexpr (kIsGradient<Cfg>) {
        const Array out = {static_cast<u16*>(p.out.data) + tile.group * p.out_group_stride, p.out.row_stride};
        if (p.out_transposed) {
            store_transposed<Cfg>(p, tile, acc, staging, out);
        } else {
            store_rows<Cfg, Epilogue::kPlain>(p, tile, acc, staging, out);
        }
    } else {
        if (p.kept.data) store_rows<Cfg, Epilogue::kPlain>(p, tile, acc, staging, p.kept);
        if (!p.activates) return;
        store_rows<Cfg, Cfg::kEpilogue>(p, tile, acc, staging, p.out);
    }
}

// Bias, activation and store of one tile, by the warpgroup that holds its accumulators.
//
// `acc[block][8 * step + i]` belongs to output `16 * warp + lane / 4 + 8 * (i / 2 % 2)` of that block, and to row
// `16 * step + 2 * (lane % 4) + i % 2 + 8 * (i / 4)` of the tile. Results are turned the right way round in shared
// memory, sixteen rows at a time, and leave in 16-byte pieces.
#pragma once
#include "gemm/cuda/gemm.cuh"

template <class Cfg>
constexpr bool kIsGated = Cfg::kEpilogue == Epilogue::kHalves || Cfg::kEpilogue == Epilogue::kInterleaved;

// A tile's results are stored in parts of 64 features.
template <class Cfg>
constexpr u32 kParts = kIsGated<Cfg> ? 1 : 2;

// Two buffers of sixteen rows of 64 results. The padding spreads a matrix's rows over all banks.
constexpr u32 kStagingPitch = kLineBytes + 16;
constexpr u32 kStagingBytes = 2 * kRowStep * kStagingPitch;

// Writes one part of sixteen rows of results to `buffer`, given their biased values for both blocks.
template <class Cfg>
EW_DEVICE void stage_step(const GemmParams& p, const float (&value)[2][8], u32 part, u32 buffer) {
    using T = typename Cfg::Element;
    const u32 lane = lane_index(), warp = threadIdx.x / kWarpLanes % 4;
    const u32 row_address = buffer + (lane / 16 * 8 + lane % 8) * kStagingPitch, odd_matrix = lane / 8 % 2;
    u32 matrices[4];
    if constexpr (Cfg::kEpilogue == Epilogue::kInterleaved) {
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
            matrices[m] = __shfl_sync(kAllLanes, T::pack(result[0], result[1]), source_lane);
        }
        store_matrices_transposed(row_address + (odd_matrix * 32 + warp * 8) * 2, matrices);
    } else {
        const auto result = [&](u32 i) {
            if constexpr (kIsGated<Cfg>) return gated<Cfg::kGate>(p.gate, value[0][i], value[1][i]);
            const float positive = at_least(value[part][i], 0.0f);
            return Cfg::kEpilogue == Epilogue::kRelu2 ? positive * positive : value[part][i];
        };
#pragma unroll
        for (u32 m = 0; m < 4; ++m) matrices[m] = T::pack(result(2 * m), result(2 * m + 1));
        store_matrices_transposed(row_address + (warp * 16 + odd_matrix * 8) * 2, matrices);
    }
}

// Stores the first `count` of eight 16-bit values, to an address of any alignment.
EW_DEVICE void store_elements(u16* target, uint4 piece, u32 count) {
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) {
        target[i] = piece.x;
        piece = make_uint4(__funnelshift_r(piece.x, piece.y, 16), __funnelshift_r(piece.y, piece.z, 16),
                           __funnelshift_r(piece.z, piece.w, 16), piece.w >> 16);
    }
}

// Copies one part of the sixteen staged rows from `first` on to the output.
template <class Cfg>
EW_DEVICE void flush_step(const GemmParams& p, const Tile& tile, u32 first, u32 part, u32 buffer) {
    const u32 row = threadIdx.x % kWarpgroupThreads / 8, piece = threadIdx.x % 8;
    const u32 feature = (tile.feature_tile * kParts<Cfg> + part) * kBlockOutputs + piece * 8;
    const uint4 values = load_shared(buffer + row * kStagingPitch + piece * 16);
    u16* target = static_cast<u16*>(p.out.data) + (tile.first_row + first + row) * p.out.row_stride + feature;
    if (first + row >= tile.rows || feature >= p.width) return;
    if (Cfg::kEpilogue != Epilogue::kPlain || p.out_aligned) {
        *reinterpret_cast<uint4*>(target) = values;
    } else {
        store_elements(target, values, min(p.width - feature, 8u));
    }
}

// `staging` is `kStagingBytes` of shared memory and `barrier` a named barrier, both this warpgroup's own.
template <class Cfg>
EW_DEVICE void store_tile(const GemmParams& p, const Tile& tile, const float (&acc)[2][Cfg::kTileRows / 2], u32 staging,
                          u32 barrier) {
    const auto output = [&](u32 block, u32 half) {
        return first_output<Cfg>(p, tile.feature_tile, block) + threadIdx.x / kWarpLanes % 4 * 16 + lane_index() / 4 +
               half * 8;
    };
    float bias[2][2] = {};
    if (p.bias.data) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            bias[i / 2][i % 2] = p.bias.real(tile.group, min(output(i / 2, i % 2), p.outputs - 1));
    }
    sync_warpgroup(barrier);  // every warp has finished with whatever `staging` held
#pragma unroll
    for (u32 step = 0; step < Cfg::kTileRows / kRowStep; ++step) {
        if (step * kRowStep >= tile.rows) break;
        float value[2][8];
#pragma unroll
        for (u32 i = 0; i < 16; ++i) value[i / 8][i % 8] = acc[i / 8][8 * step + i % 8] + bias[i / 8][i / 2 % 2];

        if constexpr (Cfg::kEpilogue == Epilogue::kFloat) {
#pragma unroll
            for (u32 i = 0; i < 16; ++i) {
                const u32 row = step * kRowStep + lane_index() % 4 * 2 + i % 2 + i / 4 % 2 * 8;
                const u32 feature = output(i / 8, i / 2 % 2);
                float* target = static_cast<float*>(p.out.data) + (tile.first_row + row) * p.out.row_stride + feature;
                if (row < tile.rows && feature < p.width) *target = value[i / 8][i % 8];
            }
        } else {
#pragma unroll
            for (u32 part = 0; part < kParts<Cfg>; ++part) {
                const u32 buffer = staging + (step * kParts<Cfg> + part) % 2 * kRowStep * kStagingPitch;
                stage_step<Cfg>(p, value, part, buffer);
                sync_warpgroup(barrier);
                flush_step<Cfg>(p, tile, step * kRowStep, part, buffer);
            }
        }
    }
}

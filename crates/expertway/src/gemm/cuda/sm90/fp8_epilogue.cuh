// Bias, activation, cast and store of an FP8 tile, which has no `swap_ab`. A warp has sixteen rows of 256 outputs,
// or of 128 in a split tile.
//
// `acc[half][32 * block + 4 * eighth + i]` belongs to output `8 * eighth + 2 * (lane % 4) + i % 2` of that block of
// that tile of weights, and to row `lane / 4 + 8 * (i / 2)`.
#pragma once
#include "gemm/cuda/common/epilogue.cuh"
#include "ptx/pairs.cuh"

constexpr u32 kBlockValues = 32, kBlockPairs = kBlockValues / 2;

// A warp's rows of a tile. If that is split, it has only `acc[0]`, and the same warp of the other warpgroup has the
// rest.
struct WarpTile : Tile {
    bool is_split;
};

// The greater of this lane's `magnitude` and that of the same row in the other half of a split tile. They meet in the
// padding of the two warps' buffers.
EW_DEVICE float with_other_half(float magnitude, u32 row, u32 buffer) {
    constexpr u32 kFirstBarrier = 6, kWarps = kWarpgroupThreads / kWarpLanes, kDistance = kWarps * kStagedStepBytes;
    const u32 warp = warp_index(), own = buffer + row * kStagingPitch + kLineBytes;
    if (lane_index() % 4 < 2) store_shared_word(own, __float_as_uint(magnitude));
    sync_warp_pair(kFirstBarrier + warp % kWarps);
    const u32 other = load_shared_word(warp < kWarps ? own + kDistance : own - kDistance);
    sync_warp_pair(kFirstBarrier + warp % kWarps);
    return fmaxf(magnitude, __uint_as_float(other));
}

EW_DEVICE u32 column_in_block(u32 value) { return value / 4 * 8 + lane_index() % 4 * 2 + value % 2; }

// Calls `visit(value, row, output)` for each accumulator.
template <class Cfg, class Visit>
EW_DEVICE void for_each_value(const GemmParams& p, const WarpTile& tile, Accumulators<Cfg>& acc, const Visit& visit) {
#pragma unroll
    for (u32 block = 0; block < 4; ++block) {
        if (block == 2 && tile.is_split) break;
        const u32 first = first_output<Cfg>(p, tile.n_tile + block / 2, block % 2);
#pragma unroll
        for (u32 i = 0; i < kBlockValues; ++i) {
            visit(acc[block / 2][block % 2 * kBlockValues + i], lane_index() / 4 + i / 2 % 2 * 8,
                  first + column_in_block(i));
        }
    }
}

template <class Cfg>
EW_DEVICE void add_low_rank_unswapped(const GemmParams& p, const WarpTile& tile, Accumulators<Cfg>& acc) {
    for_each_low_rank_step<Cfg>(p, tile.group, tile.first_row, tile.rows, [&](const auto& step) {
        const uint2 top = step.of_row(lane_index() / 4), bottom = step.of_row(lane_index() / 4 + 8);
#pragma unroll
        for (u32 block = 0; block < 4; ++block) {
            const u32 first = first_output<Cfg>(p, tile.n_tile + block / 2, block % 2) + lane_index() / 4;
#pragma unroll
            for (u32 i = 0; i < kBlockValues; i += 4)
                step.add(&acc[block / 2][block % 2 * kBlockValues + i], top, bottom, step.of_output(first + 2 * i));
        }
    });
}

// Activation `i` of a tile of weights, in the order of accumulators.
template <class Cfg, class Function>
EW_DEVICE float activation_of(const Function& activation, const float* acc, u32 i) {
    if constexpr (Cfg::kGating == Gating::kHalves) {
        return activation(acc[i], acc[kBlockValues + i]);
    } else if constexpr (Cfg::kGating == Gating::kInterleaved) {
        // Of each eight activations a lane makes `lane % 4` and the fourth after it, but holds two that are neighbours.
        const float* low = acc + i / 4 * 8 + i / 2 % 2 * 2;
        const u32 source = lane_index() / 4 * 4 + lane_index() % 2 * 2 + i % 2;
        const float early = __shfl_sync(kAllLanes, activation(low[0], low[1]), source);
        const float late = __shfl_sync(kAllLanes, activation(low[4], low[5]), source);
        return lane_index() % 4 < 2 ? early : late;
    } else {
        return activation(acc[i]);
    }
}

// Casts 128 activations of each row, from `first_column` on, to E4M3. Of those that are `shared` with another warp,
// this one has 64.
template <class T>
EW_DEVICE void store_cast(const GemmParams& p, const WarpTile& tile, const u32* pairs, u32 first_column, bool shared,
                          u32 buffer) {
    const u32 end = shared ? min(first_column + kSliceN, p.epilogue.width) : p.epilogue.width,
              columns = count_between(first_column, end);
    u32 own[2][kBlockPairs];  // by row
#pragma unroll
    for (u32 i = 0; i < 2 * kBlockPairs; ++i) own[i % 2][i / 2] = pairs[i];
    if (columns < kScaleK) {
#pragma unroll
        for (u32 i = 0; i < 2 * kBlockPairs; ++i) own[i % 2][i / 2] = i / 4 * 16 < columns ? pairs[i] : 0;
    }
    // A quad's lanes `0` and `1` each work out one row's scale.
    const float magnitudes[2] = {greatest_in_quad<T, kBlockPairs>(own[0]), greatest_in_quad<T, kBlockPairs>(own[1])};
    const u32 row = lane_index() / 4 + lane_index() % 2 * 8;
    float scale, magnitude = lane_index() % 2 ? magnitudes[1] : magnitudes[0];
    if (shared) magnitude = with_other_half(magnitude, row, buffer);
    const float multiplier = scaling(p.epilogue.cast_rule, magnitude, scale);
    if (lane_index() % 4 < 2 && row < tile.rows && columns && first_column % kScaleK == 0) {
        p.epilogue.cast_scales.of_row(tile.first_row +
                                      row)[first_column / kScaleK * p.epilogue.cast_scales.k_block_stride] = scale;
    }
    const float multipliers[2] = {__shfl_sync(kAllLanes, multiplier, 0, 4), __shfl_sync(kAllLanes, multiplier, 1, 4)};
    const auto codes = [&](u32 half, u32 i) {
        return pack_e4m3(T::low(own[half][i]) * multipliers[half], T::high(own[half][i]) * multipliers[half]);
    };
    u32 words[kBlockPairs];
#pragma unroll
    for (u32 i = 0; i < kBlockPairs; ++i) words[i] = codes(i % 2, i / 2 * 2) | codes(i % 2, i / 2 * 2 + 1) << 16;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) store_square(buffer + i * 32, kStagingPitch, words + 4 * i);
    // Each word of a staged piece has two of its first eight codes, and then two of its last eight.
    flush_lines<true>(buffer, lines_of<u8>(p.epilogue.out, tile.first_row, tile.rows), first_column, end, [](uint4 v) {
        return make_uint4(__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410), __byte_perm(v.x, v.y, 0x7632),
                          __byte_perm(v.z, v.w, 0x7632));
    });
}

// A thread's activations in one tile of weights.
template <class Cfg>
constexpr u32 kTileValues = kIsGated<Cfg> ? kBlockValues : 2 * kBlockValues;

// Rounds two blocks of this thread's activations, from its `first` on.
template <class Cfg, class T>
EW_DEVICE void activate(const GemmParams& p, const Accumulators<Cfg>& acc, u32 first, u32 (&pairs)[2 * kBlockPairs]) {
    const auto round = [&](const auto& activation) {
        const auto result = [&](u32 i) {
            return activation_of<Cfg>(activation, acc[(first + i) / kTileValues<Cfg>], i % kTileValues<Cfg>);
        };
#pragma unroll
        for (u32 i = 0; i < 2 * kBlockPairs; ++i) pairs[i] = T::pack(result(2 * i), result(2 * i + 1));
    };
    with_activation<Cfg::kNonlinearities, kIsGated<Cfg>>(
        p.epilogue.activation, [&](auto activation) { with_shortcut<Cfg, Cfg::kGating>(p, activation, round); });
}

template <class Cfg, class T>
EW_DEVICE void store_activations(const GemmParams& p, const WarpTile& tile, const Accumulators<Cfg>& acc, u32 buffer) {
#pragma unroll
    for (u32 first = 0; first < 2 * kTileValues<Cfg>; first += 2 * kBlockValues) {
        if (first && tile.is_split) break;
        const bool shared = kIsGated<Cfg> && tile.is_split;
        const u32 first_column = 2 * (tile.n_tile * kTileValues<Cfg> + first);
        u32 pairs[2 * kBlockPairs];
        activate<Cfg, T>(p, acc, first, pairs);
        if (p.epilogue.cast_scales.data) {
            store_cast<T>(p, tile, pairs, first_column, shared, buffer);
            continue;
        }
#pragma unroll
        for (u32 block = 0; block < 2; ++block) {
            if (block && shared) break;
            store_lines(pairs + block * kBlockPairs, buffer, lines_of<u16>(p.epilogue.out, tile.first_row, tile.rows),
                        first_column + block * kSliceN, p.epilogue.width);
        }
    }
}

template <class Cfg, class T, bool kAligned, class Lines>
EW_DEVICE void store_sums(const GemmParams& p, const WarpTile& tile, const Accumulators<Cfg>& acc, u32 buffer,
                          const Lines& lines) {
#pragma unroll
    for (u32 block = 0; block < 4; ++block) {
        if (block == 2 && tile.is_split) break;
        const float* values = &acc[block / 2][block % 2 * kBlockValues];
        u32 pairs[kBlockPairs];
#pragma unroll
        for (u32 i = 0; i < kBlockPairs; ++i) pairs[i] = T::pack(values[2 * i], values[2 * i + 1]);
        const Destination to = plain_destination<Cfg>(p, p.epilogue.sums, tile.n_tile + block / 2, block % 2);
        store_lines<kAligned>(pairs, buffer, lines, to.first_column, to.end_column);
    }
}

template <class Cfg, class T>
EW_DEVICE void store_rounded(const GemmParams& p, const WarpTile& tile, const Accumulators<Cfg>& acc, u32 buffer) {
    const StridedLines lines = lines_of<u16>(p.epilogue.sums, tile.first_row, tile.rows);
    if constexpr (Cfg::kScatters) {
        if (p.epilogue.row_addresses) {
            return store_sums<Cfg, T, true>(p, tile, acc, buffer,
                                            ScatteredLines(p.epilogue.row_addresses + tile.first_row, tile.rows));
        }
    }
    // The results of gathered rows are always aligned.
    if constexpr (!Cfg::kGathers) {
        if (!p.epilogue.out_aligned) return store_sums<Cfg, T, false>(p, tile, acc, buffer, lines);
    }
    if (p.epilogue.sums.data) store_sums<Cfg, T, true>(p, tile, acc, buffer, lines);
    if constexpr (Cfg::kNonlinearities != Nonlinearities::kNone) {
        if (p.epilogue.activates) store_activations<Cfg, T>(p, tile, acc, buffer);
    }
}

// `tile` starts at the warp's first row, and `buffer` is its own `kStagedStepBytes`.
template <class Cfg>
EW_DEVICE void store_warp_tile(const GemmParams& p, const WarpTile& tile, Accumulators<Cfg>& acc, u32 buffer) {
    if (p.epilogue.bias.data) {
        for_each_value<Cfg>(p, tile, acc, [&](float& value, u32, u32 output) {
            value += p.epilogue.bias.real(tile.group, min(output, p.n - 1));
        });
    }
    if constexpr (Cfg::kOutput != Output::kFloat) add_low_rank_unswapped<Cfg>(p, tile, acc);
    if constexpr (Cfg::kOutput == Output::kFloat) {
        for_each_value<Cfg>(p, tile, acc, [&](float value, u32 row, u32 output) {
            if (row < tile.rows && output < p.epilogue.width)
                p.epilogue.out.row<float>(tile.first_row + row)[output] = value;
        });
    } else if (p.epilogue.rounds_to_bf16) {
        store_rounded<Cfg, BF16>(p, tile, acc, buffer);
    } else {
        store_rounded<Cfg, F16>(p, tile, acc, buffer);
    }
}

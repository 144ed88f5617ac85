// The gradient of a factor: for each expert, `out[rank][column]` is the sum over its rows of
// `shrunk[row][rank] * x[row][column]`. The time is that of reading `x`, so a block takes 64 of its columns by sixteen
// ranks, straight from global memory, and its warps split the rows. Their sums are added in a fixed order.
//
// A lane loads a piece of each of four rows, and pairs the rows up for eight MMAs, one for each column of its piece.
#include "base/strided.cuh"
#include "layer/lora/rows.cuh"
#include "ptx/copy.cuh"

struct EW_REPR_C LoraWgradParams {
    SortedRows x;
    Array shrunk;
    const float* row_weights;  // if given, they multiply `shrunk`
    Strided out;               // [experts, rank, columns]
};

constexpr u32 kWgradColumns = 64;

// The low or the high halves of two words.
EW_DEVICE u32 halves(u32 first, u32 second, bool high) { return __byte_perm(first, second, high ? 0x7632 : 0x5410); }

template <class T>
EW_DEVICE void lora_wgrad(const LoraWgradParams& p) {
    constexpr u32 kOwnRows = kWarpLanes / 4;
    __shared__ float partial[kLoraWarps][kRankStep][kWgradColumns + 1];
    const u32 lane = lane_index(), warp = warp_index(), steps = divide_up(p.out.shape[1], kRankStep);
    const u32 strips = divide_up(p.out.shape[2], kWgradColumns), first_rank = blockIdx.x % steps * kRankStep;
    const u32 first_column = blockIdx.x / steps % strips * kWgradColumns, piece = first_column / 8 + lane / 4;
    follow_previous_kernel();
    const RowSpan span = p.x.of_expert(blockIdx.x / steps / strips);

    // Each lane looks up one of a batch's rows, a batch ahead, so that no batch waits for that.
    u32 source_row = 0;
    float row_weight = 1.0f;
    const auto look_up = [&](u32 first) {
        if (first + lane >= span.count) return;
        source_row = p.x.source(span.first + first + lane);
        if (p.row_weights) row_weight = p.row_weights[span.first + first + lane];
    };
    look_up(warp * kWarpLanes);
    float sums[8][4] = {};
#pragma unroll 1
    for (u32 first = warp * kWarpLanes; first < span.count; first += kLoraWarps * kWarpLanes) {
        u32 shrunk[kOwnRows];
        uint4 loaded[kOwnRows] = {};
        const float own_weight = row_weight;
#pragma unroll
        for (u32 i = 0; i < kOwnRows; ++i) {
            const u32 index = first + 4 * i + lane % 4;
            const u16* source = p.x.values.row<u16>(__shfl_sync(kAllLanes, source_row, 4 * i + lane % 4));
            load_piece_if(index < span.count && piece < p.x.pieces, loaded[i], source + 8 * piece);
            const u16* ranks = p.shrunk.row<u16>(span.first + min(index, span.count - 1)) + first_rank;
            shrunk[i] = reinterpret_cast<const u32*>(ranks)[lane / 4];
        }
        look_up(first + kLoraWarps * kWarpLanes);
#pragma unroll
        for (u32 i = 0; i < kOwnRows; ++i) {
            const float weight = __shfl_sync(kAllLanes, own_weight, 4 * i + lane % 4);
            const u32 weighted = T::pack(weight * T::low(shrunk[i]), weight * T::high(shrunk[i]));
            shrunk[i] = first + 4 * i + lane % 4 < span.count ? weighted : 0;
        }
#pragma unroll
        for (u32 i = 0; i < kOwnRows; i += 4) {
            const u32* own = shrunk + i;
            const u32 ranks[4] = {halves(own[0], own[1], false), halves(own[0], own[1], true),
                                  halves(own[2], own[3], false), halves(own[2], own[3], true)};
#pragma unroll
            for (u32 column = 0; column < 8; ++column) {
                const auto word = [&](u32 row) { return reinterpret_cast<const u32*>(loaded + i + row)[column / 2]; };
                mma<T>(sums[column], ranks, halves(word(0), word(1), column % 2), halves(word(2), word(3), column % 2));
            }
        }
    }
#pragma unroll
    for (u32 i = 0; i < 32; ++i)
        partial[warp][lane / 4 * 2 + i / 2 % 2][(lane % 4 * 2 + i % 2) * 8 + i / 4] = sums[i / 4][i % 4];
    __syncthreads();
    const bool by_ranks = p.out.strides[1] < p.out.strides[2];
#pragma unroll 2
    for (u32 i = threadIdx.x; i < kRankStep * kWgradColumns; i += kLoraWarps * kWarpLanes) {
        const u32 rank = by_ranks ? i % kRankStep : i / kWgradColumns;
        const u32 column = by_ranks ? i / kRankStep : i % kWgradColumns;
        float sum = 0.0f;
#pragma unroll
        for (const auto& of_warp : partial) sum += of_warp[rank][column];
        if (p.out.holds(span.expert, first_rank + rank, first_column + column))
            p.out.set_real(span.expert, first_rank + rank, first_column + column, sum);
    }
}

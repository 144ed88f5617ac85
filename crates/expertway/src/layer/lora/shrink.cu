// Multiplies rows by their expert's first factor. The time is that of reading the rows, so a block takes 64 of them by
// sixteen ranks, straight from global memory, and its warps split K. Their sums are added in a fixed order.
//
// A lane loads whole pieces of 16 bytes, which gives an MMA its inputs in another order, but the same for both
// operands.
#include "layer/lora/rows.cuh"

struct EW_REPR_C ShrinkParams {
    SortedRows x;
    const uint4* factor;  // [experts, rank, K], dense
    Array out;
    Array adapter_ids;  // if given, a token keeps only the ranks of its adapter
    const u32* token_of_row;
    u32 adapters;
    u32 adapter_rank;
    u32 rank;  // of all adapters, padded to whole steps
    float scale;
};

constexpr u32 kShrinkRows = 64;

// What a row's sum at `rank` is multiplied by. It is NaN for an adapter that does not exist.
EW_DEVICE float multiplier(const ShrinkParams& p, u32 row, u32 rank) {
    if (!p.adapter_ids.data) return p.scale;
    const i64 id = p.adapter_ids.integer(p.token_of_row[row]);
    return id >= p.adapters ? __int_as_float(0x7fffffff) : id == rank / p.adapter_rank ? p.scale : 0.0f;
}

template <class T>
EW_DEVICE void lora_shrink(const ShrinkParams& p) {
    constexpr u32 kLines = kShrinkRows / 8, kBatch = 2, kOwn = kShrinkRows * kRankStep / (kLoraWarps * kWarpLanes);
    __shared__ float partial[kLoraWarps][kShrinkRows][kRankStep + 8];
    const u32 lane = lane_index(), warp = warp_index(), steps = p.rank / kRankStep;
    const u32 first_rank = blockIdx.x % steps * kRankStep;
    follow_previous_kernel();
    const RowSpan tile = p.x.tile(blockIdx.x / steps, kShrinkRows);
    if (!tile.count) return;

    // Each thread stores a piece of one row.
    const u32 own_row = threadIdx.x / 2, own_rank = threadIdx.x % 2 * kOwn;
    float multipliers[kOwn];
    const auto find_multipliers = [&] {
        bool any = false;
#pragma unroll
        for (u32 i = 0; i < kOwn; ++i) {
            multipliers[i] = multiplier(p, tile.first + min(own_row, tile.count - 1), first_rank + own_rank + i);
            any |= multipliers[i] != 0.0f;
        }
        return any;
    };
    const u32 pieces = !p.adapter_ids.data || __syncthreads_or(find_multipliers()) ? p.x.pieces : 0;

    // Rows that do not exist repeat the last.
    const uint4* lines[kLines + 2];
#pragma unroll
    for (u32 i = 0; i < kLines; ++i) lines[i] = p.x.row(tile.first + min(8 * i + lane / 4, tile.count - 1));
    lines[kLines] = p.factor + (u64{tile.expert} * p.rank + first_rank + lane / 4) * p.x.pieces;
    lines[kLines + 1] = lines[kLines] + 8 * p.x.pieces;
    float sums[kLines / 2][2][4] = {};
#pragma unroll 1
    for (u32 first = warp * 4 * kBatch; first < pieces; first += kLoraWarps * 4 * kBatch) {
        uint4 loaded[kBatch][kLines + 2];
#pragma unroll
        for (u32 i = 0; i < kBatch * (kLines + 2); ++i) {
            const u32 piece = first + i % kBatch * 4 + lane % 4;
            loaded[i % kBatch][i / kBatch] = piece < pieces ? lines[i / kBatch][piece] : uint4{};
        }
#pragma unroll
        for (u32 i = 0; i < kBatch * kLines; ++i) {
            const u32 block = i / 2 % (kLines / 2);
            const uint4* own = loaded[i / kLines];
            const uint4 top = own[2 * block], bottom = own[2 * block + 1], factor = own[kLines + i % 2];
            mma<T>(sums[block][i % 2], {top.x, bottom.x, top.y, bottom.y}, factor.x, factor.y);
            mma<T>(sums[block][i % 2], {top.z, bottom.z, top.w, bottom.w}, factor.z, factor.w);
        }
    }
#pragma unroll
    for (u32 i = 0; i < 4 * kLines; ++i) {
        partial[warp][i / 8 * 16 + i / 2 % 2 * 8 + lane / 4][i / 4 % 2 * 8 + lane % 4 * 2 + i % 2] =
            sums[i / 8][i / 4 % 2][i % 4];
    }
    find_multipliers();
    __syncthreads();
    if (own_row >= tile.count) return;
    float results[kOwn];
#pragma unroll
    for (u32 i = 0; i < kOwn; ++i) {
        float sum = 0.0f;
#pragma unroll
        for (const auto& of_warp : partial) sum += of_warp[own_row][own_rank + i];
        results[i] = multipliers[i] == 0.0f ? 0.0f : multipliers[i] * sum;
    }
    *reinterpret_cast<uint4*>(p.out.row<u16>(tile.first + own_row) + first_rank + own_rank) = pack_piece<T>(results);
}

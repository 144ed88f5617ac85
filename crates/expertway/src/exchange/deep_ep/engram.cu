// Reads rows of a table in host memory, with a warp for each.
#include "exchange/intranode/cuda/worker.cuh"

struct EW_REPR_C FetchParams {
    const u8* shards[kMaxRanks];
    Array indices;
    u8* out;
    Array scales;
    int* scales_out;
    u64 token_step, column_step;
    u32 count, per_token, ranks, entries, row_bytes, scale_count;
};

EW_DEVICE void fetch_rows(const FetchParams& p) {
    for (u32 item = grid_warp(); item < p.count; item += grid_warps()) {
        const i64 given = p.indices.integer(item);
        const bool exists = given >= 0 && given < p.ranks * p.entries;
        const u32 index = exists ? given : 0;
        const u8* row = p.shards[index / p.entries] + static_cast<u64>(index % p.entries) * p.row_bytes;
        u8* out = p.out + static_cast<u64>(item) * p.row_bytes;
        if (!exists) {
            fill(out, p.row_bytes / 8, ~0ull, lane_index(), kWarpLanes);
        } else if (p.row_bytes % 16 == 0) {
            copy_values<uint4>(row, p.row_bytes / 16, out, 1);
        } else {
            copy_values<uint2>(row, p.row_bytes / 8, out, 1);
        }
        int* scales = p.scales_out + item / p.per_token * p.token_step;
        for (u64 i = lane_index(); i < p.scale_count; i += kWarpLanes) {
            const u64 column = static_cast<u64>(item % p.per_token) * p.scale_count + i;
            scales[column * p.column_step] = exists ? p.scales.row<int>(index)[i] : -1;
        }
    }
}

// Puts each row's inputs in the order in which its group's weights store theirs.
#include "groups/schedule.cuh"
#include "quant/packed/codes.cuh"

struct EW_REPR_C ReorderParams {
    Array x;
    Array out;
    const u32* token_of_row;  // may be null
    u32* own_rows;            // gets each row's own number, for a GEMM that gathers
    PackedParams packed;
    TileTable table;
    u32 rows;
    u32 inputs;
};

// A block takes a row.
EW_DEVICE void reorder_inputs(const ReorderParams& p) {
    follow_previous_kernel();
    const u32 tile_rows = p.table.tile_rows;
    for (u32 item = blockIdx.x; item < p.table.entries * tile_rows; item += gridDim.x) {
        const u32 tile = item / tile_rows;
        const SwizzleGroup swizzle = p.table.swizzle_groups ? p.table.swizzle_groups[tile]
                                                            : swizzle_group_of(tile, tile_rows, {0, 0, p.rows, 0});
        if (!swizzle.rows) break;
        const u32 within = item - swizzle.first_tile * tile_rows, row = swizzle.first_row + within;
        if (within >= swizzle.rows) continue;
        const u16* source = p.x.row<u16>(p.token_of_row ? p.token_of_row[row] : row);
        const u32* positions = p.packed.positions_of(swizzle.group);
        if (threadIdx.x == 0) p.own_rows[row] = row;
        for (u32 i = threadIdx.x; i < p.inputs; i += blockDim.x) {
            p.out.row<u16>(row)[min(positions[i], p.inputs - 1)] = source[i];
        }
    }
}

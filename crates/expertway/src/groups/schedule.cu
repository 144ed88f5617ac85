// Turns a grouped GEMM's row counts into its tile table, and fills the output rows that no group owns.
#include "base/array.cuh"
#include "groups/schedule.cuh"

struct EW_REPR_C ScheduleParams {
    Array counts;
    Array out;
    TileTable table;
    SwizzleGroup* extents;  // if given, gets each group as one swizzle group
    u32 groups;
    u32 rows;
    u32 width;
};

// Shared memory: two arrays of `groups + 1` words.
EW_DEVICE void schedule_groups(const ScheduleParams& p) {
    extern __shared__ u32 first_row[];
    __shared__ u64 total;
    u32* first_tile = first_row + p.groups + 1;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    follow_previous_kernel();

    u64 own_total = 0;
    for (u32 group = threadIdx.x; group < p.groups; group += blockDim.x) {
        // A negative count wraps to a huge one, and either kind pushes the total past `rows`.
        first_row[group] = min(static_cast<u64>(p.counts.integer(group)), p.rows + 1ull);
        own_total += first_row[group];
    }
    if (own_total) atomicAdd(&total, own_total);
    __syncthreads();
    const bool valid = total <= p.rows;
    if (!valid) {
        for (u32 group = threadIdx.x; group < p.groups; group += blockDim.x) first_row[group] = 0;
    }
    scan_groups(first_row, first_tile, p.groups, p.table.tile_rows);
    write_tile_table(p.table, first_row, first_tile, p.groups);
    for (u32 group = threadIdx.x; p.extents && group < p.groups; group += blockDim.x) {
        p.extents[group] = {group, first_row[group], first_row[group + 1] - first_row[group], first_tile[group]};
    }

    if (!p.width) return;
    // All ones is a NaN in every float type.
    const u32 halves_per_element = p.out.dtype == DType::kF32 ? 2 : 1;
    for (u32 row = first_row[p.groups] + blockIdx.x; row < p.rows; row += gridDim.x) {
        u16* halves = static_cast<u16*>(p.out.data) + row * p.out.row_stride * halves_per_element;
        for (u32 i = threadIdx.x; i < p.width * halves_per_element; i += blockDim.x) halves[i] = valid ? 0 : 0xffff;
    }
}

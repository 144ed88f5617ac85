// Turns row counts into the tile tables of grouped GEMMs, and fills the output rows that no group owns.
#include "base/array.cuh"
#include "groups/schedule.cuh"
#include "groups/used_rows.cuh"
#include "ptx/reduce.cuh"

constexpr u32 kMostTables = 4;

// A table that gets its tiles if the rows in use are in this range. Otherwise it is left empty.
struct EW_REPR_C RangedTable {
    TileTable table;
    u32 least_rows;
    u32 most_rows;
};

struct EW_REPR_C ScheduleParams {
    Array counts;
    Array out;
    RangedTable tables[kMostTables];
    SwizzleGroup* extents;  // if given, gets each group as one swizzle group
    UsedRows used;          // written if given
    u32* own_rows;          // with those: gets each used row's own number, for a GEMM that gathers
    u32 table_count;
    u32 groups;
    u32 rows;
    u32 width;
};

// Returns the sum of the counts, which is above `rows` if they are not valid.
EW_DEVICE u64 load_counts(const ScheduleParams& p, u32* counts) {
    __shared__ u64 total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    follow_previous_kernel();
    u64 own_total = 0;
    for (u32 group = threadIdx.x; group < p.groups; group += blockDim.x) {
        // A negative count wraps to a huge one.
        const u64 count = p.counts.integer(group);
        counts[group] = count <= (p.used.capacity ? p.used.capacity : p.rows) ? count : p.rows + 1;
        own_total += counts[group];
    }
    // Shared memory adds 64 bits by a loop that retries, so only one lane of a warp does it.
    own_total = across_warp(own_total, [](u64 a, u64 b) { return a + b; });
    if (own_total && lane_index() == 0) atomicAdd(&total, own_total);
    __syncthreads();
    return total;
}

EW_DEVICE void list_used_rows(const ScheduleParams& p, const u32* first_row) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (thread == 0) *p.used.count = first_row[p.groups];
    for (u32 index = thread; index < first_row[p.groups]; index += gridDim.x * blockDim.x) {
        u32 row = index;
        if (p.used.capacity) {
            const u32 group = group_of(index, first_row, p.groups);
            p.used.list[index] = row = group * p.used.capacity + index - first_row[group];
        }
        p.own_rows[row] = row;
    }
}

// Shared memory: three arrays of `groups + 1` words.
EW_DEVICE void schedule_groups(const ScheduleParams& p) {
    extern __shared__ u32 counts[];
    u32 *first_row = counts + p.groups + 1, *first_tile = first_row + p.groups + 1;
    const u64 total = load_counts(p, counts);
    const bool valid = total <= p.rows;
    for (u32 i = 0; i < p.table_count; ++i) {
        const RangedTable& ranged = p.tables[i];
        if (i == 0 || ranged.table.tile_rows != p.tables[i - 1].table.tile_rows) {
            if (i > 0) __syncthreads();
            for (u32 group = threadIdx.x; group < p.groups; group += blockDim.x)
                first_row[group] = valid ? counts[group] : 0;
            scan_groups(first_row, first_tile, p.groups, ranged.table.tile_rows);
        }
        const bool is_chosen = total >= ranged.least_rows && total <= ranged.most_rows;
        write_tile_table(ranged.table, first_row, first_tile, is_chosen ? p.groups : 0, p.used.capacity);
    }
    for (u32 group = threadIdx.x; p.extents && group < p.groups; group += blockDim.x) {
        p.extents[group] = {group, first_row[group], first_row[group + 1] - first_row[group], first_tile[group]};
    }
    if (p.used.count) list_used_rows(p, first_row);

    if (!p.width || valid && p.used.capacity) return;
    // All ones is a NaN in every float type.
    const u32 halves_per_element = p.out.dtype == DType::kF32 ? 2 : 1, count = p.width * halves_per_element;
    const u32 word = valid ? 0 : ~0u;
    for (u32 row = first_row[p.groups] + blockIdx.x; row < p.rows; row += gridDim.x) {
        u16* halves = static_cast<u16*>(p.out.data) + row * p.out.row_stride * halves_per_element;
        const u32 pieces = reinterpret_cast<u64>(halves) % 16 ? 0 : count / 8;
        for (u32 i = threadIdx.x; i < pieces; i += blockDim.x)
            reinterpret_cast<uint4*>(halves)[i] = {word, word, word, word};
        for (u32 i = 8 * pieces + threadIdx.x; i < count; i += blockDim.x) halves[i] = word;
    }
}

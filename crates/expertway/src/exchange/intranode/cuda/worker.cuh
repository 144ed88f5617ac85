// What the workers share: handing items to warps, and moving and filling rows. A worker never waits for another rank.
#pragma once
#include "exchange/protocol/protocol.cuh"
#include "ptx/bulk.cuh"
#include "ptx/stream.cuh"

constexpr u32 kBlockWarps = 32;
// The 16-byte pieces of a row that a warp takes as one item, where a row is computed and not copied.
constexpr u32 kPartPieces = 4 * kWarpLanes;

// Calls `visit(index, part)` with a whole warp, for each index below `count` and each part below `parts`. Blocks take
// indices in turn, and a block's warps claim its items in order. The whole block calls this, once.
template <class Visit>
EW_DEVICE void for_each_item(u32 count, u32 parts, const Visit& visit) {
    __shared__ u32 claimed;
    if (threadIdx.x == 0) claimed = 0;
    __syncthreads();
    while (true) {
        const u32 item = __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(&claimed, 1) : 0, 0);
        const u32 index = blockIdx.x + item / parts * gridDim.x;
        if (index >= count) return;
        visit(index, item % parts);
    }
}

// Blocks and ranks start at different peers, so that all links are busy at once.
EW_DEVICE u32 peer_for(const Comm& comm, u32 part) { return (part + comm.rank + blockIdx.x) % comm.ranks; }

EW_DEVICE u32 lowest_lane(u32 lanes) { return __ffs(lanes) - 1; }
EW_DEVICE u32 highest_lane(u32 lanes) { return 31 - __clz(lanes); }

template <class T>
EW_DEVICE T* pointer_of_lane(T* pointer, u32 lane) {
    return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(pointer), lane));
}

// A warp copies `count` values from `source` to the `target` of each of the lanes in `targets`, `step` apart.
template <class T>
EW_DEVICE void copy_values(const void* source, u32 count, void* target, u32 targets, u64 step = 1) {
    constexpr u32 kBatch = 4;
    for (u32 first = 0; first < count; first += kBatch * kWarpLanes) {
        T values[kBatch];
        const auto index = [&](u32 i) { return first + i * kWarpLanes + lane_index(); };
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) values[i] = index(i) < count ? static_cast<const T*>(source)[index(i)] : T{};
        for (u32 rest = targets; rest; rest &= rest - 1) {
            T* to = pointer_of_lane(static_cast<T*>(target), lowest_lane(rest));
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                if (index(i) < count) to[index(i) * step] = values[i];
            }
        }
    }
}

// Copies rows with one warp. On Hopper it uses TMA through the warp's shared memory, at almost no cost in instructions.
class RowCopier {
    const ExchangeParams& p;
    u32 piece, barrier, parity = 0;
    u64 policy;

  public:
    // With `spares_l2`, the copies are the first to leave L2.
    EW_DEVICE explicit RowCopier(const ExchangeParams& params, bool spares_l2 = false) : p(params) {
        if constexpr (kHasBulkCopies) {
            if (!p.piece_bytes) return;
            policy = spares_l2 ? evict_first() : evict_normal();
            extern __shared__ __align__(128) u8 pieces[];
            __shared__ u64 barriers[kBlockWarps];
            piece = shared_address(pieces) + warp_index() * p.piece_bytes;
            barrier = shared_address(&barriers[warp_index()]);
            if (lane_index() == 0) {
                barrier_init(barrier, 1);
                publish_barriers();
            }
            // The wait kernel's acquire orders the peers' writes before ordinary reads only, so TMA needs a proxy
            // fence.
            fence_async_proxy();
            __syncthreads();
        }
    }

    // As `copy_values`, for a row.
    EW_DEVICE void copy(const u8* source, u8* target, u32 targets) {
        copy(source, target, targets, [] {});
    }

    // The same, and calls `meanwhile` before any of the row is stored.
    template <class Meanwhile>
    EW_DEVICE void copy(const u8* source, u8* target, u32 targets, const Meanwhile& meanwhile) {
        if constexpr (kHasBulkCopies) {
            if (p.piece_bytes) {
                for (u32 offset = 0; offset < p.row_bytes; offset += p.piece_bytes, parity ^= 1) {
                    const u32 bytes = min(p.piece_bytes, p.row_bytes - offset);
                    wait_for_bulk_reads();
                    __syncwarp();
                    if (lane_index() == 0) {
                        barrier_arrive_expecting(barrier, bytes);
                        load_bulk(piece, source + offset, bytes, barrier);
                    }
                    __syncwarp();
                    if (offset == 0) meanwhile();
                    barrier_wait(barrier, parity);
                    if (targets >> lane_index() & 1) store_bulk(target + offset, piece, bytes, policy);
                }
                __syncwarp();
                return;
            }
        }
        meanwhile();
        if (p.aligned) return copy_values<uint4>(source, p.row_bytes / 16, target, targets);
        copy_values<uint2>(source, p.row_bytes / 8, target, targets);
    }

    // Makes the copies count as this thread's ordinary writes, which a release then publishes.
    EW_DEVICE void finish() const {
        if constexpr (kHasBulkCopies) {
            wait_for_bulk_stores();
            fence_async_proxy();
        }
    }
};

// Sets `count` values from `start` on, with this thread as number `thread` of `threads`.
template <class T>
EW_DEVICE void fill(void* start, u64 count, T value, u32 thread, u32 threads) {
    for (u64 i = thread; i < count; i += threads) static_cast<T*>(start)[i] = value;
}

EW_DEVICE u32 grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
EW_DEVICE u32 grid_threads() { return gridDim.x * blockDim.x; }
EW_DEVICE u32 grid_warp() { return warp_index() * gridDim.x + blockIdx.x; }
EW_DEVICE u32 grid_warps() { return grid_threads() / kWarpLanes; }

// Adds the rows that this phase moves between ranks, in all its rounds, to the total. One warp of the grid does.
EW_DEVICE void count_moved_bytes(const ExchangeParams& p) {
    const Comm& comm = p.step.comm;
    const Tables& tables = p.step.tables;
    if (grid_warp() != grid_warps() - 1 || p.step.header.round) return;
    const u32 experts = comm.local_experts, own = comm.rank;
    u32 rows = 0;
    if (p.step.header.kind == Kind::kCombineSlots) {
        for (u32 i = lane_index(); i < experts; i += kWarpLanes) {
            const u32* earlier = tables.earlier_rows + own * experts + i;
            rows += earlier[0] + (own + 1 < comm.ranks ? tables.counts[i] - earlier[experts] : 0);
        }
    } else if (lane_index() == 0) {
        rows = tables.first_of_rank[comm.ranks] - tables.first_of_rank[own + 1] + tables.first_of_rank[own];
    }
    if (rows) atomicAdd(&comm.own().progress.moved_bytes, u64{rows} * (p.row_bytes + 4 * p.step.header.scales));
}

// A warp calls this before it moves a token to `peer` or from it. Where ranks share a GPU, it stands in for a link.
EW_DEVICE void pace(const Comm& comm, u32 peer, u32 bytes) {
    if (!comm.link_mb_per_s || peer == comm.rank) return;
    u64 end = 0;
    if (lane_index() == 0) {
        const u32 time = __float2uint_ru(__fdividef(1000.0f * bytes, comm.link_mb_per_s));
        atomicMax(&comm.own().link_free_ns, now_ns());
        end = atomicAdd(&comm.own().link_free_ns, u64{time}) + time;
    }
    while (__any_sync(kAllLanes, now_ns() < end)) __nanosleep(100);
}

// Sets every bit of the rows, which is NaN in each float type. The whole grid calls this.
EW_DEVICE void poison_rows(const ExchangeParams& p) {
    for (u32 row = grid_warp(); row < p.row_count; row += grid_warps()) {
        fill(p.row(row), p.row_bytes / 8, ~0ull, lane_index(), kWarpLanes);
    }
}

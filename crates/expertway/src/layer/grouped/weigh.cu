// Multiplies each used row by its weight, in place and in FP32. A warp takes 256 features of one row.
#include "base/array.cuh"
#include "groups/used_rows.cuh"

struct EW_REPR_C WeighParams {
    Array rows;
    Array weights;  // all 1 if left out
    UsedRows used;
    float scale;     // multiplies each weight
    u32 row_pieces;  // 16-byte pieces in a row
};

template <class T>
EW_DEVICE uint4 weigh_piece(uint4 piece, float weight) {
    float values[8];
    unpack_piece<T>(piece, values);
#pragma unroll
    for (float& value : values) value *= weight;
    return pack_piece<T>(values);
}

EW_DEVICE void weigh_rows(const WeighParams& p) {
    follow_previous_kernel();
    const u32 spans = divide_up(p.row_pieces, kWarpLanes), block_warps = blockDim.x / kWarpLanes;
    const u64 items = u64{*p.used.count} * spans;
    for (u64 item = blockIdx.x * block_warps + warp_index(); item < items; item += gridDim.x * block_warps) {
        const u32 index = item / spans, piece = (item - u64{index} * spans) * kWarpLanes + lane_index();
        if (piece >= p.row_pieces) continue;
        const u32 row = p.used.row(index);
        const float weight = (p.weights.data ? p.weights.real(0, row) : 1.0f) * p.scale;
        uint4& own = reinterpret_cast<uint4*>(p.rows.row<u16>(row))[piece];
        own = p.rows.dtype == DType::kBF16 ? weigh_piece<BF16>(own, weight) : weigh_piece<F16>(own, weight);
    }
}

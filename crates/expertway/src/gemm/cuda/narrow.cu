// A dense GEMM with few rows and few outputs, such as a router's. Its time is that of the loads that follow each other,
// so a block takes only sixteen rows by eight outputs, and its warps split K. Their sums are added in a fixed order.
//
// A lane loads whole pieces of 16 bytes, which gives an MMA its inputs in another order, but the same for both
// operands.
#include "base/array.cuh"
#include "ptx/mma.cuh"

struct EW_REPR_C NarrowParams {
    Array x;
    Array weights;
    Array bias;
    Array out;
    u32 rows;
    u32 n;
    u32 k;
};

constexpr u32 kNarrowRows = 16, kNarrowOutputs = 8, kNarrowWarps = 16;

template <class T>
EW_DEVICE void narrow_gemm(const NarrowParams& p) {
    constexpr u32 kBatch = 4, kStep = kNarrowWarps * 4;
    __shared__ float4 partial[kNarrowWarps][kWarpLanes];
    const u32 lane = lane_index(), warp = warp_index(), pieces = p.k / 8, n_tiles = divide_up(p.n, kNarrowOutputs);
    const u32 first_row = blockIdx.x / n_tiles * kNarrowRows, first_output = blockIdx.x % n_tiles * kNarrowOutputs;
    // Outputs and rows that do not exist repeat the last.
    const auto line = [&](const Array& array, u32 first, u32 count) {
        return reinterpret_cast<const uint4*>(array.row<u16>(min(first + lane / 4, count - 1)));
    };
    const uint4* lines[3] = {line(p.weights, first_output, p.n), line(p.x, first_row, p.rows),
                             line(p.x, first_row + 8, p.rows)};
#pragma unroll 1
    for (u32 piece = 2 * (warp * 4 + lane % 4); piece < pieces; piece += 2 * kStep) {
#pragma unroll
        for (const uint4* own : lines) prefetch_to_l2(own + piece);
    }
    follow_previous_kernel();

    float sums[4] = {};
#pragma unroll 1
    for (u32 first = warp * 4; first < pieces; first += kBatch * kStep) {
        uint4 loaded[kBatch][3];
#pragma unroll
        for (u32 i = 0; i < 3 * kBatch; ++i) {
            const u32 piece = first + i / 3 * kStep + lane % 4;
            loaded[i / 3][i % 3] = piece < pieces ? lines[i % 3][piece] : uint4{};
        }
#pragma unroll
        for (const auto& [weights, top, bottom] : loaded) {
            mma<T>(sums, {top.x, bottom.x, top.y, bottom.y}, weights.x, weights.y);
            mma<T>(sums, {top.z, bottom.z, top.w, bottom.w}, weights.z, weights.w);
        }
    }
    partial[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};

    // Each of the first threads adds up one accumulator of one lane.
    const u32 row = first_row + threadIdx.x / 16 + threadIdx.x / 2 % 2 * 8;
    const u32 output = first_output + threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
    const bool exists = threadIdx.x < 4 * kWarpLanes && row < p.rows && output < p.n;
    const float bias = exists && p.bias.data ? p.bias.real(0, output) : -0.0f;
    __syncthreads();
    if (!exists) return;
    float sum = 0.0f;
#pragma unroll
    for (const auto& of_warp : partial) sum += reinterpret_cast<const float*>(of_warp)[threadIdx.x];
    p.out.set_real(row, output, sum + bias);
}

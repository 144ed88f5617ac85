// The small steps of training that take a thread for each element. `pointwise.rs` says what each computes.
#include "base/strided.cuh"

enum class EW_REPR_C PointwiseStep : u32 { kAdd, kAddGathered, kRowFactors, kRowWeights, kSlotSums, kUsedTokens };

struct EW_REPR_C PointwiseParams {
    Strided a;
    Strided b;
    Strided indices;
    Strided out;
    u32 domain[3];
    PointwiseStep step;
};

EW_DEVICE void compute_element(const PointwiseParams& p, u32 i, u32 j, u32 k) {
    if (p.step == PointwiseStep::kAdd) {
        const float a = p.a.real(i, j, k);
        p.out.set_real(i, j, k, p.b.data ? a + p.b.real(i, j, k) : a);
    } else if (p.step == PointwiseStep::kAddGathered) {
        p.out.set_real(0, j, k, p.a.real(0, j, k) + p.b.real(0, j, p.indices.integer(0, j, k)));
    } else if (p.step == PointwiseStep::kRowFactors) {
        const i64 row = p.indices.data ? p.indices.integer(0, j, k) : j;
        if (!p.out.holds(0, row, 0)) return;
        const float weight = p.a.data ? p.a.real(0, j, k) : 1.0f;
        const float lost = weight - p.out.set_real(0, row, 0, weight);
        for (u32 column = 1; column < p.out.shape[2]; ++column)
            p.out.set_real(0, row, column, column == 1 ? lost : 0.0f);
    } else if (p.step == PointwiseStep::kRowWeights) {
        const i64 row = p.indices.integer(0, j, k);
        if (p.out.holds(0, 0, row)) p.out.set_real(0, 0, row, p.a.real(0, j, k));
    } else if (p.step == PointwiseStep::kSlotSums) {
        const i64 row = p.indices.integer(0, j, k);
        float sum = row < p.a.shape[1] ? 0.0f : __int_as_float(0x7fffffff);
        for (u32 column = 0; column < p.a.shape[2]; ++column) sum += p.a.real(0, row, column);
        p.out.set_real(0, j, k, sum);
    } else {
        bool used = false;
        for (u32 slot = 0; slot < p.indices.shape[2]; ++slot) used |= p.indices.integer(0, k, slot) >= 0;
        p.out.array().set_integer(k, used ? static_cast<int>(k) : -1);
    }
}

EW_DEVICE void pointwise(const PointwiseParams& p) {
    const u64 elements = u64{p.domain[0]} * p.domain[1] * p.domain[2], threads = u64{gridDim.x} * blockDim.x;
    for (u64 element = u64{blockIdx.x} * blockDim.x + threadIdx.x; element < elements; element += threads) {
        const u64 line = element / p.domain[2];
        compute_element(p, line / p.domain[1], line % p.domain[1], element % p.domain[2]);
    }
}

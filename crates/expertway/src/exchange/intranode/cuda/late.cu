// Runs the rounds that the host has not queued. One block does all their waiting and all their work.
#include "exchange/intranode/cuda/combine.cu"
#include "exchange/intranode/cuda/dispatch.cu"
#include "exchange/intranode/cuda/headers.cuh"

struct EW_REPR_C LateParams {
    ExchangeParams sent, received;
};

EW_DEVICE void late_rounds(const LateParams& given) {
    __shared__ LateParams p;
    if (given.sent.step.comm.own().failed || given.sent.step.is_idle_round()) return;
    for (u32 i = threadIdx.x; i < sizeof(p) / 4; i += blockDim.x) {
        reinterpret_cast<u32*>(&p)[i] = reinterpret_cast<const u32*>(&given)[i];
    }
    __syncthreads();
    const Step& step = p.sent.step;
    const bool combines = step.header.kind == Kind::kCombineRanks || step.header.kind == Kind::kCombineSlots;
    while (!step.comm.own().failed && !step.is_idle_round()) {
        u64 number;
        __syncthreads();
        open_to_send(step, number);
        __syncthreads();
        combines ? push_partials(p.sent) : stage_tokens(p.sent);
        __syncthreads();
        open_to_receive(step, number);
        __syncthreads();
        combines ? sum_partials(p.received) : pull_tokens(p.received);
        __syncthreads();
        if (threadIdx.x == 0) p.received.step.header.round = ++p.sent.step.header.round;
        __syncthreads();
    }
}

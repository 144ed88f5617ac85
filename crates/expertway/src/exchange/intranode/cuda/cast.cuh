// Casting a token's row to FP8 on its way into a buffer.
#pragma once
#include "exchange/intranode/cuda/worker.cuh"
#include "numeric/fp8.cuh"

// A warp casts one part of the row. It calls `meanwhile` while the values are on their way, and then `store` with each
// lane's pieces, some of which may be past the row's end.
template <class T, class Meanwhile, class Store>
EW_DEVICE void cast_part(const ExchangeParams& p, u32 token, u32 part, const Meanwhile& meanwhile, const Store& store) {
    constexpr u32 kBatch = kPartPieces / kWarpLanes;
    const u32 pieces = p.step.header.width / 8;
    const auto piece = [&](u32 i) { return part * kPartPieces + i * kWarpLanes + lane_index(); };
    uint4 values[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
        values[i] = piece(i) < pieces ? reinterpret_cast<const uint4*>(p.row(token))[piece(i)] : uint4{};
    }
    meanwhile();
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
        float scale;
        const ScaleRule rule = deep_ep_rule(p.step.header.scale_format != ScaleFormat::kPlain);
        const uint2 cast = cast_piece<T>(values[i], rule, scale);
        store(piece(i), cast, scale);
    }
}

// With packed scales, the last block of a row also clears the bytes that fill its word.
EW_DEVICE void store_cast(const Header& header, u8* row, float* scales, u32 piece, uint2 cast, float scale) {
    if (piece >= header.width / 8) return;
    reinterpret_cast<uint2*>(row)[piece] = cast;
    if (piece % kBlockLanes) return;
    u32 block = piece / kBlockLanes;
    if (header.scale_format != ScaleFormat::kPacked) {
        scales[block] = scale;
        return;
    }
    u8* bytes = reinterpret_cast<u8*>(scales);
    bytes[block] = __float_as_uint(scale) >> 23;
    if ((block + 1) * kBlockLanes * 8 < header.width) return;
    while (++block % 4) bytes[block] = 0;
}

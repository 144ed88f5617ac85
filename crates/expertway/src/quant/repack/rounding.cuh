// How each format rounds a group of weights, bit for bit as the codecs in `quant/formats` do. An operation is fused
// here only where it is fused there.
#pragma once
#include "numeric/scale.cuh"
#include "numeric/small.cuh"
#include "quant/packed/codes.cuh"

constexpr float kLargestFloat = 3.40282347e38f;

EW_DEVICE float rounded(float value, DType dtype) { return widen_float(narrow_float(value, dtype), dtype); }
EW_DEVICE bool is_finite(float value) { return fabsf(value) <= kLargestFloat; }
EW_DEVICE bool overflows(float weight, DType dtype) { return fabsf(rounded(weight, dtype)) > kLargestFloat; }

// What a group's codes depend on, apart from its values.
struct GroupFacts {
    float low, high;
    float block_amax;  // of all the groups that share a scale with it
    DType dtype;       // of the weights
};

// What is saved of a group. `fits` is false if a float scale or zero has overflowed.
struct StoredScales {
    u32 scale, zero;
    float global_scale;
    bool fits;
};

struct IntegerRounding {
    StoredScales stored;
    float scale, least = 0.0f, lowest, highest;
    u32 zero = 0;
    bool as_torchao = false;

    EW_DEVICE IntegerRounding(const PackedParams& packed, GroupFacts group) {
        const DType scale_dtype = packed.scales.dtype;
        const float middle = 1 << packed.bits - 1, last = 2.0f * middle - 1.0f;
        if (packed.zeros == Zeros::kFloat) {
            as_torchao = group.dtype == DType::kBF16 && scale_dtype == DType::kBF16;
            scale = scale_for(step(group.high - group.low), last, scale_dtype);
            const float offset = rounded(__fadd_rn(group.low, __fmul_rn(middle, scale)), scale_dtype);
            narrow_range(-middle, middle - 1.0f, offset, group.dtype);
            lowest += middle, highest += middle;
            least = step(__fsub_rn(offset, __fmul_rn(middle, scale)));
            stored = {narrow_float(scale, scale_dtype), narrow_float(offset, scale_dtype), 0.0f,
                      is_finite(scale) && is_finite(offset)};
            return;
        }
        const bool is_symmetric = packed.zeros == Zeros::kSymmetric;
        const float amax = fmaxf(fabsf(group.low), fabsf(group.high));
        const float low = is_symmetric ? -amax : fminf(group.low, 0.0f),
                    high = is_symmetric ? amax : fmaxf(group.high, 0.0f);
        scale = scale_for(double{high} - double{low}, last, scale_dtype);
        zero = is_symmetric ? middle : nearest(-low / scale, 0.0f, last);
        narrow_range(-static_cast<float>(zero), last - zero, 0.0f, group.dtype);
        stored = {narrow_float(scale, scale_dtype), zero, 0.0f, is_finite(scale)};
    }

    EW_DEVICE u32 code(float value) const {
        return nearest(step(step(value - least) / scale), lowest, highest) + zero & 0xff;
    }

    EW_DEVICE float step(float value) const { return as_torchao ? rounded(value, DType::kBF16) : value; }

    static EW_DEVICE float scale_for(double range, float last, DType dtype) {
        const float scale = range / last;
        if (dtype == DType::kF16 && scale < 0x1p-14f) return fmaxf(ceilf(scale * 0x1p24f), 1.0f) * 0x1p-24f;
        return fmaxf(rounded(scale, dtype), 0x1p-126f);
    }

    EW_DEVICE void narrow_range(float low, float high, float offset, DType dtype) {
        while (low < 0.0f && overflows(fmaf(low, scale, offset), dtype)) low += 1.0f;
        while (high > 0.0f && overflows(fmaf(high, scale, offset), dtype)) high -= 1.0f;
        lowest = low, highest = high;
    }

    static EW_DEVICE u32 nearest(float value, float low, float high) {
        return __float2int_rn(fminf(fmaxf(value, low), high)) & 0xff;
    }
};

struct FloatRounding {
    StoredScales stored = {0, 0, 0.0f, true};
    SmallFloat element;
    float multiplier = 1.0f, divisor = 1.0f;

    EW_DEVICE FloatRounding(const PackedParams& packed, GroupFacts group, SmallFloat kind, const ScaleRule& rule)
        : element(kind) {
        const float amax = fmaxf(fabsf(group.low), fabsf(group.high));
        const DType scale_dtype = packed.scales.dtype;
        float scale = 0.0f;
        if (scale_dtype == DType::kU8) {
            stored.scale =
                packed.bits == 4 ? max(__float_as_uint(amax) >> 23, 2u) - 2 : mx_exponent(amax, 1.0f / 448.0f);
            scale = mx_value(stored.scale), multiplier = mx_value(254 - stored.scale);
        } else if (scale_dtype == DType::kF8E4M3) {
            const float encoding =
                group.block_amax == 0.0f ? 1.0f : fminf(448.0f * 6.0f / group.block_amax, kLargestFloat);
            stored.scale = pack_e4m3(amax * (encoding * (1.0f / 6.0f)), 0.0f);
            stored.global_scale = 1.0f / encoding;
            multiplier = fminf(1.0f / (SmallFloat::e4m3_value(stored.scale) * stored.global_scale), kLargestFloat);
        } else if (packed.bits == 8) {
            multiplier = scaling(rule, group.block_amax, scale);
            stored = {__float_as_uint(scale), 0, 0.0f, is_finite(scale)};
        } else {
            stored.scale = max(narrow_float(fmaxf(amax, 1e-12f) / kind.largest, scale_dtype), 1u);
            const float first = packed.widen(stored.scale);
            if (is_finite(first) && overflows(kind.largest * first, group.dtype)) --stored.scale;
            divisor = packed.widen(stored.scale), stored.fits = is_finite(divisor);
        }
        for (u32 last = 0x7e; packed.bits == 8 && last && overflows(element.largest * scale, group.dtype);) {
            element.largest = SmallFloat::e4m3_value(--last);
        }
    }

    EW_DEVICE u32 code(float value) const {
        return element.round(divisor == 1.0f ? value * multiplier : value / divisor);
    }
};

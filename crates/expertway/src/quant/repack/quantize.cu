// Quantises one matrix of floats into its saved form. Neighbouring lanes share a group, eight values at a time.
#include "quant/repack/parts.cuh"
#include "quant/repack/rounding.cuh"

struct EW_REPR_C QuantizeParams {
    Array weight;
    u64 input_stride;
    SavedParts parts;
    PackedParams packed;  // gives only the format
    SmallFloat element;
    ScaleRule rule;
    u32* amaxes;  // if groups share scales: the bits of each block's greatest magnitude, at first 0
    u32 block_rows;
    u32 block_groups;
    u32 group_lanes;  // a power of two
};

struct Group {
    u32 output, index, first_input, end;
    bool exists;

    // The lanes that have no group left get no inputs.
    EW_DEVICE Group(const QuantizeParams& p, u64 thread) {
        const u64 item = thread >> __ffs(p.group_lanes) - 1;
        exists = item < u64{p.parts.outputs} * p.parts.groups;
        output = exists ? item / p.parts.groups : 0, index = exists ? item - u64{output} * p.parts.groups : 0;
        first_input = index * p.parts.group_size + (thread & p.group_lanes - 1) * 8;
        end = exists ? min((index + 1) * p.parts.group_size, p.parts.inputs) : 0;
    }

    EW_DEVICE bool is_first_lane(const QuantizeParams& p) const {
        return exists && !(lane_index() & p.group_lanes - 1);
    }

    EW_DEVICE float value(const QuantizeParams& p, u32 input) const {
        return Array{p.weight.data, 1, p.weight.dtype}.real(output * p.weight.row_stride + input * p.input_stride, 0);
    }

    EW_DEVICE u32* amax(const QuantizeParams& p) const {
        return p.amaxes + u64{output / p.block_rows} * (p.parts.groups / p.block_groups) + index / p.block_groups;
    }

    EW_DEVICE GroupFacts facts(const QuantizeParams& p) const {
        float low = kLargestFloat, high = -kLargestFloat;
        bool all_finite = true;
        for (u32 input = first_input; input < end; input += 8 * p.group_lanes) {
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                const float own = value(p, input + i);
                low = fminf(low, own), high = fmaxf(high, own), all_finite &= is_finite(own);
            }
        }
        if (!all_finite) *p.parts.fault = 1;
        for (u32 distance = 1; distance < p.group_lanes; distance *= 2) {
            low = fminf(low, __shfl_xor_sync(kAllLanes, low, distance));
            high = fmaxf(high, __shfl_xor_sync(kAllLanes, high, distance));
        }
        return {low, high, fmaxf(fabsf(low), fabsf(high)), p.weight.dtype};
    }

    template <class Rounding>
    EW_DEVICE void store(const QuantizeParams& p, const Rounding& rounding) const {
        const u32 bits = p.packed.bits;
        for (u32 input = first_input; input < end; input += 8 * p.group_lanes) {
            u64 stream = 0;
#pragma unroll
            for (u32 i = 0; i < 8; ++i) stream |= u64{rounding.code(value(p, input + i))} << i * bits;
            u16* target = reinterpret_cast<u16*>(p.parts.codes + (u64{output} * p.parts.inputs + input) / 8 * bits);
            for (u32 i = 0; i < bits / 2; ++i) target[i] = stream >> 16 * i;
        }
        if (!is_first_lane(p)) return;
        const u64 place = u64{output} * p.parts.groups + index;
        store_bits(p.parts.scales + place * p.packed.scale_bytes(), p.packed.scale_bytes(), rounding.stored.scale);
        store_bits(p.parts.zeros + place * zero_bytes(p.packed), zero_bytes(p.packed), rounding.stored.zero);
        if (p.parts.global_scales && index == 0) p.parts.global_scales[output] = rounding.stored.global_scale;
        if (!rounding.stored.fits) *p.parts.fault = 1;
    }
};

// Calls `visit` with each group and its facts, in whole warps.
template <class Visit>
EW_DEVICE void for_each_group(const QuantizeParams& p, const Visit& visit) {
    follow_previous_kernel();
    const u64 threads = u64{p.parts.outputs} * p.parts.groups * p.group_lanes;
    for (u64 thread = thread_in_grid(); thread - lane_index() < threads; thread += threads_in_grid()) {
        const Group group(p, thread);
        const GroupFacts facts = group.facts(p);
        if (group.exists) visit(group, facts);
    }
}

EW_DEVICE void measure_blocks(const QuantizeParams& p) {
    for_each_group(p, [&](const Group& group, GroupFacts facts) {
        const u32 bits = __float_as_uint(facts.block_amax);
        if (group.is_first_lane(p) && bits > __ldcg(group.amax(p))) atomicMax(group.amax(p), bits);
    });
}

EW_DEVICE void quantize_matrix(const QuantizeParams& p) {
    for_each_group(p, [&](const Group& group, GroupFacts facts) {
        if (p.amaxes) facts.block_amax = __uint_as_float(*group.amax(p));
        if (p.packed.exponent_bits) {
            group.store(p, FloatRounding(p.packed, facts, p.element, p.rule));
        } else {
            group.store(p, IntegerRounding(p.packed, facts));
        }
    });
}

// Packs one saved matrix, byte for byte as `quant/packed/unpacked.rs` does.
#include "quant/repack/parts.cuh"

struct EW_REPR_C PackParams {
    SavedParts parts;
    PackedParams packed;
    u32* words;  // of the packed codes
    u32* order;  // if the inputs are reordered: the one that is stored at each place
    u32 most_zero;
};

// A thread gives the inputs of one group their places.
EW_DEVICE void sort_inputs(const PackParams& p) {
    follow_previous_kernel();
    const SavedParts& parts = p.parts;
    u32* positions = const_cast<u32*>(p.packed.positions_of(0));
    for (u32 group = thread_in_grid(); group < parts.groups; group += threads_in_grid()) {
        u32 place = group * parts.group_size;
        const u32 end = min(place + parts.group_size, parts.inputs);
        for (u32 input = 0; input < parts.inputs; ++input) {
            if (parts.input_groups[input] != group) continue;
            if (place < end) positions[input] = place, p.order[place] = input;
            ++place;
        }
        if (place != end) *parts.fault = 1;
    }
}

EW_DEVICE u32 code_at(const PackParams& p, u32 output, u32 place) {
    const SavedParts& parts = p.parts;
    const u32 bits = p.packed.bits, last = (1 << bits) - 1;
    if (output >= parts.outputs) return 0;
    if (place >= parts.inputs) {
        if (p.packed.zeros != Zeros::kInteger) return p.packed.exponent_bits ? 0 : 1 << bits - 1;
        return min(u32{parts.zeros[u64{output + 1} * parts.groups - 1]}, last);
    }
    const u32 bit = (p.order ? min(p.order[place], parts.inputs - 1) : place) * bits;
    const u8* source = parts.codes + u64{output} * (parts.inputs / 8 * bits) + bit / 8;
    return (source[0] | (bit % 8 + bits > 8 ? source[1] << 8 : 0)) >> bit % 8 & last;
}

// A thread packs what one lane holds of one output's k-block.
template <u32 kBits>
EW_DEVICE void pack_codes(const PackParams& p) {
    const u32 k_blocks = p.packed.k_blocks;
    for (u64 item = thread_in_grid(); item < u64{p.packed.padded_outputs} * k_blocks * 4; item += threads_in_grid()) {
        const u64 block = item / kWarpLanes;
        const u32 output = block / k_blocks * kStripOutputs + item / 4 % kStripOutputs;
        const u32 first = block % k_blocks * kPackedK + item % 4 * 2;
        u32 words[4] = {};
#pragma unroll
        for (u32 i = 0; i < kPackedK / 4; ++i) {
            const u32 shift = code_shift(kBits, i / 2, i % 2);
            words[shift / 32] |= code_at(p, output, first + i / 2 * 8 + i % 2) << shift % 32;
        }
#pragma unroll
        for (u32 i = 0; i < kBits / 2; ++i) {
            p.words[item * (kBits / 2) + i] = words[i] | (kBits == 6 ? words[3] >> 6 - 2 * i & 0x03030303 : 0);
        }
    }
}

// A thread copies one scale and its zero. Those of padding are 0.
EW_DEVICE void pack_scales(const PackParams& p) {
    const SavedParts& parts = p.parts;
    const PackedParams& packed = p.packed;
    const u32 groups = packed.has_byte_scales() ? packed.k_blocks * (kPackedK / parts.group_size) : parts.groups;
    const u32 bytes = packed.scale_bytes();
    for (u64 item = thread_in_grid(); item < u64{packed.padded_outputs} * groups; item += threads_in_grid()) {
        const u32 output = item % packed.padded_outputs, group = item / packed.padded_outputs;
        const bool exists = output < parts.outputs && group < parts.groups;
        const u64 index = u64{output} * parts.groups + group;
        u8* target = const_cast<u8*>(packed.scales_of(0)) + packed.scale_offset(output, group * parts.group_size);
        store_bits(target, bytes, exists ? load_bits(parts.scales + index * bytes, bytes) : 0);
        if (parts.global_scales && group == 0) {
            packed.output_scales.row<float>(0)[output] = exists ? parts.global_scales[output] : 0.0f;
        }
        if (packed.zeros == Zeros::kSymmetric) continue;
        u32 zero = exists ? load_bits(parts.zeros + index * zero_bytes(packed), zero_bytes(packed)) : 0;
        if (packed.zeros == Zeros::kInteger) {
            if (zero > p.most_zero) *parts.fault = 1;
            zero = narrow_float(zero, packed.scales.dtype);
        }
        store_bits(target + packed.zeros_offset, bytes, zero);
    }
}

EW_DEVICE void pack_matrix(const PackParams& p) {
    follow_previous_kernel();
    if (p.packed.bits == 4) pack_codes<4>(p);
    if (p.packed.bits == 6) pack_codes<6>(p);
    if (p.packed.bits == 8) pack_codes<8>(p);
    pack_scales(p);
}

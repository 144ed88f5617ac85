// What the GEMMs need of a low-bit format. Each format's decoder, in `quant/formats`, derives from `DecoderBase`.
#pragma once
#include "ptx/copy.cuh"
#include "quant/packed/codes.cuh"

// As in `codec.rs`. The GEMMs fetch the scales of each kind, and apply a whole output's in the epilogue.
enum class Scaling { kNone, kPerRow, kPerGroup, kMx, kNv };

// The bytes of an output's scales in a k-block, where each is a byte.
template <class Decoder>
constexpr u32 kByteScales = Decoder::kScaling == Scaling::kMx   ? 2
                            : Decoder::kScaling == Scaling::kNv ? 4
                                                                : 0;

// The defaults are those of weights that are not packed. A decoder also defines:
//
// - `decode_slice(pairs, packed, words, block, strip, k, scale_address, zero_offset)`, for the tiled GEMMs: a lane's
//   four weights among the 16 inputs from `16 * k` on. Its scale is staged at `scale_address`, and its zero
//   `zero_offset` bytes later.
// - `decode_pair(packed, words, eighth, group)`, for the small-M GEMM: a lane's two weights of an eighth of a k-block.
// - `group(packed, scales, zeros, index)`, unless `kGroupWords` is 0: the `Group` of 32 inputs, from the stored bits.
//
// `words` are the lane's codes of one output in one k-block.
struct DecoderBase {
    static constexpr u32 kBits = 16;
    static constexpr Scaling kScaling = Scaling::kNone;
    // The shared memory of each output's scales and zeros in a stage. With 16, they may be FP32.
    static constexpr u32 kStagedScaleBytes = 0;
    // The power of two that the epilogue multiplies the sums by, if the decoded weights are that much too small.
    static constexpr float kGain = 1.0f;
    // Whether it has `fits_shortcut()`, a test of the loaded scales, and if all lanes pass it a quicker
    // `decode_slice_by_shortcut(pairs, words, block, strip, k)`, which needs no `finish`.
    static constexpr bool kHasShortcut = false;
    // How many fields of a `Group` are used.
    static constexpr u32 kGroupWords = 0;

    // What decodes the codes of one output that share a scale, in the form that suits the decoder.
    struct Group {
        u32 scale, zero, offset;
    };

    // Where a lane reads, from the staged scales of its warp's first strip. Half a k-block's take `half_bytes`.
    // A transposed load then gives each lane its own output of two strips, as the matrix's even and odd rows.
    static EW_DEVICE u32 lane_offset(const PackedParams&, u32 lane, u32 half_bytes) {
        return (lane / 8 % 2 * 8 + lane % 2) * 16;
    }
    // Runs as a k-block starts, and for `kPerGroup` also as its second half does.
    EW_DEVICE void load_scales(const PackedParams&, u32 address, u32 zero_offset) {}
    // Runs once the slices from `first` on are decoded, for the blocks from `first_block` on.
    template <u32 kSlices, u32 kBlocks>
    EW_DEVICE void finish(u32 (&weights)[kSlices][kBlocks][4], u32 first, u32 first_block) const {}
};

// The staged scale or zero at `address`, in the low bits.
EW_DEVICE u32 load_staged(u32 address) { return load_shared_word(address & ~3) >> address % 4 * 8; }

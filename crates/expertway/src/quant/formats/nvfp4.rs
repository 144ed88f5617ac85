//! NVFP4: E2M1 codes, with an E4M3 scale for each 16 inputs and a global scale. It rounds as TransformerEngine does.

use crate::numeric::SmallFloat;
use crate::quant::codec::{Codec, Decoder, Element, Quantizer, Scaling, amax, encode};

pub(super) static NVFP4: Codec = Codec {
    names: &["nvfp4"],
    saved_number: 5,
    element: Element::float(SmallFloat::E2M1),
    scaling: Scaling::Nv,
    quantize,
    decoder: DECODER,
    mixed_decoder: None,
    fp8_decoder: Some(Decoder { name: "Nvfp4Fp8", ..DECODER }),
};
const DECODER: Decoder = Decoder {
    name: "Nvfp4",
    header: "quant/formats/nvfp4.cuh",
    code_bits: 4,
    staged_scale_bytes: 8,
    suits_small_m: true,
};

/// The global scale takes the place of a zero in the result.
fn quantize(quantizer: Quantizer, values: &[f32], codes: &mut [u8]) -> Option<[u32; 2]> {
    let (largest, matrix_amax) = (SmallFloat::E2M1.largest, quantizer.block_amax?);
    let encoding =
        if matrix_amax == 0.0 { 1.0 } else { (SmallFloat::E4M3.largest * largest / matrix_amax).min(f32::MAX) };
    let (scale, global_scale) = (SmallFloat::E4M3.round(amax(values) * (encoding * (1.0 / largest))), 1.0 / encoding);
    let multiplier = (1.0 / (SmallFloat::E4M3.value(scale) * global_scale)).min(f32::MAX);
    encode(values, codes, |value| SmallFloat::E2M1.round(value * multiplier));
    Some([scale.into(), global_scale.to_bits()])
}

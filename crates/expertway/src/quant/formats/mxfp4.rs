//! MXFP4: E2M1 codes, with a power of two for each 32 inputs.

use crate::numeric::{SmallFloat, mx_value};
use crate::quant::codec::{Codec, Decoder, Element, Quantizer, Scaling, amax, encode};

pub(super) static MXFP4: Codec = Codec {
    names: &["mxfp4"],
    saved_number: 4,
    element: Element::float(SmallFloat::E2M1),
    scaling: Scaling::Mx,
    quantize,
    decoder: DECODER,
    mixed_decoder: None,
    fp8_decoder: Some(Decoder { name: "Mxfp4Fp8", ..DECODER }),
};
const DECODER: Decoder = Decoder {
    name: "Mxfp4",
    header: "quant/formats/mxfp4.cuh",
    code_bits: 4,
    staged_scale_bytes: 8,
    suits_small_m: false,
};

fn quantize(_: Quantizer, values: &[f32], codes: &mut [u8]) -> Option<[u32; 2]> {
    // The greatest magnitude falls in E2M1's last binade, from 4 to 8.
    let exponent = ((amax(values).to_bits() >> 23) as u8).saturating_sub(2);
    let multiplier = mx_value(254 - exponent);
    encode(values, codes, |value| SmallFloat::E2M1.round(value * multiplier));
    Some([exponent.into(), 0])
}

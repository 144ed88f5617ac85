//! E4M3 codes with scales that are too fine for [plain FP8](super::fp8): MXFP8, and FP8 in small blocks.

use crate::numeric::{ScaleRule, SmallFloat, greatest_finite, mx_exponent, mx_value};
use crate::quant::codec::{Codec, Decoder, Element, Quantizer, Scaling, amax, encode};

const E4M3: SmallFloat = SmallFloat::E4M3;
const LARGEST_CODE: u8 = 0x7e;

pub(super) static MXFP8: Codec = Codec {
    names: &["mxfp8"],
    saved_number: 6,
    element: Element::float(E4M3),
    scaling: Scaling::Mx,
    quantize: |quantizer, values, codes| {
        let exponent = mx_exponent(amax(values), E4M3.largest);
        encode_finite(quantizer, (mx_value(254 - exponent), mx_value(exponent)), values, codes);
        Some([exponent.into(), 0])
    },
    decoder: Decoder {
        name: "Mxfp8",
        header: "quant/formats/bytes.cuh",
        code_bits: 8,
        staged_scale_bytes: 8,
        suits_small_m: false,
    },
    mixed_decoder: None,
    fp8_decoder: None,
};

pub(super) static GROUPS: Codec = Codec {
    names: &["fp8_groups"],
    saved_number: 8,
    element: Element::float(E4M3),
    scaling: Scaling::PerGroup,
    quantize: |quantizer, values, codes| {
        let rule = ScaleRule::transformer_engine(E4M3.largest, 0.0, greatest_finite(quantizer.dtype), false);
        let (multiplier, scale) = rule.scaling(quantizer.block_amax.unwrap_or_else(|| amax(values)));
        encode_finite(quantizer, (multiplier, scale), values, codes);
        quantizer.stored([scale, 0.0])
    },
    decoder: Decoder { name: "Fp8Groups", staged_scale_bytes: 16, ..MXFP8.decoder },
    ..MXFP8
};

fn encode_finite(quantizer: Quantizer, (multiplier, scale): (f32, f32), values: &[f32], codes: &mut [u8]) {
    let last = (0..=LARGEST_CODE).rfind(|&code| !quantizer.overflows(E4M3.value(code) * scale)).unwrap_or(0);
    let kind = SmallFloat { largest: E4M3.value(last), ..E4M3 };
    encode(values, codes, |value| kind.round(value * multiplier));
}

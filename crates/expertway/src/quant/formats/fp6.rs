//! The two FP6 formats, with a scale for each output.

use crate::numeric::{SmallFloat, narrow, widen};
use crate::quant::codec::{Codec, Decoder, Element, Quantizer, Scaling, amax, encode};

pub(super) static E3M2: Codec = Codec {
    names: &["fp6_e3m2", "fp6"],
    saved_number: 2,
    element: Element::float(SmallFloat::E3M2),
    scaling: Scaling::PerRow,
    quantize: |quantizer, values, codes| quantize(SmallFloat::E3M2, quantizer, values, codes),
    decoder: Decoder {
        name: "Fp6",
        header: "quant/formats/fp6.cuh",
        code_bits: 6,
        staged_scale_bytes: 0,
        suits_small_m: true,
    },
    mixed_decoder: None,
    fp8_decoder: None,
};

pub(super) static E2M3: Codec = Codec {
    names: &["fp6_e2m3"],
    saved_number: 3,
    element: Element::float(SmallFloat::E2M3),
    quantize: |quantizer, values, codes| quantize(SmallFloat::E2M3, quantizer, values, codes),
    ..E3M2
};

/// A row's greatest magnitude is taken to be at least this, as in torchao.
const LEAST_AMAX: f32 = 1e-12;

fn quantize(kind: SmallFloat, quantizer: Quantizer, values: &[f32], codes: &mut [u8]) -> Option<[u32; 2]> {
    let scale_dtype = quantizer.scale_dtype;
    // A scale that has underflowed becomes the least there is.
    let mut bits = narrow(amax(values).max(LEAST_AMAX) / kind.largest, scale_dtype).max(1);
    if widen(bits, scale_dtype).is_finite() && quantizer.overflows(kind.largest * widen(bits, scale_dtype)) {
        bits -= 1;
    }
    let scale = widen(bits, scale_dtype);
    encode(values, codes, |value| kind.round(value / scale));
    quantizer.stored([scale, 0.0])
}

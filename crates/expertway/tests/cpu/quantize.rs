//! Quantising. The tests in Python compare it with torchao.

use expertway::{DType, LowBit, Packing, Result, Zeros};
use proptest::prelude::*;

use crate::array::Array;
use crate::packed::{Format, KINDS, any_format, assert_refused, dequantize, stack};
use crate::{FLOATS, Random, any_float, for_all};

fn quantize(packing: Packing, weight: &Array) -> Result<Vec<u8>> {
    let mut data = vec![0xff; packing.bytes()];
    packing.quantize(weight.tensor(), &mut data).map(|()| data)
}

fn restored(format: Format, weight: &Array, shape: [usize; 2], dtype: DType) -> Vec<f64> {
    let packing = format.packing(shape);
    dequantize(&stack(&[quantize(packing, weight).unwrap()], false), packing, 0, dtype, &shape).unwrap().values()
}

/// Each weight must be within half a step of its group's codes, and what rounding the scale and zero can add to that.
fn check(format: Format, weight: &Array, shape: [usize; 2]) {
    let (got, want) = (restored(format, weight, shape, DType::F32), weight.values());
    let (rounding, least) = match format.scale_dtype {
        DType::BF16 => (2f64.powi(-8), 1e-37),
        DType::F16 => (2f64.powi(-11), 2f64.powi(-24)),
        _ => (2f64.powi(-22), 1e-37),
    };
    let size = match format.kind.0 {
        LowBit::Int4 => format.group_size,
        LowBit::Mxfp4 => 32,
        _ => shape[1],
    };
    let rows = got.chunks(shape[1]).zip(want.chunks(shape[1]));
    for (got, want) in rows.flat_map(|(got, want)| got.chunks(size).zip(want.chunks(size))) {
        let (low, high) = want.iter().fold((f64::MAX, f64::MIN), |(low, high), &w| (low.min(w), high.max(w)));
        let magnitude = high.max(-low);
        for (&got, &want) in got.iter().zip(want) {
            let half_step = match format.kind {
                (_, Zeros::Float) => (high - low) / 30.0 + 4.0 * rounding * magnitude + least,
                (_, Zeros::Integer) => (high.max(0.0) - low.min(0.0)) * (1.0 / 30.0 + rounding) + least,
                (LowBit::Int4, _) => magnitude * (1.0 / 15.0 + rounding) + least,
                (LowBit::Fp6E3M2, _) => (want.abs() / 8.0).max(magnitude / 28.0 / 31.0) + 14.0 * least,
                (LowBit::Fp6E2M3, _) => (want.abs() / 16.0).max(magnitude / 7.5 / 15.0) + 4.0 * least,
                _ => (want.abs() / 4.0).max(magnitude / 16.0),
            };
            assert!((got - want).abs() <= half_step, "{want} became {got} in {low}..{high}: {format:?}");
        }
    }
}

#[test]
fn any_weight_is_rounded_to_a_near_code() {
    let sizes = (1..20usize, 1..40usize, any::<bool>(), -20..12, prop::sample::select(&[0.0, 0.0, 3.0, -3.0][..]));
    for_all(200, (any_format(), any_float(), sizes), |(format, dtype, (outputs, eights, transposed, power, mean))| {
        let (format, shape, mut random) = (Format { reordered: false, ..format }, [outputs, 8 * eights], Random(1));
        let weight =
            Array::stale(dtype, &shape, transposed, 1).filled(|| (mean + random.within(1.0)) * 2f64.powi(power));
        check(format, &weight, shape);
    });
}

#[test]
fn zeros_stay_zeros_and_constants_stay_close() {
    for (kind, dtype) in KINDS.into_iter().flat_map(|kind| FLOATS.map(|dtype| (kind, dtype))) {
        let (format, shape) = (Format::new(kind, dtype), [2, 40]);
        assert_eq!(restored(format, &Array::dense(dtype, &shape).filled(|| 0.0), shape, DType::F32), [0.0; 80]);
        for value in [-3.0, 1e-7, 1000.0] {
            check(format, &Array::dense(dtype, &shape).filled(|| value), shape);
        }
    }
}

#[test]
fn the_greatest_f16_weights_stay_finite() {
    for kind in KINDS {
        for values in [[65504.0, -65504.0], [65504.0, 1.0], [-65504.0, -9.0]] {
            let mut cycle = values.into_iter().cycle();
            let weight = Array::dense(DType::F16, &[1, 8]).filled(|| cycle.next().unwrap());
            let got = restored(Format::new(kind, DType::F16), &weight, [1, 8], DType::F16);
            assert!(got.iter().zip(values).all(|(got, want)| (got - want).abs() < 16384.0), "{kind:?} {got:?}");
        }
    }
}

#[test]
fn bad_weights_are_refused() {
    let shape = [300, 1024];
    let mut weight = Array::dense(DType::F32, &shape).filled(|| 1.0);
    weight.set(299 * 1024, f64::NAN);
    for kind in KINDS {
        let packing = Format::new(kind, DType::F16).packing(shape);
        weight.set(130 * 1024 + 5, f64::NEG_INFINITY);
        assert_refused(quantize(packing, &weight), "`weight` is -inf at [130, 5], but must be finite");
        weight.set(130 * 1024 + 5, 1e9);
        let words = if kind.0 == LowBit::Mxfp4 { "NaN at [299, 0]" } else { "row 130, which overflows float16 scales" };
        assert_refused(quantize(packing, &weight), words);
    }
    let packing = Packing::new(LowBit::Int4, shape).unwrap();
    assert_refused(quantize(packing.reordered().unwrap(), &weight), "`reordered`");
    assert_refused(quantize(packing, &Array::dense(DType::F32, &[1, 1024])), "`weight` has shape [1, 1024]");
    assert_refused(quantize(packing, &Array::dense(DType::I32, &shape)), "`weight` is int32");
    assert_refused(packing.quantize(weight.tensor(), &mut []), "`out` holds 0 bytes");
}

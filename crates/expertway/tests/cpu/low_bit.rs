//! Products with low-bit weights. Their scales are powers of two and their rows small whole numbers, so the results
//! must be right to the last bit.

use std::cell::Cell;

use expertway::{DType, Device, GroupedLinear, Linear, LowBit, Packing, Result, Unpacked, Weight, Zeros};
use proptest::prelude::*;

use crate::array::Array;
use crate::linear::run_grouped;
use crate::packed::{Format, KINDS, any_format, assert_refused, assert_same, dequantize, stack};
use crate::{FLOATS, Random, any_float, for_all};

/// The most rows that every instruction set multiplies without a panel.
const FEW_ROWS: usize = 6;

/// A packed matrix for each expert, and the values that they stand for.
pub struct Stack {
    data: Array,
    packing: Packing,
    shape: [usize; 3],
    values: Vec<f32>,
}

impl Stack {
    pub fn new(format: Format, experts: usize, shape: [usize; 2], float: impl Fn(&mut Random) -> f32) -> Self {
        let mut random = Random(shape[0] as u64);
        let saved: Vec<_> = (0..experts).map(|_| format.saved(shape, &mut random, &float)).collect();
        let data = stack(&saved.iter().map(|saved| saved.pack().unwrap()).collect::<Vec<_>>(), true);
        let values = saved.into_iter().flat_map(|saved| saved.values).collect();
        Self { data, packing: format.packing(shape), shape: [experts, shape[0], shape[1]], values }
    }

    pub fn weight(&self) -> Weight<'_> {
        Weight::packed(self.data.tensor(), self.packing).unwrap()
    }

    pub fn decoded(&self) -> Array {
        let mut values = self.values.iter();
        Array::dense(DType::F32, &self.shape).filled(|| f64::from(*values.next().unwrap()))
    }

    fn multiply(&self, x: &Array, counts: &[usize]) -> Result<Vec<f64>> {
        let (mut out, mut sizes) = (Array::dense(DType::F32, &[x.len() / self.shape[2], self.shape[1]]), counts.iter());
        let counts = Array::dense(DType::I32, &[counts.len()]).filled(|| *sizes.next().unwrap() as f64);
        run_grouped(GroupedLinear::new(x.tensor(), self.weight(), counts.tensor()), &mut out).map(|()| out.values())
    }

    fn want(&self, x: &Array, counts: &[usize]) -> Vec<f64> {
        let ([_, outputs, inputs], x) = (self.shape, x.values());
        let matrices = self.values.chunks(outputs * inputs).zip(counts).flat_map(|(w, &count)| vec![w; count]);
        let dot = |x: &[f64], w: &[f32]| x.iter().zip(w).map(|(x, &w)| x * f64::from(w)).sum();
        x.chunks(inputs).zip(matrices).flat_map(|(x, w)| w.chunks(inputs).map(move |w| dot(x, w))).collect()
    }
}

fn power_of_two(random: &mut Random) -> f32 {
    2f32.powi(random.whole(-1, 1) as i32).copysign(random.within(1.0) as f32)
}

fn check(format: Format, dtype: DType, counts: &[usize], shape: [usize; 2]) {
    let (w, mut random) = (Stack::new(format, counts.len(), shape, power_of_two), Random(1));
    let x = Array::stale(dtype, &[counts.iter().sum(), shape[1]], false, 1).filled(|| random.whole(-3, 3));
    assert_same(&w.multiply(&x, counts).unwrap(), &w.want(&x, counts), &(format, dtype, counts, shape));
}

/// Rows of the identity pick out each weight, in registers and in a panel.
fn check_each_weight(w: &Stack, dtype: DType, case: &dyn std::fmt::Debug) {
    for rows in [1, 64] {
        for first in (0..64).step_by(rows) {
            let mut x = Array::dense(dtype, &[rows, 64]).filled(|| 0.0);
            (0..rows).for_each(|row| x.set(row * 64 + first + row, 1.0));
            assert_same(&w.multiply(&x, &[rows]).unwrap(), &w.want(&x, &[rows]), &(case, dtype, rows));
        }
    }
}

#[test]
fn every_code_is_multiplied_exactly_in_every_place() {
    for kind in KINDS {
        let w = Stack::new(Format::new(kind, DType::BF16), 1, [64, 64], power_of_two);
        [DType::BF16, DType::F32].into_iter().for_each(|dtype| check_each_weight(&w, dtype, &kind));
    }
}

/// Random codes with scales that are powers of two. The tests in Python hold `dequantize` to these formats' definitions.
fn from_parts(format: LowBit, zeros: Zeros, shape @ [outputs, inputs]: [usize; 2]) -> Stack {
    let (mut packing, mut random) = (Packing::new(format, shape).unwrap(), Random(inputs as u64));
    let mut bytes = |count, low, high| Vec::from_iter((0..count).map(|_| random.whole(low, high) as u8));
    let floats = |exponents: Vec<u8>| exponents.into_iter().flat_map(|byte| (u32::from(byte) << 23).to_le_bytes());
    let scales: Vec<u8> = match format {
        LowBit::Nvfp4 => {
            bytes(outputs * inputs.div_ceil(16), 0, 126).into_iter().chain(floats(bytes(outputs, 125, 129))).collect()
        }
        LowBit::Mxfp8 => bytes(outputs * inputs.div_ceil(32), 125, 129),
        _ => {
            packing = packing.scale_dtype(DType::F32).unwrap().group_size(96).unwrap();
            floats(bytes(outputs * inputs.div_ceil(96), 125, 129)).collect()
        }
    };
    let packing = if zeros == Zeros::Integer { packing.zeros(zeros).unwrap() } else { packing };
    let zeros = bytes(if zeros == Zeros::Integer { scales.len() / 4 } else { 0 }, 0, 255);
    let mut codes = bytes(outputs * inputs / if format == LowBit::Nvfp4 { 2 } else { 1 }, 0, 255);
    // As E4M3 these are NaN, which only the first output keeps.
    codes[inputs..].iter_mut().filter(|code| **code & 127 == 127).for_each(|code| *code -= 1);

    let mut data = vec![0xff; packing.bytes()];
    packing.pack(Unpacked { codes: &codes, scales: &scales, zeros: &zeros, groups: &[] }, &mut data).unwrap();
    let mut again = [&codes, &scales, &zeros].map(|part| vec![0xff; part.len()]);
    let [own_codes, own_scales, own_zeros] = &mut again;
    packing
        .unpack(&data, Unpacked { codes: own_codes, scales: own_scales, zeros: own_zeros, groups: &mut [] })
        .unwrap();
    assert!(again == [codes, scales, zeros], "{format}");

    let (data, shape) = (stack(&[data], true), [1, outputs, inputs]);
    let values = dequantize(&data, packing, 0, DType::F32, &shape).unwrap().values();
    Stack { data, packing, shape, values: values.into_iter().map(|value| value as f32).collect() }
}

#[test]
fn every_weight_of_nvfp4_and_of_8_bits_is_multiplied_exactly() {
    let symmetric =
        [LowBit::Nvfp4, LowBit::Mxfp8, LowBit::Fp8Groups, LowBit::Int8].map(|format| (format, Zeros::Symmetric));
    for (format, zeros) in symmetric.into_iter().chain([(LowBit::Int8, Zeros::Integer)]) {
        let (w, inputs) = (from_parts(format, zeros, [37, 216]), 216);
        for (dtype, rows) in
            [DType::BF16, DType::F32].into_iter().flat_map(|dtype| [1, 2, 3, 4, 72].map(|rows| (dtype, rows)))
        {
            for first in (0..inputs).step_by(rows) {
                let mut x = Array::dense(dtype, &[rows, inputs]).filled(|| 0.0);
                (0..rows).for_each(|row| x.set(row * inputs + first + row, 1.0));
                assert_same(&w.multiply(&x, &[rows]).unwrap(), &w.want(&x, &[rows]), &(format, dtype, rows));
            }
        }
    }
}

#[test]
fn every_e8m0_scale_is_applied() {
    let byte = Cell::new(0);
    // The next ones overflow FP32. The last is NaN.
    let next = |_: &mut Random| {
        f32::from_bits(Some(byte.replace(byte.get() + 1)).filter(|&byte| byte < 253).unwrap_or(255) << 23)
    };
    check_each_weight(&Stack::new(Format::new(KINDS[5], DType::U8), 1, [128, 64], next), DType::F32, &"");
}

#[test]
fn any_format_and_shape_is_exact() {
    let counts = prop::collection::vec(prop_oneof![0..3usize, 0..12usize, 0..40usize], 1..4);
    for_all(
        120,
        (any_format(), any_float(), counts, 1..70usize, 1..42usize),
        |(format, dtype, counts, outputs, eights)| {
            check(format, dtype, &counts, [outputs, 8 * eights]);
        },
    );
}

#[test]
fn groups_may_cross_blocks() {
    let cases = [(0, 96, true), (1, usize::MAX, false), (1, 32, false), (3, 32, false), (5, 32, false)];
    for (kind, group_size, reordered) in cases {
        let format = Format { group_size, reordered, ..Format::new(KINDS[kind], DType::F16) };
        for dtype in [DType::BF16, DType::F32] {
            check(format, dtype, &[FEW_ROWS, 1], [3, 8232]);
            check(format, dtype, &[11], [9, 1064]);
        }
    }
}

#[test]
fn one_row_is_exact_for_every_group_size_and_length() {
    for (kind, group_size) in
        KINDS[..3].iter().flat_map(|&kind| [32, 64, 96, 128, 160, 256, usize::MAX].map(|size| (kind, size)))
    {
        for inputs in [8, 32, 40, 96, 104, 128, 168, 200, 288, 328] {
            check(Format { group_size, ..Format::new(kind, DType::F16) }, DType::F16, &[1], [9, inputs]);
        }
    }
}

#[test]
fn several_tiles_and_empty_experts_are_exact() {
    let format = Format { reordered: true, ..Format::new(KINDS[1], DType::F32) };
    check(format, DType::BF16, &[0, 0, 0, 0], [8, 8]);
    check(format, DType::BF16, &[0, 1, 7, 0, 33, 193, 0], [20, 40]);
    check(format, DType::F16, &[2, 11], [2100, 8]);
}

#[test]
fn very_large_and_small_rows_are_exact() {
    for (kind, rows, power) in KINDS.into_iter().flat_map(|kind| [(kind, 1, -100), (kind, 2, 110), (kind, 11, 110)]) {
        let (w, mut random) = (Stack::new(Format::new(kind, DType::BF16), 1, [9, 72], power_of_two), Random(1));
        let x = Array::dense(DType::BF16, &[rows, 72]).filled(|| random.whole(-3, 3) * 2f64.powi(power));
        assert_same(&w.multiply(&x, &[rows]).unwrap(), &w.want(&x, &[rows]), &(kind, power));
    }
}

#[test]
fn a_nan_spoils_only_its_row() {
    for (dtype, rows) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 3), (dtype, 13)]) {
        let w = Stack::new(Format::new(KINDS[0], dtype), 1, [9, 72], power_of_two);
        let mut x = Array::dense(dtype, &[rows, 72]).filled(|| 1.0);
        x.set(72 + 70, f64::NAN);
        assert_same(&w.multiply(&x, &[rows]).unwrap(), &w.want(&x, &[rows]), &dtype);
    }
}

#[test]
fn a_dense_product_adds_its_bias() {
    let saved = Format::new(KINDS[4], DType::F32).saved([5, 8], &mut Random(0), power_of_two);
    let (data, mut out) = (stack(&[saved.pack().unwrap()], false), Array::dense(DType::F32, &[1, 5]));
    let (x, bias) = (Array::dense(DType::F16, &[1, 8]).filled(|| 1.0), Array::dense(DType::F32, &[5]).filled(|| 3.0));
    let call = Linear::new(x.tensor(), Weight::packed(data.tensor(), saved.packing).unwrap()).bias(bias.tensor());
    call.run(&Device::cpu(), out.tensor_mut(), Array::scratch(0).tensor_mut()).unwrap();
    let want: Vec<f64> = saved.values.chunks(8).map(|w| 3.0 + f64::from(w.iter().sum::<f32>())).collect();
    assert_eq!(out.values(), want);
}

#[test]
fn an_order_that_was_not_packed_is_refused() {
    let mut w = Stack::new(Format { reordered: true, ..Format::new(KINDS[2], DType::F16) }, 1, [3, 72], power_of_two);
    w.data.set(w.data.len() - 1, 255.0);
    assert_refused(w.multiply(&Array::dense(DType::F32, &[1, 72]), &[1]), "it must come from `pack`");
}

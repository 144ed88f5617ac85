//! Products of small whole numbers are exact in FP32, so these results must be right to the last bit.

use expertway::{DType, Device, GroupedLinear, Linear, Result};
use proptest::prelude::*;

use crate::{FLOATS, Random, any_float, any_index, array::Array, for_all};

#[derive(Clone, Debug)]
struct Case {
    dtype: DType,
    out_dtype: DType,
    bias: Option<DType>,
    /// The type of the counts, or `None` for a `Linear`.
    grouped: Option<DType>,
    counts: Vec<usize>,
    spare_rows: usize,
    outputs: usize,
    inputs: usize,
    transposed: bool,
    gap: usize,
}

impl Case {
    fn dense(dtype: DType, [rows, outputs, inputs]: [usize; 3], transposed: bool) -> Self {
        let (out_dtype, counts) = (DType::F32, vec![rows]);
        Self { dtype, out_dtype, bias: None, grouped: None, counts, spare_rows: 0, outputs, inputs, transposed, gap: 0 }
    }

    fn check(&self) {
        let &Self { dtype, outputs, inputs, gap, .. } = self;
        let (groups, rows) = (self.counts.len(), self.counts.iter().sum::<usize>() + self.spare_rows);
        let (mut random, skipped) = (Random(rows as u64), usize::from(self.grouped.is_none()));
        let mut array = |dtype, shape: &[usize], transposed| {
            Array::stale(dtype, shape, transposed, gap).filled(|| random.whole(-4, 4))
        };
        let x = array(dtype, &[rows, inputs], false);
        let w = array(dtype, &[groups, outputs, inputs][skipped..], self.transposed);
        let bias = self.bias.map(|dtype| array(dtype, &[groups, outputs][skipped..], false));

        let (x_values, w_values) = (x.values(), w.values());
        let mut want = Array::stale(self.out_dtype, &[rows, outputs], false, gap).filled(|| 0.0);
        let row_groups = self.counts.iter().enumerate().flat_map(|(group, &count)| vec![group; count]);
        for (row, (x, group)) in x_values.chunks(inputs).zip(row_groups).enumerate() {
            for (col, line) in (group * outputs..).take(outputs).enumerate() {
                let start = bias.as_ref().map_or(0.0, |bias| bias.get(line));
                want.set(
                    row * outputs + col,
                    x.iter().zip(&w_values[line * inputs..]).fold(start, |sum, (x, w)| sum + x * w),
                );
            }
        }

        let (mut got, bias) =
            (Array::stale(self.out_dtype, &[rows, outputs], false, gap), bias.as_ref().map(Array::tensor));
        if let Some(dtype) = self.grouped {
            let mut counts = self.counts.iter();
            let counts = Array::dense(dtype, &[groups]).filled(|| *counts.next().unwrap() as f64);
            run_grouped(GroupedLinear::new(x.tensor(), w.tensor(), counts.tensor()).bias(bias), &mut got).unwrap();
        } else {
            let call = Linear::new(x.tensor(), w.tensor()).bias(bias);
            let mut scratch = Array::scratch(call.scratch_bytes(&Device::cpu()).unwrap());
            call.run(&Device::cpu(), got.tensor_mut(), scratch.tensor_mut()).unwrap();
        }
        assert_eq!((0..got.len()).find(|&index| got.get(index) != want.get(index)), None, "{self:?}");
        assert!(got.bytes() == want.bytes(), "the gaps between rows were written to: {self:?}");
    }
}

pub fn run_grouped(call: GroupedLinear<'_>, out: &mut Array) -> Result<()> {
    let mut scratch = Array::scratch(call.scratch_bytes(&Device::cpu())?);
    call.run(&Device::cpu(), out.tensor_mut(), scratch.tensor_mut())
}

#[test]
fn any_shape_and_layout_is_exact() {
    let types = (any_float(), any::<bool>(), prop::option::of(any_float()), prop::option::of(any_index()));
    let counts = prop::collection::vec(prop_oneof![0..4usize, 0..16usize, 0..70usize], 1..5);
    let sizes = (counts, 0..3usize, 1..150usize, 1..20usize, any::<bool>(), 0..4usize);
    let cases = (types, sizes).prop_map(|((dtype, wide, bias, grouped), sizes)| {
        let (mut counts, mut spare_rows, outputs, eights, transposed, gap) = sizes;
        if grouped.is_none() {
            (counts, spare_rows) = (vec![counts[0]], 0);
        }
        let (out_dtype, inputs) = (if wide { DType::F32 } else { dtype }, 8 * eights);
        Case { dtype, out_dtype, bias, grouped, counts, spare_rows, outputs, inputs, transposed, gap }
    });
    for_all(300, cases, |case| case.check());
}

#[test]
fn sizes_beyond_one_block_are_exact() {
    let many_rows = [[192, 33, 24], [193, 33, 24], [391, 520, 8], [14, 1100, 16], [35, 70, 1064]];
    let few_rows = [[5, 37, 8232], [2, 70_001, 8], [6, 20_000, 8], [10, 20_000, 8]];
    for shape in many_rows.into_iter().chain(few_rows) {
        for dtype in FLOATS {
            Case::dense(dtype, shape, false).check();
            Case::dense(dtype, shape, true).check();
        }
    }
}

#[test]
fn every_row_count_is_exact() {
    for rows in 0..=66 {
        Case::dense(DType::BF16, [rows, 41, 72], false).check();
        Case::dense(DType::BF16, [rows, 41, 72], true).check();
    }
}

#[test]
fn empty_experts_are_skipped() {
    for counts in [vec![0, 0, 0, 0], vec![16, 16, 16, 0], vec![1, 7, 0, 33, 129]] {
        Case { counts, grouped: Some(DType::I32), ..Case::dense(DType::BF16, [0, 40, 24], false) }.check();
    }
}

#[test]
fn elements_beyond_two_to_the_32_are_reached() {
    let (groups, outputs, inputs, far) = (3, 40, 24, 1 << 28);
    for (rows, strides) in
        [(3, [far * 16, far / 2, 1]), (20, [far * 16, far / 2, 1]), (3, [far * 16, 1, far]), (20, [far * 16, 1, far])]
    {
        let mut random = Random(1);
        let mut sparse = |shape: &[usize], strides: &[usize]| {
            Array::sparse(DType::BF16, shape, strides).filled(|| random.whole(-3, 3))
        };
        // The odd group stride keeps the groups' elements apart.
        let w = sparse(&[groups, outputs, inputs], &[strides[0] + 101, strides[1], strides[2]]);
        let (x, mut out) = (sparse(&[rows, inputs], &[far * 4, 1]), sparse(&[rows, outputs], &[far * 4, 1]));
        let mut counts = Array::dense(DType::I64, &[groups]).filled(|| 0.0);
        counts.set(groups - 1, rows as f64);
        run_grouped(GroupedLinear::new(x.tensor(), w.tensor(), counts.tensor()), &mut out).unwrap();
        let (x, w) = (x.values(), w.values());
        let lines = || w.chunks(inputs).skip((groups - 1) * outputs);
        let want: Vec<f64> =
            x.chunks(inputs).flat_map(|x| lines().map(move |w| x.iter().zip(w).map(|(x, w)| x * w).sum())).collect();
        assert_eq!(out.values(), want);
    }
}

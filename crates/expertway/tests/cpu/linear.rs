//! Products of small whole numbers are exact in FP32, so these results must be right to the last bit.

use expertway::internal::steps::{Operand, Pass};
use expertway::{Buffer, DType, Device, F8E4M3, GroupedLinear, Linear, Result, Weight};
use proptest::prelude::*;

use crate::array::Array;
use crate::{FLOATS, Random, any_float, any_index, for_all};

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

#[test]
fn fp8_weights_are_exact() {
    for (dtype, rows, outputs, inputs) in
        [(DType::BF16, 1, 256, 16), (DType::F16, 5, 41, 4240), (DType::F32, 35, 131, 272), (DType::BF16, 13, 16, 144)]
    {
        let mut random = Random(rows as u64);
        let x = Array::dense(dtype, &[rows, inputs]).filled(|| random.whole(-2, 2));
        // Codes below 1, subnormals included, keep every sum within 24 bits.
        let mut w = Array::stale(DType::F8E4M3, &[outputs, inputs], false, 3)
            .filled(|| random.whole(0, 0x37) + 128.0 * random.whole(0, 1));
        w.set(inputs - 1, 127.0);
        w.set(2 * inputs, 255.0);
        let blocks = [outputs.div_ceil(128), inputs.div_ceil(128)];
        let scales = Array::dense(DType::F32, &blocks).filled(|| random.whole(1, 3));

        let call = Linear::new(x.tensor(), Weight::fp8(w.tensor(), scales.tensor()));
        let mut got = Array::dense(DType::F32, &[rows, outputs]);
        call.run(&Device::cpu(), got.tensor_mut(), Array::scratch(0).tensor_mut()).unwrap();
        let (x, w, scales) = (x.values(), w.values(), scales.values());
        for (index, got) in got.values().into_iter().enumerate() {
            let (row, output) = (index / outputs, index % outputs);
            let term = |input: usize| {
                let weight = F8E4M3(w[output * inputs + input] as u8).to_f32();
                x[row * inputs + input] * f64::from(weight) * scales[output / 128 * blocks[1] + input / 128]
            };
            let want: f64 = (0..inputs).map(term).sum();
            assert!(got == want || (got.is_nan() && want.is_nan()), "[{row}, {output}] is {got}, not {want}");
        }
    }
}

#[test]
fn weight_gradients_are_exact() {
    const TOKENS: usize = 9;
    let shapes: [(&[usize], usize, usize); 3] = [(&[1, 0, 33], 200, 24), (&[2, 515], 8, 40), (&[7], 24, 520)];
    for (counts, outputs, inputs) in shapes {
        for (dtype, transposed) in FLOATS.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)]) {
            let (rows, mut random, mut sizes) = (counts.iter().sum(), Random(outputs as u64), counts.iter());
            let sorted = Array::stale(dtype, &[rows, inputs], false, 1).filled(|| random.whole(-4, 4));
            let other = Array::stale(dtype, &[TOKENS, outputs], false, 1).filled(|| random.whole(-4, 4));
            let gather = Array::dense(DType::I32, &[rows]).filled(|| random.whole(0, TOKENS as i64 - 1));
            let sizes = Array::dense(DType::I64, &[counts.len()]).filled(|| *sizes.next().unwrap() as f64);

            let mut sums = vec![0.0; counts.len() * outputs * inputs];
            let row_groups = counts.iter().enumerate().flat_map(|(group, &count)| vec![group; count]);
            for (row, (right, group)) in sorted.values().chunks(inputs).zip(row_groups).enumerate() {
                for (output, sums) in sums.chunks_mut(inputs).skip(group * outputs).take(outputs).enumerate() {
                    let left = other.get(gather.get(row) as usize * outputs + output);
                    sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
                }
            }
            let [mut got, want] =
                [(); 2].map(|()| Array::stale(dtype, &[counts.len(), outputs, inputs], transposed, 2));
            let (device, grads) = (Device::cpu(), Operand { gather: Some(gather.tensor()), ..other.tensor().into() });
            let pass = Pass::new(&device, &Buffer::host);
            // SAFETY: the CPU checks a gather.
            unsafe { pass.wgrad(grads, sorted.tensor().into(), Some(sizes.tensor()), got.tensor_mut(), false) }
                .unwrap();
            let mut sums = sums.into_iter();
            assert!(got.bytes() == want.filled(|| sums.next().unwrap()).bytes(), "{dtype} {counts:?} {transposed}");
        }
    }
}

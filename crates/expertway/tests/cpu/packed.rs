//! Packing, unpacking and decoding low-bit weights, against the formats' definitions.

use expertway::{DType, Device, LowBit, Packing, Result, Unpacked, Weight, Zeros, bf16, f16};
use proptest::prelude::*;

use crate::array::Array;
use crate::{FLOATS, Random, any_float, for_all};

pub const KINDS: [(LowBit, Zeros); 6] = [
    (LowBit::Int4, Zeros::Float),
    (LowBit::Int4, Zeros::Integer),
    (LowBit::Int4, Zeros::Symmetric),
    (LowBit::Fp6E3M2, Zeros::Symmetric),
    (LowBit::Fp6E2M3, Zeros::Symmetric),
    (LowBit::Mxfp4, Zeros::Symmetric),
];

/// A packing, less its shape. What a format has no choice of is ignored.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub kind: (LowBit, Zeros),
    pub group_size: usize,
    pub scale_dtype: DType,
    pub reordered: bool,
}

pub fn any_format() -> impl Strategy<Value = Format> {
    let group_sizes = prop::sample::select(&[32, 64, 96, 128, 256, usize::MAX][..]);
    (prop::sample::select(&KINDS[..]), group_sizes, any_float(), prop::bool::weighted(0.3))
        .prop_map(|(kind, group_size, scale_dtype, reordered)| Format { kind, group_size, scale_dtype, reordered })
}

/// One matrix in its saved form, and what that stands for.
pub struct Saved {
    pub packing: Packing,
    pub parts: [Vec<u8>; 4],
    pub values: Vec<f32>,
}

impl Format {
    pub fn new(kind: (LowBit, Zeros), scale_dtype: DType) -> Self {
        Self { kind, group_size: 32, scale_dtype, reordered: false }
    }

    pub fn packing(self, shape: [usize; 2]) -> Packing {
        let (format, zeros) = self.kind;
        let mut packing = Packing::new(format, shape).unwrap();
        if format != LowBit::Mxfp4 {
            packing = packing.scale_dtype(self.scale_dtype).unwrap();
        }
        if format == LowBit::Int4 {
            packing = packing.zeros(zeros).unwrap().group_size(self.group_size).unwrap();
            packing = if self.reordered { packing.reordered().unwrap() } else { packing };
        }
        packing
    }

    /// The value of a code, with no scale or zero.
    fn code_value(self, code: usize) -> f32 {
        let (exponent_bits, mantissa_bits) = match self.kind.0 {
            LowBit::Int4 => return code as f32,
            LowBit::Fp6E3M2 => (3, 2),
            LowBit::Fp6E2M3 => (2, 3),
            _ => (2, 1),
        };
        let (exponent, bias) = ((code >> mantissa_bits) as i32 % (1 << exponent_bits), (1 << (exponent_bits - 1)) - 1);
        let mantissa = (code % (1 << mantissa_bits)) as f32 / (1 << mantissa_bits) as f32;
        let magnitude = (mantissa + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - bias);
        if code >> (exponent_bits + mantissa_bits) == 0 { magnitude } else { -magnitude }
    }

    /// Each 64 inputs of a row have every code, at places that move from one row to the next. `float` gives the scales
    /// and float zeros; for MXFP4 only its exponent counts.
    pub fn saved(
        self,
        [outputs, inputs]: [usize; 2],
        random: &mut Random,
        float: impl Fn(&mut Random) -> f32,
    ) -> Saved {
        let (format, zeros) = self.kind;
        let (bits, group_size) = match format {
            LowBit::Int4 => (4, self.group_size),
            LowBit::Mxfp4 => (4, 32),
            _ => (6, inputs),
        };
        let (mut codes, mut scales, mut zero_bytes) = (vec![0; outputs * inputs * bits / 8], Vec::new(), Vec::new());
        let (mut groups, mut values): (Vec<usize>, _) = ((0..inputs).map(|at| at / group_size).collect(), Vec::new());
        let reordered = self.reordered && format == LowBit::Int4;
        for input in (0..inputs).filter(|_| reordered) {
            groups.swap(input, random.whole(0, input as i64) as usize);
        }
        let mut order: Vec<usize> = (0..inputs.next_multiple_of(64)).collect();
        (0..order.len()).for_each(|at| order.swap(at, random.whole((at / 64 * 64) as i64, at as i64) as usize));
        let push = |bytes: &mut Vec<u8>, value: f32| {
            let (bits, value) = match self.scale_dtype {
                _ if format == LowBit::Mxfp4 => {
                    let byte = value.to_bits() >> 23 & 0xff;
                    bytes.push(byte as u8);
                    return if byte == 255 { f32::NAN } else { 2f64.powi(byte as i32 - 127) as f32 };
                }
                DType::BF16 => (bf16::from_f32(value).to_bits().into(), bf16::from_f32(value).into()),
                DType::F16 => (f16::from_f32(value).to_bits().into(), f16::from_f32(value).into()),
                _ => (value.to_bits(), value),
            };
            bytes.extend(&bits.to_le_bytes()[..self.scale_dtype.bytes()]);
            value
        };
        for output in 0..outputs {
            let mut group = |_| {
                let scale = push(&mut scales, float(random));
                match zeros {
                    Zeros::Float => (8.0, scale, push(&mut zero_bytes, float(random))),
                    Zeros::Integer => {
                        zero_bytes.push(random.whole(0, 16) as u8);
                        (zero_bytes[zero_bytes.len() - 1].into(), scale, -0.0)
                    }
                    _ => (if format == LowBit::Int4 { 8.0 } else { 0.0 }, scale, -0.0),
                }
            };
            let terms: Vec<(f32, f32, f32)> = (0..inputs.div_ceil(group_size)).map(&mut group).collect();
            for (input, &group) in groups.iter().enumerate() {
                let (code, (shift, scale, offset)) = ((order[input] + output) % (1 << bits), terms[group]);
                for (bit, at) in ((output * inputs + input) * bits..).take(bits).enumerate() {
                    codes[at / 8] |= ((code >> bit & 1) << (at % 8)) as u8;
                }
                values.push((self.code_value(code) - shift).mul_add(scale, offset));
            }
        }
        let groups = groups.iter().filter(|_| reordered).flat_map(|&group| (group as i32).to_le_bytes()).collect();
        Saved { packing: self.packing([outputs, inputs]), parts: [codes, scales, zero_bytes, groups], values }
    }
}

impl Saved {
    pub fn pack(&self) -> Result<Vec<u8>> {
        let ([codes, scales, zeros, groups], mut data) = (&self.parts, vec![0xff; self.packing.bytes()]);
        self.packing.pack(Unpacked { codes, scales, zeros, groups }, &mut data).map(|()| data)
    }

    fn unpack(&self, data: &[u8]) -> Result<[Vec<u8>; 4]> {
        let mut parts = self.parts.each_ref().map(|part| vec![0xff; part.len()]);
        let [codes, scales, zeros, groups] = &mut parts;
        self.packing.unpack(data, Unpacked { codes, scales, zeros, groups }).map(|()| parts)
    }
}

/// Packed matrices, as `[bytes]` for one and otherwise `[matrices, bytes]` at odd addresses.
pub fn stack(matrices: &[Vec<u8>], grouped: bool) -> Array {
    let (shape, mut bytes) = ([matrices.len(), matrices[0].len()], matrices.iter().flatten());
    Array::stale(DType::U8, &shape[usize::from(!grouped)..], false, 1).filled(|| f64::from(*bytes.next().unwrap()))
}

pub fn dequantize(data: &Array, packing: Packing, first_input: usize, dtype: DType, shape: &[usize]) -> Result<Array> {
    let mut out = Array::dense(dtype, shape);
    Weight::packed(data.tensor(), packing)?.dequantize(&Device::cpu(), first_input, out.tensor_mut()).map(|()| out)
}

pub fn assert_same(got: &[f64], want: &[f64], case: &dyn std::fmt::Debug) {
    assert_eq!(got.len(), want.len());
    let wrong = got.iter().zip(want).enumerate().find(|(_, (a, b))| a != b && !(a.is_nan() && b.is_nan()));
    assert_eq!(wrong, None, "{case:?}");
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(words), "{message}");
}

fn check(format: Format, [experts, outputs, inputs]: [usize; 3], wanted: std::ops::Range<usize>, dtype: DType) {
    let mut random = Random(inputs as u64);
    let saved: Vec<_> =
        (0..experts).map(|_| format.saved([outputs, inputs], &mut random, |r| r.within(3.0) as f32)).collect();
    let packed: Vec<_> = saved.iter().map(|saved| saved.pack().unwrap()).collect();
    assert!(saved[0].unpack(&packed[0]).unwrap() == saved[0].parts, "{format:?}");

    let shape = &[experts, outputs, wanted.len()][usize::from(experts == 1)..];
    let got = dequantize(&stack(&packed, experts > 1), saved[0].packing, wanted.start, dtype, shape).unwrap();
    let mut values = saved.iter().flat_map(|saved| saved.values.chunks(inputs)).flat_map(|row| &row[wanted.clone()]);
    let want = Array::dense(dtype, shape).filled(|| f64::from(*values.next().unwrap()));
    assert!(got.bytes() == want.bytes(), "{format:?} {dtype}");
}

#[test]
fn every_code_decodes_exactly_in_every_place() {
    for kind in KINDS {
        FLOATS.into_iter().for_each(|dtype| check(Format::new(kind, dtype), [1, 64, 64], 0..64, dtype));
    }
}

#[test]
fn any_matrix_unpacks_to_its_parts_and_decodes_in_pieces() {
    let sizes = (1..4usize, 1..20usize, 0..20usize, 0..30usize, 1..4usize);
    for_all(150, (any_format(), sizes, any_float()), |(format, (experts, outputs, before, count, after), dtype)| {
        let inputs = 8 * (before + count + after - 1).max(1);
        check(format, [experts, outputs, inputs], 8 * before..8 * (before + count), dtype);
    });
}

#[test]
fn matrices_of_several_tasks_do_too() {
    for kind in [KINDS[0], KINDS[3], KINDS[5]] {
        check(Format::new(kind, DType::F16), [2, 139, 1032], 0..1032, DType::F32);
    }
}

#[test]
fn every_e8m0_scale_decodes() {
    let byte = std::cell::Cell::new(0);
    let next = |_: &mut Random| f32::from_bits(byte.replace(byte.get() + 1) << 23);
    let saved = Format::new(KINDS[5], DType::U8).saved([128, 64], &mut Random(0), next);
    let got = dequantize(&stack(&[saved.pack().unwrap()], false), saved.packing, 0, DType::F32, &[128, 64]).unwrap();
    assert_same(&got.values(), &saved.values.iter().map(|&value| value.into()).collect::<Vec<_>>(), &"");
}

#[test]
fn bad_parts_are_refused() {
    let format = Format { reordered: true, ..Format::new(KINDS[1], DType::F16) };
    let good = || format.saved([3, 72], &mut Random(0), |_| 1.0);
    let changed = |part: usize, change: &dyn Fn(&mut Vec<u8>)| {
        let mut saved = good();
        change(&mut saved.parts[part]);
        saved
    };
    let (packing, data) = (good().packing, good().pack().unwrap());
    for (part, name) in ["codes", "scales", "zeros", "groups"].into_iter().enumerate() {
        assert_refused(changed(part, &|bytes| bytes.truncate(5)).pack(), &format!("`{name}` holds 5 bytes"));
        assert_refused(changed(part, &|bytes| bytes.push(0)).unpack(&data), &format!("`{name}` holds"));
    }
    assert_refused(changed(2, &|zeros| zeros[5] = 17).pack(), "`zeros` is 17 at [1, 2]");
    assert_refused(changed(3, &|groups| groups[4] = 3).pack(), "`groups` is 3 for input 1, but must be 0 to 2");
    assert_refused(changed(3, &|groups| groups[..4].fill(0xff)).pack(), "`groups` is -1 for input 0");
    assert_refused(changed(3, &|groups| groups.fill(0)).pack(), "puts 72 inputs in group 0, but it must have 32");
    assert_refused(Saved { packing: packing.zeros(Zeros::Symmetric).unwrap(), ..good() }.pack(), "must be empty");
    assert_refused(good().unpack(&data[1..]), "`data` holds");
    let [codes, scales, zeros, groups] = &good().parts;
    assert_refused(packing.pack(Unpacked { codes, scales, zeros, groups }, &mut [0; 16]), "`out` holds 16 bytes");
    for byte in [0, 0xff] {
        let data = vec![byte; data.len()];
        assert_refused(good().unpack(&data), "it must come from `pack`");
        assert_refused(dequantize(&stack(&[data], false), packing, 0, DType::F32, &[3, 8]), "it must come from `pack`");
    }
}

#[test]
fn bad_pieces_are_refused() {
    let packing = Packing::new(LowBit::Int4, [3, 72]).unwrap();
    let (data, cpu) = (stack(&[vec![0; packing.bytes()]], false), Device::cpu());
    for (first_input, count) in [(4, 8), (0, 12), (8, 72), (80, 0), (usize::MAX - 7, 8)] {
        assert_refused(dequantize(&data, packing, first_input, DType::F32, &[3, count]), "`first_input` is");
    }
    for shape in [&[][..], &[8], &[4, 8], &[1, 3, 8]] {
        assert_refused(dequantize(&data, packing, 0, DType::F32, shape), "`out` has shape");
    }
    assert_refused(dequantize(&data, packing, 0, DType::I32, &[3, 8]), "`out` is int32");
    let (weight, mut gappy) =
        (Weight::packed(data.tensor(), packing).unwrap(), Array::stale(DType::F32, &[3, 8], false, 1));
    assert_refused(weight.dequantize(&cpu, 0, gappy.tensor_mut()), "must be contiguous");
    let plain = Array::dense(DType::F32, &[3, 8]);
    assert_refused(Weight::from(plain.tensor()).dequantize(&cpu, 0, gappy.tensor_mut()), "must be low-bit");
}

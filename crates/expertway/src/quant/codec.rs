//! What a low-bit format declares about itself. Packing, saving and the GEMMs work from this alone.

use crate::numeric::{DType, SmallFloat, narrow, widen};

/// The most values that a code can have.
pub(crate) const CODES: usize = 256;

/// Writes the codes of a group of finite weights, and returns the bits of its scale and zero unless they overflow.
type QuantizeGroup = fn(Quantizer, &[f32], &mut [u8]) -> Option<[u32; 2]>;

/// The descriptor of a low-bit format.
pub(crate) struct Codec {
    /// Its name, followed by any aliases.
    pub names: &'static [&'static str],
    /// Its number in a saved header, which may never change.
    pub saved_number: i64,
    pub element: Element,
    pub scaling: Scaling,
    pub quantize: QuantizeGroup,
    pub decoder: Decoder,
    /// Takes the place of `decoder` when the scales and the activations have different types.
    pub mixed_decoder: Option<Decoder>,
    /// Decodes to FP8, for activations that are cast to it.
    pub fp8_decoder: Option<Decoder>,
}

/// The type and the granularity of a format's scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scaling {
    /// A float for each output.
    PerRow,
    /// A float for each group of inputs. The caller chooses the group size, and for integers the [`Zeros`] and the
    /// inputs' order.
    PerGroup,
    /// An E8M0 byte for each 32 inputs, as in the OCP microscaling formats.
    Mx,
    /// An E4M3 byte for each 16 inputs, and a global scale in FP32. That is kept for each output, since gate and up may
    /// differ in it.
    Nv,
}

/// How an int4 code `q` and its group's scale `s` make a weight. For int8, 128 takes the place of 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Zeros {
    /// `(q - 8) * s`.
    Symmetric = 0,
    /// `(q - zero) * s`, with a whole number for each group: 0 to 16, or for int8 any byte.
    Integer = 1,
    /// `(q - 8) * s + zero`, with a float for each group.
    Float = 2,
}

impl Zeros {
    /// Saved headers and CUDA kernels use these numbers, so they may never change.
    pub(crate) const ALL: [Self; 3] = [Self::Symmetric, Self::Integer, Self::Float];

    pub(crate) fn name(self) -> &'static str {
        ["symmetric", "integer", "float"][self as usize]
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|zeros| zeros.name() == name)
    }
}

/// A type of code, with each code's unscaled value in the forms that the CPU's instruction sets look up.
///
/// Every value is exact in each form. Those of 4-bit codes repeat, so that the bits above a code do not matter.
#[repr(C, align(64))]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(crate) struct Element {
    pub floats: [f32; CODES],
    pub bf16_bits: [u16; CODES],
    /// Twice the value of each 4-bit code.
    pub doubled: [i8; 16],
    /// `None` for integers.
    pub kind: Option<SmallFloat>,
    /// 0 for integers.
    pub exponent_bits: u32,
    /// 4, 6 or 8.
    pub bits: usize,
}

impl Element {
    /// The integers -8 to 7, stored as 0 to 15.
    pub const INT4: Self = Self::new(4, None);
    /// The integers -128 to 127, stored as 0 to 255.
    pub const INT8: Self = Self::new(8, None);

    pub const fn float(kind: SmallFloat) -> Self {
        Self::new(kind.bits as usize, Some(kind))
    }

    const fn new(bits: usize, kind: Option<SmallFloat>) -> Self {
        let exponent_bits = if let Some(kind) = kind { kind.exponent_bits() } else { 0 };
        let mut element =
            Self { floats: [0.0; CODES], bf16_bits: [0; CODES], doubled: [0; 16], kind, exponent_bits, bits };
        let mut code = 0;
        while code < CODES {
            let value = match kind {
                Some(_) if bits == 8 && code & 0x7f == 0x7f => f32::NAN,
                Some(kind) => kind.finite_value(code as u8),
                None => (code % (1 << bits)) as f32 - (1 << (bits - 1)) as f32,
            };
            element.floats[code] = value;
            element.bf16_bits[code] = (value.to_bits() >> 16) as u16;
            element.doubled[code % 16] = (2.0 * value) as i8;
            code += 1;
        }
        element
    }

    pub fn is_integer(&self) -> bool {
        self.exponent_bits == 0
    }

    /// The code of an integer 0.
    #[inline(always)]
    pub fn middle(&self) -> u8 {
        1 << (self.bits - 1)
    }
}

/// A format's decoder in the GPU's GEMMs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Decoder {
    /// It is part of kernels' names. With `Decoder` after it, it names a struct in `header`.
    pub name: &'static str,
    pub header: &'static str,
    pub code_bits: u32,
    /// The shared memory that each output's scales and zeros take in a pipeline stage.
    pub staged_scale_bytes: u32,
    /// Whether it is quicker in the small-M kernel, whose lanes share their work on scales, than from a stage.
    pub suits_small_m: bool,
}

/// The settings that a group is quantised with.
#[derive(Clone, Copy)]
pub(crate) struct Quantizer {
    /// The weights' type. No code is chosen that would overflow it.
    pub dtype: DType,
    pub scale_dtype: DType,
    pub zeros: Zeros,
    /// The greatest magnitude in the block that the group is part of, if several outputs share a scale.
    pub block_amax: Option<f32>,
}

impl Quantizer {
    pub fn overflows(self, weight: f32) -> bool {
        rounded(weight, self.dtype).is_infinite()
    }

    /// The stored bits of a float scale and zero, if both are finite.
    pub fn stored(self, scale_and_zero: [f32; 2]) -> Option<[u32; 2]> {
        let bits = scale_and_zero.map(|value| narrow(value, self.scale_dtype));
        scale_and_zero.iter().all(|value| value.is_finite()).then_some(bits)
    }
}

/// The least and the greatest of a multiple of 8 finite values.
#[inline]
pub(crate) fn extremes(values: &[f32]) -> (f32, f32) {
    let (mut lows, mut highs) = ([f32::MAX; 8], [f32::MIN; 8]);
    for eight in values.as_chunks::<8>().0 {
        for lane in 0..8 {
            lows[lane] = if eight[lane] < lows[lane] { eight[lane] } else { lows[lane] };
            highs[lane] = if eight[lane] > highs[lane] { eight[lane] } else { highs[lane] };
        }
    }
    (lows.into_iter().fold(f32::MAX, f32::min), highs.into_iter().fold(f32::MIN, f32::max))
}

/// The greatest magnitude of a multiple of 8 finite values.
#[inline]
pub(crate) fn amax(values: &[f32]) -> f32 {
    let (low, high) = extremes(values);
    high.abs().max(low.abs())
}

#[inline(always)]
pub(crate) fn rounded(value: f32, dtype: DType) -> f32 {
    widen(narrow(value, dtype), dtype)
}

#[inline(always)]
pub(crate) fn encode(values: &[f32], codes: &mut [u8], code: impl Fn(f32) -> u8) {
    codes.iter_mut().zip(values).for_each(|(to, &value)| *to = code(value));
}

//! The description of a low-bit weight.

use super::layout::SCALE_INPUTS;
use crate::{
    base::error::{Error, Result, require},
    numeric::{dtype::DType, small::SmallFloat},
    runtime::argument::{FLOATS, MAX_FEATURES},
};

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LowBit {
    /// 0 to 15, with a scale for each group of a row's inputs. [`Zeros`] gives the formula.
    Int4,
    /// A float with 3 bits of exponent and 2 of mantissa, times its row's scale.
    Fp6E3M2,
    /// The same with 2 and 3 bits.
    Fp6E2M3,
    /// An E2M1 float, times the power of two that 32 inputs share.
    Mxfp4,
}

/// How an int4 code `q` and its group's scale `s` make a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Zeros {
    /// `(q - 8) * s`.
    Symmetric,
    /// `(q - zero) * s`, with a whole number from 0 to 16 for each group.
    Integer,
    /// `(q - 8) * s + zero`, with a float for each group.
    Float,
}

/// The format and shape of one low-bit matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub(crate) format: LowBit,
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
    /// A multiple of 32. For a whole row, the least that holds it.
    pub(crate) group_size: usize,
    /// `U8` for MXFP4.
    pub(crate) scale_dtype: DType,
    pub(crate) zeros: Zeros,
    /// Whether the inputs are stored in another order, in which each group is a run.
    pub(crate) reordered: bool,
}

impl Packing {
    /// A matrix of `[outputs, inputs]`. Scales are bfloat16, and int4 is symmetric in groups of 128.
    pub fn new(format: LowBit, shape: [usize; 2]) -> Result<Self> {
        let [outputs, inputs] = shape;
        require!(
            shape.iter().all(|size| (1..=MAX_FEATURES).contains(size)) && inputs.is_multiple_of(8),
            "`shape` is {shape:?}, but both sizes must be 1 to {MAX_FEATURES}, and the last a multiple of 8"
        );
        let (group_size, scale_dtype) = match format {
            LowBit::Int4 => (128, DType::BF16),
            LowBit::Fp6E3M2 | LowBit::Fp6E2M3 => (inputs, DType::BF16),
            LowBit::Mxfp4 => (SCALE_INPUTS, DType::U8),
        };
        let group_size = group_size.min(inputs).next_multiple_of(SCALE_INPUTS);
        Ok(Self { format, outputs, inputs, group_size, scale_dtype, zeros: Zeros::Symmetric, reordered: false })
    }

    /// For int4: the inputs that share a scale, a multiple of 32 or at least a whole row. The last group may be short.
    pub fn group_size(self, group_size: usize) -> Result<Self> {
        self.require_int4("group_size")?;
        require!(
            group_size >= self.inputs || (group_size > 0 && group_size.is_multiple_of(SCALE_INPUTS)),
            "`group_size` is {group_size}, but must be a multiple of {SCALE_INPUTS}, or a whole row of {}",
            self.inputs
        );
        Ok(Self { group_size: group_size.min(self.inputs).next_multiple_of(SCALE_INPUTS), ..self })
    }

    /// For int4 and FP6: the float type of the scales, and of float zeros.
    pub fn scale_dtype(self, scale_dtype: DType) -> Result<Self> {
        require!(self.format != LowBit::Mxfp4, "`scale_dtype` is given, but MXFP4's scales are E8M0; leave it out");
        if !FLOATS.contains(&scale_dtype) {
            return Err(Error::Type(format!(
                "`scale_dtype` is {scale_dtype}, but must be bfloat16, float16 or float32"
            )));
        }
        Ok(Self { scale_dtype, ..self })
    }

    /// For int4.
    pub fn zeros(self, zeros: Zeros) -> Result<Self> {
        self.require_int4("zeros")?;
        Ok(Self { zeros, ..self })
    }

    /// For int4 whose groups are scattered over a row, as with GPTQ's act-order.
    pub fn reordered(self) -> Result<Self> {
        self.require_int4("reordered")?;
        Ok(Self { reordered: true, ..self })
    }

    /// The size of one packed matrix, a multiple of 16.
    pub fn bytes(&self) -> usize {
        self.layout().bytes
    }

    /// What the codes are, unless they are integers.
    pub(crate) fn small_float(&self) -> Option<SmallFloat> {
        match self.format {
            LowBit::Int4 => None,
            LowBit::Fp6E3M2 => Some(SmallFloat::E3M2),
            LowBit::Fp6E2M3 => Some(SmallFloat::E2M3),
            LowBit::Mxfp4 => Some(SmallFloat::E2M1),
        }
    }

    pub(crate) fn code_bits(&self) -> usize {
        self.small_float().map_or(4, |kind| kind.bits as usize)
    }

    /// The scales of one output.
    pub(crate) fn groups(&self) -> usize {
        self.inputs.div_ceil(self.group_size)
    }

    fn require_int4(&self, option: &str) -> Result<()> {
        require!(self.format == LowBit::Int4, "`{option}` is given for {:?}, but applies only to int4", self.format);
        Ok(())
    }
}

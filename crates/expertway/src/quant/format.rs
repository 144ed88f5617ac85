//! The one description of how a weight is stored, and of what its activations are cast to.

use std::{fmt, str::FromStr};

use super::codec::Zeros;
use super::formats::{LowBit, fp8};
use super::packed::Packing;
use crate::base::{Error, Result, require};
use crate::numeric::{BLOCK, DType};
use crate::runtime::FLOATS;

/// How a weight is stored: its element type, the type and granularity of its scales, its zeros and its layout.
///
/// It prints as a short text that parses back to it, such as `fp8:128`. That text may change in any release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightFormat {
    /// Floats of the activations' type.
    #[default]
    Plain,
    /// E4M3 values in contiguous rows, with a separate tensor of FP32 scales.
    Fp8 {
        /// The outputs that share a scale with each 128 inputs, a multiple of 16. With 1, each output has one scale.
        block_rows: usize,
    },
    /// Low-bit codes, packed together with their scales and zeros.
    Packed(Packing),
}

impl WeightFormat {
    /// Its packing, if it is low-bit.
    pub fn packing(self) -> Option<Packing> {
        if let Self::Packed(packing) = self { Some(packing) } else { None }
    }

    /// The name that `ew.quantize` knows it by, such as `int4`. It is empty for plain weights.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Fp8 { .. } => fp8::NAME,
            Self::Packed(packing) if packing.format == LowBit::Fp8Groups => fp8::NAME,
            Self::Packed(packing) => packing.format.codec().names[0],
        }
    }
}

/// What a GEMM's activations are cast to before they are multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InputFormat {
    /// E4M3, with a scale for each 128 inputs of a row, on Hopper. Other devices leave the activations as they are.
    Fp8,
}

impl InputFormat {
    /// Checks that it applies to some of the formats of `weights`, which are the arguments called `names`.
    pub(crate) fn check(given: Option<Self>, names: &str, weights: &[WeightFormat]) -> Result<()> {
        require!(
            given.is_none() || weights.iter().any(|weight| weight.takes_fp8_inputs()),
            "`input_format` is 'fp8', but {names} must then be int4, MXFP4, NVFP4, or FP8 in whole blocks or by channel; leave it out"
        );
        Ok(())
    }
}

/// What the Python front and the command line need.
#[doc(hidden)]
impl WeightFormat {
    /// Every name and alias of a quantised format.
    pub fn names() -> Vec<&'static str> {
        [fp8::NAME].into_iter().chain(LowBit::names()).collect()
    }

    pub fn fp8(block_rows: i64) -> Result<Self> {
        Ok(Self::Fp8 { block_rows: fp8::check_block_rows(block_rows)? })
    }

    /// What a weight of `shape` and `dtype` is quantised to. The options and their defaults are those of `ew.quantize`.
    pub fn for_quantizing(
        name: &str,
        shape: &[usize],
        dtype: DType,
        group_size: Option<i64>,
        zeros: Option<&str>,
    ) -> Result<Self> {
        let low_bit = (name != fp8::NAME).then(|| name.parse::<LowBit>()).transpose()?;
        let is_grouped = |format: &LowBit| format.codec().element.is_integer();
        let given = group_size.map(|size| format!("`group_size` is {size}"));
        if let Some(given) = given.or(zeros.map(|zeros| format!("`zeros` is '{zeros}'")))
            && !low_bit.as_ref().is_some_and(is_grouped)
        {
            let grouped = LowBit::ALL.iter().filter(|format| is_grouped(format)).map(|format| format!("'{format}'"));
            let grouped = Vec::from_iter(grouped).join(" and ");
            return Err(Error::Value(format!("{given}, but applies only to {grouped}, not to '{name}'; leave it out")));
        }
        let Some(format) = low_bit else { return Ok(Self::Fp8 { block_rows: BLOCK }) };
        let mut packing = Packing::for_argument("weight", format, shape)?;
        if packing.has_float_scales() {
            packing = packing.scale_dtype(if format == LowBit::Fp8Groups { DType::F32 } else { dtype })?;
        }
        let is_int8 = format == LowBit::Int8;
        let group_size = group_size.or(is_int8.then_some(-1));
        if is_grouped(&format) {
            let zeros = zeros.unwrap_or(if is_int8 { Zeros::Symmetric } else { Zeros::Float }.name());
            let unknown =
                || Error::Value(format!("`zeros` is '{zeros}', but must be 'float', 'integer' or 'symmetric'"));
            packing = packing.zeros(Zeros::named(zeros).ok_or_else(unknown)?)?;
        }
        group_size.map_or(Ok(packing), |size| packing.signed_group_size(size)).map(Self::Packed)
    }

    /// That of a weight of `shape` in FP8, with a float32 scale for each `group_size` inputs, or -1 for a whole row.
    pub fn fp8_groups(shape: &[usize], group_size: i64) -> Result<Self> {
        let packing = Packing::for_argument("weight", LowBit::Fp8Groups, shape)?.scale_dtype(DType::F32)?;
        packing.signed_group_size(group_size).map(Self::Packed)
    }

    /// Whether `input_format` can ask for FP8 activations with it.
    pub fn takes_fp8_inputs(self) -> bool {
        matches!(self, Self::Fp8 { .. }) || self.packing().is_some_and(|own| own.format.codec().fp8_decoder.is_some())
    }

    /// The outputs and inputs of a packed matrix.
    pub fn matrix_shape(self) -> Option<[usize; 2]> {
        self.packing().map(|packing| [packing.outputs, packing.inputs])
    }

    /// The inputs of a group, if the caller chooses them.
    pub fn group_size(self) -> Option<usize> {
        self.packing().filter(Packing::is_grouped).map(|packing| packing.group_inputs())
    }

    /// The name of its zeros, if its codes are integers.
    pub fn zeros(self) -> Option<&'static str> {
        self.packing().filter(|packing| packing.element().is_integer()).map(|packing| packing.zeros.name())
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Plain => Ok(()),
            Self::Fp8 { block_rows } => write!(f, "{}:{block_rows}", fp8::NAME),
            Self::Packed(packing) => {
                write!(f, "{}:{}:{}", packing.format, packing.outputs, packing.inputs)?;
                if packing.has_float_scales() {
                    write!(f, ":{}", packing.scale_dtype)?;
                }
                if packing.is_grouped() {
                    write!(f, ":{}:{}", packing.group_size, packing.zeros.name())?;
                }
                f.write_str(if packing.reordered { ":reordered" } else { "" })
            }
        }
    }
}

impl FromStr for WeightFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut fields = text.split(':');
        let format = parse(&mut fields).filter(|_| fields.next().is_none());
        format.ok_or_else(|| Error::Value(format!("`{text}` describes no weight format")))
    }
}

fn parse<'a>(fields: &mut impl Iterator<Item = &'a str>) -> Option<WeightFormat> {
    let format = match fields.next()? {
        "" => return Some(WeightFormat::Plain),
        fp8::NAME => return WeightFormat::fp8(fields.next()?.parse().ok()?).ok(),
        name => name.parse().ok()?,
    };
    let mut packing = Packing::new(format, [fields.next()?.parse().ok()?, fields.next()?.parse().ok()?]).ok()?;
    if packing.has_float_scales() {
        let name = fields.next()?;
        packing.scale_dtype = *FLOATS.iter().find(|dtype| dtype.name() == name)?;
    }
    if packing.is_grouped() {
        packing = packing.group_size(fields.next()?.parse().ok()?).ok()?;
        let zeros = Zeros::named(fields.next()?)?;
        packing = if zeros == Zeros::Symmetric { packing } else { packing.zeros(zeros).ok()? };
        packing.reordered = fields.next().map_or(Some(false), |last| (last == "reordered").then_some(true))?;
    }
    Some(WeightFormat::Packed(packing))
}

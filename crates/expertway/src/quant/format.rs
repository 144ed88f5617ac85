//! The one description of how a weight is stored.

use std::{fmt, str::FromStr};

use super::codec::{Scaling, Zeros};
use super::formats::{LowBit, fp8};
use super::packed::Packing;
use crate::base::{Error, Result};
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
        /// The outputs that share a scale with each 128 inputs, a multiple of 16.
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
            Self::Packed(packing) => packing.format.codec().names[0],
        }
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
        let is_grouped = |format: &LowBit| format.codec().scaling == Scaling::PerGroup;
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
        if !packing.has_mx_scales() {
            packing = packing.scale_dtype(dtype)?;
        }
        if packing.is_grouped() {
            let zeros = zeros.unwrap_or(Zeros::Float.name());
            let unknown =
                || Error::Value(format!("`zeros` is '{zeros}', but must be 'float', 'integer' or 'symmetric'"));
            packing = packing.zeros(Zeros::named(zeros).ok_or_else(unknown)?)?;
        }
        group_size.map_or(Ok(packing), |size| packing.signed_group_size(size)).map(Self::Packed)
    }

    /// The outputs and inputs of a packed matrix.
    pub fn matrix_shape(self) -> Option<[usize; 2]> {
        self.packing().map(|packing| [packing.outputs, packing.inputs])
    }

    /// The inputs of a group and the name of its zeros, if the caller chooses them.
    pub fn groups(self) -> Option<(usize, &'static str)> {
        self.packing().filter(Packing::is_grouped).map(|packing| (packing.group_inputs(), packing.zeros.name()))
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        match *self {
            Self::Plain => Ok(()),
            Self::Fp8 { block_rows } => write!(f, ":{block_rows}"),
            Self::Packed(packing) => {
                write!(f, ":{}:{}", packing.outputs, packing.inputs)?;
                if !packing.has_mx_scales() {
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
    if !packing.has_mx_scales() {
        let name = fields.next()?;
        packing.scale_dtype = *FLOATS.iter().find(|dtype| dtype.name() == name)?;
    }
    if packing.is_grouped() {
        packing = packing.group_size(fields.next()?.parse().ok()?).ok()?;
        packing.zeros = Zeros::named(fields.next()?)?;
        packing.reordered = fields.next().map_or(Some(false), |last| (last == "reordered").then_some(true))?;
    }
    Some(WeightFormat::Packed(packing))
}

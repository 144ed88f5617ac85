//! The registry of weight formats. Each has a descriptor and a CPU codec here, with its CUDA decoder beside them.

mod e4m3;
mod fp6;
pub(crate) mod fp8;
mod integer;
mod mxfp4;
mod nvfp4;

pub(crate) use self::integer::INT4_DECODER;
use std::{fmt, str::FromStr};

use super::codec::{Codec, Decoder};
use crate::base::{Error, Result};

macro_rules! registry {
    ($($(#[$doc:meta])* $format:ident => $codec:path,)+) => {
        /// What a code stands for. It prints and parses as its name, such as `int4`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum LowBit {
            $($(#[$doc])* $format,)+
        }

        impl LowBit {
            pub(crate) const ALL: &[Self] = &[$(Self::$format),+];

            pub(crate) fn codec(self) -> &'static Codec {
                match self {
                    $(Self::$format => &$codec,)+
                }
            }
        }
    };
}

registry! {
    /// 0 to 15, with a scale for each group of a row's inputs. [`Zeros`](crate::Zeros) gives the formula.
    Int4 => integer::INT4,
    /// A float with 3 bits of exponent and 2 of mantissa, times its row's scale.
    Fp6E3M2 => fp6::E3M2,
    /// The same with 2 and 3 bits.
    Fp6E2M3 => fp6::E2M3,
    /// An E2M1 float, times the power of two that 32 inputs share.
    Mxfp4 => mxfp4::MXFP4,
    /// An E2M1 float, times the E4M3 scale that 16 inputs share, times its row's global scale.
    Nvfp4 => nvfp4::NVFP4,
    /// An E4M3 float, times the power of two that 32 inputs share.
    Mxfp8 => e4m3::MXFP8,
    /// 0 to 255, with scales and integer zeros as for int4.
    Int8 => integer::INT8,
    /// An E4M3 float, with a scale for each group of a row's inputs. This holds FP8 in small blocks.
    Fp8Groups => e4m3::GROUPS,
}

impl LowBit {
    /// Every name and alias that `ew.quantize` takes. It reaches `Fp8Groups` by the size of FP8's blocks.
    pub(crate) fn names() -> impl Iterator<Item = &'static str> {
        Self::ALL.iter().filter(|&&format| format != Self::Fp8Groups).flat_map(|format| format.codec().names).copied()
    }

    /// Every GPU decoder to 16 bits, once each.
    pub(crate) fn decoders() -> Vec<&'static Decoder> {
        let codecs = Self::ALL.iter().map(|format| format.codec());
        let mut all: Vec<_> =
            codecs.flat_map(|codec| [&codec.decoder].into_iter().chain(&codec.mixed_decoder)).collect();
        all.dedup();
        all
    }

    /// Every GPU decoder to FP8.
    pub(crate) fn fp8_decoders() -> impl Iterator<Item = &'static Decoder> {
        Self::ALL.iter().filter_map(|format| format.codec().fp8_decoder.as_ref())
    }
}

impl fmt::Display for LowBit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.codec().names[0])
    }
}

impl FromStr for LowBit {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|format| format.codec().names.contains(&name)).ok_or_else(|| {
            let known = Vec::from_iter(Self::names()).join(", ");
            Error::Value(format!("`{name}` is no low-bit format; it must be one of {known}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_numbers_have_no_gaps_and_decoders_fit_their_elements() {
        for (format, number) in LowBit::ALL.iter().zip(fp8::SAVED_NUMBER + 1..) {
            let codec = format.codec();
            assert_eq!(codec.saved_number, number, "{format}");
            for decoder in [&codec.decoder].into_iter().chain(&codec.mixed_decoder).chain(&codec.fp8_decoder) {
                assert_eq!(decoder.code_bits as usize, codec.element.bits, "{format}");
            }
        }
    }
}

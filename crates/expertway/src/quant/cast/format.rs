//! The formats that values are cast to.

use crate::numeric::{DType, SmallFloat};
pub(crate) use crate::params::Blocking;

/// The values of a matrix that share an FP32 scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Block {
    /// The whole tensor.
    Whole,
    /// 1 row by 128 columns.
    Line,
    /// 128 rows by 128 columns.
    Square,
}

/// A type of element, and how it is scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// E4M3, with FP32 scales.
    E4M3(Block),
    /// E5M2, with FP32 scales.
    E5M2(Block),
    /// E4M3, with a byte `b` for each 32 of a row that stands for the scale 2^(b - 127).
    Mxfp8,
    /// The same with E5M2.
    Mxfp8E5M2,
    /// E2M1, two to a byte with the first in the low half, an E4M3 scale for each 16 of a row, and an FP32 scale for
    /// the whole tensor.
    Nvfp4,
}

impl Blocking {
    /// The rows and columns of a block.
    pub fn shape(self) -> [usize; 2] {
        match self {
            Self::Whole => [usize::MAX; 2],
            Self::Line => [1, 128],
            Self::Square => [128, 128],
            Self::Mx => [1, 32],
            Self::Nv => [1, 16],
        }
    }
}

/// How a cast's scales are stored where Expertway allocates them. This is TransformerEngine's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScaleLayout {
    /// The rows and columns of values that share a scale, unless the whole tensor does.
    pub block: Option<[usize; 2]>,
    /// The scales are cut from matrices whose sides are multiples of these.
    pub align: [usize; 2],
    /// Whether the scales of consecutive rows are adjacent.
    pub column_major: bool,
}

impl Format {
    #[doc(hidden)]
    pub fn scale_layout(self) -> ScaleLayout {
        let blocking = self.blocking();
        let align = match blocking {
            Blocking::Whole | Blocking::Square => [1, 1],
            Blocking::Line => [4, 1],
            Blocking::Mx | Blocking::Nv => [128, 4],
        };
        let block = (blocking != Blocking::Whole).then(|| blocking.shape());
        ScaleLayout { block, align, column_major: blocking == Blocking::Line }
    }

    /// The type of a cast's data.
    pub fn data_dtype(self) -> DType {
        match self {
            Self::E4M3(_) | Self::Mxfp8 => DType::F8E4M3,
            Self::E5M2(_) | Self::Mxfp8E5M2 => DType::F8E5M2,
            Self::Nvfp4 => DType::U8,
        }
    }

    /// The type of a cast's scales.
    pub fn scales_dtype(self) -> DType {
        match self {
            Self::E4M3(_) | Self::E5M2(_) => DType::F32,
            Self::Mxfp8 | Self::Mxfp8E5M2 => DType::U8,
            Self::Nvfp4 => DType::F8E4M3,
        }
    }

    /// The shape of the scales for values of `shape`: its last two sizes in blocks, or all ones for [`Block::Whole`].
    pub fn scales_shape(self, shape: &[usize]) -> Vec<usize> {
        if self.blocking() == Blocking::Whole {
            return vec![1; shape.len()];
        }
        let mut shape = shape.to_vec();
        for (size, block) in shape.iter_mut().rev().zip(self.blocking().shape().into_iter().rev()) {
            *size = size.div_ceil(block);
        }
        shape
    }

    pub(super) fn element(self) -> SmallFloat {
        match self.data_dtype() {
            DType::F8E4M3 => SmallFloat::E4M3,
            DType::F8E5M2 => SmallFloat::E5M2,
            _ => SmallFloat::E2M1,
        }
    }

    pub(super) fn blocking(self) -> Blocking {
        match self {
            Self::E4M3(block) | Self::E5M2(block) => match block {
                Block::Whole => Blocking::Whole,
                Block::Line => Blocking::Line,
                Block::Square => Blocking::Square,
            },
            Self::Mxfp8 | Self::Mxfp8E5M2 => Blocking::Mx,
            Self::Nvfp4 => Blocking::Nv,
        }
    }
}

/// How the greatest magnitude in a block becomes its FP32 scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Formula {
    /// Values are multiplied by `largest / magnitude`, or by 1 if the magnitude is 0 or infinite, and the scale is the
    /// inverse of that.
    #[default]
    TransformerEngine,
    /// The magnitude is at least 1e-4. Values are multiplied by `448 / magnitude`, and the scale is
    /// `magnitude * (1 / 448)`. For E4M3 only.
    DeepEp,
}

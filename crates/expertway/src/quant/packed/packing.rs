//! The description of a low-bit matrix.

use super::layout::{Layout, MIN_GROUP_SIZE, PACKED_K, STRIP_OUTPUTS};
use crate::base::{Error, Result, require};
use crate::numeric::{BLOCK, DType};
use crate::quant::codec::{Decoder, Element, Scaling, Zeros};
use crate::quant::formats::LowBit;
use crate::runtime::{FLOATS, MAX_EXPERTS, MAX_FEATURES, require_matrices};

const DEFAULT_GROUP_SIZE: usize = 128;
const NV_GROUP_SIZE: usize = 16;

/// The format and shape of one low-bit matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub(crate) format: LowBit,
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
    /// A multiple of 32, or NVFP4's 16. For a whole row, the least that holds it.
    pub(crate) group_size: usize,
    /// `U8` stands for E8M0.
    pub(crate) scale_dtype: DType,
    pub(crate) zeros: Zeros,
    /// Whether the inputs are stored in another order, in which each group is contiguous.
    pub(crate) reordered: bool,
}

impl Packing {
    /// A matrix of `[outputs, inputs]`. Float scales are bfloat16, and integers are symmetric in groups of 128.
    pub fn new(format: LowBit, shape: [usize; 2]) -> Result<Self> {
        Self::for_argument("shape", format, &shape)
    }

    /// The same for the matrices of the argument `name`, whose `shape` may start with a number of experts.
    pub(crate) fn for_argument(name: &str, format: LowBit, shape: &[usize]) -> Result<Self> {
        let [experts, outputs, inputs] = require_matrices(name, shape)?;
        require!(experts <= MAX_EXPERTS, "`{name}` holds {experts} experts, but must hold at most {MAX_EXPERTS}");
        require!(
            [outputs, inputs].iter().all(|size| (1..=MAX_FEATURES).contains(size)) && inputs.is_multiple_of(8),
            "`{name}` has {outputs} outputs and {inputs} inputs, but a low-bit weight must have 1 to 2^{} of each, \
             and a multiple of 8 inputs",
            MAX_FEATURES.ilog2()
        );
        let whole_row = inputs.next_multiple_of(MIN_GROUP_SIZE);
        let (group_size, scale_dtype) = match format.codec().scaling {
            Scaling::PerGroup => (DEFAULT_GROUP_SIZE.min(whole_row), DType::BF16),
            Scaling::PerRow => (whole_row, DType::BF16),
            Scaling::Mx => (MIN_GROUP_SIZE, DType::U8),
            Scaling::Nv => (NV_GROUP_SIZE, DType::F8E4M3),
        };
        Ok(Self { format, outputs, inputs, group_size, scale_dtype, zeros: Zeros::Symmetric, reordered: false })
    }

    /// For a format with groups: the inputs that share a scale, a multiple of 32 or at least a whole row. The last group
    /// may be short.
    pub fn group_size(self, group_size: usize) -> Result<Self> {
        self.require_option("group_size", self.is_grouped())?;
        require!(
            group_size >= self.inputs || (group_size > 0 && group_size.is_multiple_of(MIN_GROUP_SIZE)),
            "`group_size` is {group_size}, but must be a multiple of {MIN_GROUP_SIZE}, or a whole row of {}",
            self.inputs
        );
        Ok(Self { group_size: group_size.min(self.inputs).next_multiple_of(MIN_GROUP_SIZE), ..self })
    }

    /// The same with -1 for a whole row, as Python and GPTQ write it.
    pub(crate) fn signed_group_size(self, group_size: i64) -> Result<Self> {
        let size = if group_size == -1 { self.inputs } else { group_size.max(0) as usize };
        self.group_size(size).map_err(|_| {
            let wanted = format!("a multiple of {MIN_GROUP_SIZE}, or -1 for a whole row");
            Error::Value(format!("`group_size` is {group_size}, but must be {wanted}"))
        })
    }

    /// The type of float scales, and of float zeros.
    pub fn scale_dtype(self, scale_dtype: DType) -> Result<Self> {
        let format = self.format;
        require!(self.has_float_scales(), "`scale_dtype` is given, but the scales of {format} are bytes; leave it out");
        if !FLOATS.contains(&scale_dtype) {
            return Err(Error::Type(format!(
                "`scale_dtype` is {scale_dtype}, but must be bfloat16, float16 or float32"
            )));
        }
        Ok(Self { scale_dtype, ..self })
    }

    /// For int4, and for int8 unless they are floats.
    pub fn zeros(self, zeros: Zeros) -> Result<Self> {
        self.require_option("zeros", self.element().is_integer())?;
        require!(
            zeros != Zeros::Float || self.format == LowBit::Int4,
            "`zeros` is 'float', but for {} must be 'integer' or 'symmetric'",
            self.format
        );
        Ok(Self { zeros, ..self })
    }

    /// For integers whose groups are scattered over a row, as with GPTQ's act-order.
    pub fn reordered(self) -> Result<Self> {
        self.require_option("reordered", self.element().is_integer())?;
        Ok(Self { reordered: true, ..self })
    }

    /// What its codes stand for.
    pub fn format(&self) -> LowBit {
        self.format
    }

    /// The size of one packed matrix, a multiple of 16.
    pub fn bytes(&self) -> usize {
        self.layout().bytes
    }

    pub(crate) fn layout(&self) -> Layout {
        let (padded_outputs, k_blocks) = (self.outputs.next_multiple_of(STRIP_OUTPUTS), self.inputs.div_ceil(PACKED_K));
        let line_bytes = PACKED_K * self.element().bits / 8;
        let (scale_rows, scale_bytes) = if self.has_float_scales() {
            (self.groups(), self.scale_dtype.bytes())
        } else {
            (k_blocks, PACKED_K / self.group_size)
        };
        let (scales, scale_row_bytes) = (padded_outputs * k_blocks * line_bytes, padded_outputs * scale_bytes);
        let zeros = scales + scale_rows * scale_row_bytes;
        let global_scales = zeros + if self.zeros == Zeros::Symmetric { 0 } else { zeros - scales };
        let positions = global_scales + if self.scaling() == Scaling::Nv { 4 * padded_outputs } else { 0 };
        let bytes = positions + if self.reordered { 4 * self.inputs } else { 0 };
        Layout {
            padded_outputs,
            k_blocks,
            line_bytes,
            scale_bytes,
            scale_row_bytes,
            scales,
            zeros,
            global_scales,
            positions,
            bytes,
        }
    }

    pub(crate) fn element(&self) -> &'static Element {
        &self.format.codec().element
    }

    /// The GPU's decoder for activations of `dtype`.
    pub(crate) fn decoder(&self, dtype: DType) -> &'static Decoder {
        let codec = self.format.codec();
        codec.mixed_decoder.as_ref().filter(|_| self.scale_dtype != dtype).unwrap_or(&codec.decoder)
    }

    /// The GPU's decoder to FP8, if that is the faster one. FP32 scales are applied once in each 128 inputs.
    pub(crate) fn fp8_decoder(&self) -> Option<&'static Decoder> {
        let is_coarse = !self.is_grouped() || self.groups() == 1 || self.group_size.is_multiple_of(BLOCK);
        self.format.codec().fp8_decoder.as_ref().filter(|_| is_coarse && !self.reordered)
    }

    pub(crate) fn scaling(&self) -> Scaling {
        self.format.codec().scaling
    }

    #[inline(always)]
    pub(crate) fn has_float_scales(&self) -> bool {
        self.scale_dtype.bytes() > 1
    }

    /// Whether the caller chooses the group size.
    pub(crate) fn is_grouped(&self) -> bool {
        self.scaling() == Scaling::PerGroup
    }

    /// The scales of one output.
    pub(crate) fn groups(&self) -> usize {
        self.inputs.div_ceil(self.group_size)
    }

    /// The inputs of a full group, which unlike `group_size` is never more than a row.
    pub(crate) fn group_inputs(&self) -> usize {
        self.group_size.min(self.inputs)
    }

    fn require_option(&self, option: &str, exists: bool) -> Result<()> {
        require!(exists, "`{option}` is given, but {} has no such option; leave it out", self.format);
        Ok(())
    }
}

//! Turns the caller's tensors into operands that the back ends can trust.

use super::device::Device;
use crate::base::{Error, Matrix, Memory, Result, Scales, Tensor, VECTOR_BYTES, require};
use crate::numeric::{BLOCK, DType};

/// The most experts in one call.
pub(crate) const MAX_EXPERTS: usize = crate::params::kMaxExperts;
/// The most experts one token can name.
pub(crate) const MAX_TOP_K: usize = 32;
/// The most rows (tokens times top-k) in one call. Row numbers are 32-bit on the GPU.
pub(crate) const MAX_ROWS: usize = 1 << 30;
/// The most features on either side of a weight.
pub(crate) const MAX_FEATURES: usize = 1 << 24;
/// The most elements between rows of activations. The distance in bytes is 32-bit on the GPU.
const MAX_ROW_STRIDE: usize = 1 << 30;

pub(crate) const FLOATS: &[DType] = &[DType::BF16, DType::F16, DType::F32];
pub(crate) const INDICES: &[DType] = &[DType::I32, DType::I64];

/// A tensor with the name that errors call it by.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'t> {
    pub name: &'static str,
    pub tensor: &'t Tensor<'t>,
}

impl<'t> Argument<'t> {
    /// Checks that the tensor is where `device` can reach it, and has one of `dtypes`.
    pub fn new(name: &'static str, tensor: &'t Tensor<'t>, device: &Device, dtypes: &[DType]) -> Result<Self> {
        let place = |memory| if memory == Memory::Host { "the CPU" } else { "a GPU" };
        require!(
            tensor.memory == device.memory(),
            "`{name}` is on {}, but the operation runs on {}; move it there",
            place(tensor.memory),
            place(device.memory())
        );
        if !dtypes.contains(&tensor.dtype()) {
            let allowed: Vec<String> = dtypes.iter().map(DType::to_string).collect();
            let (found, allowed, place) = (tensor.dtype(), allowed.join(" or "), place(tensor.memory));
            return Err(Error::Type(format!("`{name}` is {found}, but must be {allowed} in this call on {place}")));
        }
        Ok(Self { name, tensor })
    }

    /// The same for an argument that may have been left out.
    pub fn optional(
        name: &'static str,
        tensor: &'t Option<Tensor<'t>>,
        device: &Device,
        dtypes: &[DType],
    ) -> Result<Option<Self>> {
        tensor.as_ref().map(|tensor| Self::new(name, tensor, device, dtypes)).transpose()
    }

    /// The shape, which must have one dimension for each of `names`.
    pub fn dims<const N: usize>(self, names: [&str; N]) -> Result<[usize; N]> {
        let shape = self.tensor.shape();
        shape.try_into().map_err(|_| {
            Error::Value(format!("`{}` has shape {shape:?}, but must be [{}]", self.name, names.join(", ")))
        })
    }

    /// Checks the whole shape. `meaning` names its dimensions.
    pub fn shaped(self, expected: &[usize], meaning: &str) -> Result<Self> {
        let (name, shape) = (self.name, self.tensor.shape());
        require!(shape == expected, "`{name}` has shape {shape:?}, but must be {expected:?}, which is {meaning}");
        Ok(self)
    }

    /// A tensor of one or two dimensions, the last of them contiguous.
    pub fn matrix(self) -> Result<Matrix> {
        let (name, tensor) = (self.name, self.tensor);
        let (rows, cols, row_stride, step) = match (tensor.shape(), tensor.strides()) {
            (&[cols], &[step]) => (1, cols, cols, step),
            (&[rows, cols], &[row_stride, step]) => (rows, cols, if rows > 1 { row_stride } else { cols }, step),
            (shape, _) => return Err(Error::Value(format!("`{name}` has shape {shape:?}, but must be a matrix"))),
        };
        require!(
            step == 1 || cols <= 1 || rows == 0,
            "`{name}` has strides {:?}, but its last dimension must be contiguous",
            tensor.strides()
        );
        require!(rows <= MAX_ROWS, "`{name}` has {rows} rows, but at most {MAX_ROWS} fit in one call; split it");
        Ok(Matrix { address: tensor.address, dtype: tensor.dtype(), rows, cols, row_stride })
    }

    /// A matrix with no gaps between its rows.
    pub fn dense(self) -> Result<Matrix> {
        let matrix = self.matrix()?;
        let (name, strides) = (self.name, self.tensor.strides());
        require!(matrix.row_stride == matrix.cols, "`{name}` has strides {strides:?}, but must be contiguous");
        Ok(matrix)
    }

    /// A matrix whose rows share no memory.
    pub fn distinct_rows(self) -> Result<Matrix> {
        let matrix = self.matrix()?;
        let (name, strides) = (self.name, self.tensor.strides());
        require!(
            matrix.row_stride >= matrix.cols,
            "`{name}` has strides {strides:?}, but its rows must not overlap; make it contiguous"
        );
        Ok(matrix)
    }

    /// A matrix that a GPU moves in 16-byte pieces.
    pub fn vector_rows(self) -> Result<Matrix> {
        let matrix = self.distinct_rows()?;
        require!(
            matrix.row_stride <= MAX_ROW_STRIDE,
            "`{}` has rows {} elements apart, but the limit is {MAX_ROW_STRIDE}; pass a contiguous copy",
            self.name,
            matrix.row_stride
        );
        self.require_aligned(&[matrix.row_stride])?;
        Ok(matrix)
    }

    /// The scales of FP8 values of `shape`, which has two or three dimensions.
    pub fn scales(self, shape: &[usize], block_lines: usize) -> Result<Scales> {
        let (found, rank) = (self.tensor.shape(), shape.len());
        check_scales_shape(self.name, found, shape, block_lines)?;
        let mut strides = [0; 3];
        for ((stride, &step), &size) in strides[3 - rank..].iter_mut().zip(self.tensor.strides()).zip(found) {
            *stride = if size > 1 { step } else { 0 };
        }
        Ok(Scales { address: self.tensor.address, block_lines: block_lines.min(shape[rank - 2]).max(1), strides })
    }

    pub fn require_aligned(self, strides: &[usize]) -> Result<()> {
        let (name, tensor) = (self.name, self.tensor);
        if tensor.memory == Memory::Host || tensor.span().is_empty() {
            return Ok(());
        }
        let step = VECTOR_BYTES / tensor.dtype().bytes();
        require!(
            tensor.address.is_multiple_of(VECTOR_BYTES) && strides.iter().all(|stride| stride.is_multiple_of(step)),
            "`{name}` starts at {:#x} with strides {:?}, but on a GPU it must start on a {VECTOR_BYTES}-byte boundary \
             and its outer strides must be multiples of {step}; pass a contiguous copy",
            tensor.address,
            tensor.strides()
        );
        Ok(())
    }

    /// Checks that this argument, which is written to, lies apart from all of `others`.
    pub fn apart_from<'o>(self, others: impl IntoIterator<Item = Argument<'o>>) -> Result<Self> {
        let mine = self.tensor.span();
        for other in others {
            let theirs = other.tensor.span();
            require!(
                mine.start.max(theirs.start) >= mine.end.min(theirs.end),
                "`{}` overlaps `{}` in memory, but must be a separate tensor",
                self.name,
                other.name
            );
        }
        Ok(self)
    }

    /// The address of a byte buffer that holds at least `bytes`.
    pub fn scratch(self, bytes: usize) -> Result<usize> {
        let buffer = self.dense()?;
        let found = buffer.rows * buffer.cols;
        require!(found >= bytes, "`{}` holds {found} bytes, but this call needs {bytes}", self.name);
        Ok(buffer.address)
    }
}

/// The groups, outputs and inputs of the weight `name`. A single matrix is one group.
pub(crate) fn require_matrices(name: &str, shape: &[usize]) -> Result<[usize; 3]> {
    match *shape {
        [outputs, inputs] => Ok([1, outputs, inputs]),
        [groups, outputs, inputs] => Ok([groups, outputs, inputs]),
        _ => Err(Error::Value(format!(
            "`{name}` has shape {shape:?}, but must be [outputs, inputs] or [experts, outputs, inputs]"
        ))),
    }
}

/// Checks the shape `found` of the scales of FP8 values of `shape`, which has two or three dimensions.
pub(crate) fn check_scales_shape(name: &str, found: &[usize], shape: &[usize], block_lines: usize) -> Result<()> {
    let block = [1, block_lines, BLOCK];
    let blocks = shape.iter().zip(&block[3 - shape.len()..]).map(|(size, &block)| size.div_ceil(block));
    require!(
        found.len() == shape.len() && blocks.clone().zip(found).all(|(blocks, &size)| size == blocks || size == 1),
        "`{name}` has shape {found:?}, but must be {:?} for blocks of {block_lines} by {BLOCK}, or 1 where it is shared",
        blocks.collect::<Vec<_>>()
    );
    Ok(())
}

/// Checks the second dimension of `ids`.
pub(crate) fn check_top_k(top_k: usize) -> Result<()> {
    require!((1..=MAX_TOP_K).contains(&top_k), "`ids` has {top_k} slots a token, but must have 1 to {MAX_TOP_K}");
    Ok(())
}

/// Refuses an id above `experts`. That number itself, like a negative one, marks an unused slot.
///
/// # Safety
/// `ids` must be dense, readable host memory.
pub(crate) unsafe fn check_ids(ids: &Matrix, experts: usize) -> Result<()> {
    for slot in 0..ids.rows * ids.cols {
        // SAFETY: the ids are dense, so a slot is an index into their first row.
        let id = unsafe { ids.index(0, slot) };
        require!(id <= experts as i64, "`ids` has {id} for token {}, but {}", slot / ids.cols, valid_ids(experts));
    }
    Ok(())
}

pub(crate) fn valid_ids(experts: usize) -> String {
    format!("an id must be below the number of experts, {experts}; give an unused slot -1 or {experts}")
}

/// The types that GEMMs take on `device`.
pub(crate) fn compute_dtypes(device: &Device) -> &'static [DType] {
    if device.memory() == Memory::Host { FLOATS } else { &[DType::BF16, DType::F16] }
}

//! The tensors of a cast, and their checks.

use std::ptr::with_exposed_provenance_mut;

use super::format::{Blocking, Format};
use crate::base::{Error, Matrix, Result, Scales, Tensor, TensorMut, require};
use crate::numeric::DType;
use crate::runtime::{Argument, Device, MAX_ROWS};

/// The tensors that hold a cast: [`TensorMut`]s to write one, and [`Tensor`]s to read one.
#[derive(Clone, Copy, Debug)]
pub struct Coded<T> {
    /// The elements, in rows that are contiguous.
    pub data: T,
    /// Of [`Format::scales_shape`], with any strides.
    pub scales: T,
    /// NVFP4's scale for the whole tensor, one float32. Other formats have none.
    pub tensor_scale: Option<T>,
}

impl<'a> Coded<TensorMut<'a>> {
    pub(super) fn views(self) -> Coded<Tensor<'a>> {
        Coded { data: self.data.0, scales: self.scales.0, tensor_scale: self.tensor_scale.map(|scale| scale.0) }
    }
}

/// Matrices of one shape, whose rows are contiguous.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stack {
    pub first: Matrix,
    pub count: usize,
    /// Elements from one matrix to the next.
    pub stride: usize,
}

impl Stack {
    pub fn new(name: &str, tensor: &Tensor<'_>) -> Result<Self> {
        let (shape, strides) = (tensor.shape(), tensor.strides());
        require!(
            matches!(shape.len(), 2 | 3),
            "`{name}` has shape {shape:?}, but must be [rows, columns] or [matrices, rows, columns]"
        );
        require!(
            shape.iter().all(|&size| size <= MAX_ROWS),
            "`{name}` has shape {shape:?}, but no dimension may be above {MAX_ROWS}; split it"
        );
        let ([count, rows, cols], [stride, row_stride, step]) = tensor.in_three_dimensions();
        require!(
            step == 1 || cols == 1 || shape.contains(&0),
            "`{name}` has strides {strides:?}, but its last dimension must be contiguous"
        );
        let first = Matrix { address: tensor.address, dtype: tensor.dtype(), rows, cols, row_stride };
        Ok(Self { first, count, stride })
    }

    pub fn matrix(&self, index: usize) -> Matrix {
        Matrix { address: self.first.address + index * self.stride * self.first.dtype.bytes(), ..self.first }
    }
}

/// Checks that no two elements of a tensor that is written share memory.
pub(crate) fn require_distinct(name: &str, tensor: &Tensor<'_>) -> Result<()> {
    let (shape, strides) = (tensor.shape(), tensor.strides());
    let mut dims: Vec<(usize, usize)> = strides.iter().copied().zip(shape.iter().copied()).collect();
    dims.retain(|&(_, size)| size > 1 && !shape.contains(&0));
    dims.sort_unstable();
    let mut reach = 1;
    for (stride, size) in dims {
        require!(stride >= reach, "`{name}` has strides {strides:?}, but its elements must not overlap");
        reach += stride * (size - 1);
    }
    Ok(())
}

/// Checks a tensor of one float32.
pub(super) fn one_float<'t>(name: &'static str, tensor: &'t Tensor<'t>, device: &Device) -> Result<Argument<'t>> {
    let (argument, shape) = (Argument::new(name, tensor, device, &[DType::F32])?, tensor.shape());
    require!(shape.iter().all(|&size| size == 1), "`{name}` has shape {shape:?}, but must hold one number");
    Ok(argument)
}

/// One orientation of a cast, checked.
#[derive(Clone, Copy, Debug)]
pub(super) struct Orientation {
    /// In bytes.
    pub data: Stack,
    pub scales: Scales,
    /// The address of the whole tensor's scale, if it has one.
    pub tensor_scale: Option<usize>,
}

impl Orientation {
    /// `shape` is that of the values. The arguments are added to `seen`; if `written`, they must lie apart from it.
    pub fn check<'t>(
        coded: &'t Coded<Tensor<'t>>,
        format: Format,
        shape: &[usize],
        device: &Device,
        seen: &mut Vec<Argument<'t>>,
        written: bool,
    ) -> Result<Self> {
        let (mut data_shape, per_byte) = (shape.to_vec(), format.element().per_byte());
        if let Some(length) = data_shape.last_mut() {
            require!(
                length.is_multiple_of(per_byte),
                "the values have lines of {length}, but NVFP4 packs two to a byte and needs an even number; pad them"
            );
            *length /= per_byte;
        }
        let data = Argument::new("data", &coded.data, device, &[format.data_dtype()])?
            .shaped(&data_shape, "the shape of the values, in bytes")?;
        let scales = Argument::new("scales", &coded.scales, device, &[format.scales_dtype()])?
            .shaped(&format.scales_shape(shape), "the shape of the values, in blocks")?;
        let tensor_scale = match (&coded.tensor_scale, format == Format::Nvfp4) {
            (Some(scale), true) => Some(one_float("tensor_scale", scale, device)?),
            (None, false) => None,
            (Some(_), false) => return Err(Error::Value("`tensor_scale` is given, but only NVFP4 has one".into())),
            (None, true) => return Err(Error::Value("`tensor_scale` is missing, but NVFP4 needs one".into())),
        };
        for argument in [Some(data), Some(scales), tensor_scale].into_iter().flatten() {
            seen.push(if written { argument.apart_from(seen.iter().copied())? } else { argument });
        }
        if written {
            require_distinct("data", &coded.data)?;
            require_distinct("scales", &coded.scales)?;
        }
        let (blocking, address) = (format.blocking(), coded.scales.address);
        Ok(Self {
            data: Stack::new("data", &coded.data)?,
            scales: Scales { address, block_lines: blocking.shape()[0], strides: coded.scales.in_three_dimensions().1 },
            tensor_scale: (blocking == Blocking::Whole).then_some(address).or(coded.tensor_scale.map(|x| x.address)),
        })
    }

    /// Where the scale of a `line`'s `block` lies in host memory.
    pub fn scale<T>(&self, matrix: usize, line: usize, block: usize) -> *mut T {
        let Scales { address, block_lines, strides } = self.scales;
        let index = matrix * strides[0] + line / block_lines * strides[1] + block * strides[2];
        with_exposed_provenance_mut(address + index * size_of::<T>())
    }
}

//! One stored matrix, and how it is brought to row-major order and to the type or packing asked for.

use std::{ops::Range, sync::Arc};

use super::error::{refuse, zeroed};
use super::scales::{Scales, widened};
use super::source::FileTensor;
use crate::base::{Result, Tensor, TensorMut};
use crate::numeric::{BLOCK, DType, F8E4M3, narrow, widen};
use crate::quant::packed::{Packing, Unpacked};
use crate::quant::weight::Weight;
use crate::runtime::{Device, FLOATS};

/// Columns copied together when transposing, so that the lines they read stay in the cache from row to row.
const TILE: usize = 64;

/// How a stored matrix differs from the one that is handed out.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Order {
    /// Stored as `[cols, rows]`.
    pub transposed: bool,
    /// The rows of the first half are stored at even indices, and those of the second half at odd ones.
    pub interleaved: bool,
}

/// What the elements of a [`Piece`] are.
#[derive(Clone)]
pub enum Content {
    /// The tensor's own.
    Plain,
    /// The tensor's FP8 values, which are multiplied by their scales if read as another type.
    Fp8(Scales),
    /// Those scales, with one for each `block_rows` rows by 128 columns of the tensor, or for each row.
    ScalesOnly { scales: Scales, block_rows: usize },
    /// The tensor's low-bit codes, which are decoded if read as floats.
    LowBit(Codes),
}

impl Content {
    pub fn low_bit(
        packing: Packing,
        quantises_inputs: bool,
        unpack: impl Fn(&Piece) -> Result<Unpacked<Vec<u8>>> + Send + Sync + 'static,
    ) -> Self {
        Self::LowBit(Codes { packing, quantises_inputs, unpack: Arc::new(unpack) })
    }
}

#[derive(Clone)]
pub struct Codes {
    pub packing: Packing,
    /// Whether they are int4 or MXFP4, and the checkpoint declares activations of at most 8 bits for them.
    pub quantises_inputs: bool,
    pub unpack: Arc<Unpack>,
}

/// Reads a piece's codes, and the tensors that go with them, into the form that [`Packing::pack`] takes.
pub type Unpack = dyn Fn(&Piece) -> Result<Unpacked<Vec<u8>>> + Send + Sync;

/// One matrix of a stored tensor.
#[derive(Clone)]
pub struct Piece {
    pub tensor: FileTensor,
    /// Which of the tensor's matrices.
    pub index: usize,
    pub rows: usize,
    pub cols: usize,
    pub order: Order,
    pub content: Content,
}

impl Piece {
    pub fn packing(&self) -> Option<Packing> {
        if let Content::LowBit(codes) = &self.content { Some(codes.packing) } else { None }
    }

    /// The type of the values that the tensor holds.
    pub fn dtype(&self) -> DType {
        if let Content::Fp8(_) = self.content { DType::F8E4M3 } else { self.tensor.dtype() }
    }

    /// Writes `elements`, counted in row-major order, to `out` as `dtype`.
    pub fn read(&self, elements: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
        let &Self { ref tensor, index, rows, cols, order, ref content } = self;
        if let Content::ScalesOnly { scales, block_rows } = content {
            let scale = scales.read(index)?;
            return self.write(elements.map(|at| scale(at / cols * block_rows, at % cols * BLOCK)), dtype, out);
        }
        if let &Content::LowBit(Codes { packing, ref unpack, .. }) = content {
            let (mut packed, mut values) = (zeroed(packing.bytes())?, zeroed::<f32>(rows * cols)?);
            let Unpacked { codes, scales, zeros, groups } = &unpack(self)?;
            let outcome = packing.pack(Unpacked { codes, scales, zeros, groups }, &mut packed);
            outcome.or_else(|why| refuse!("cannot use `{}`: {why}", tensor.name))?;
            let weight = Weight::packed(Tensor::new(&packed, &[packed.len()])?, packing)?;
            weight.dequantize(&Device::cpu(), 0, TensorMut::new(&mut values, &[rows, cols])?)?;
            return self.write(values[elements].iter().copied(), dtype, out);
        }
        let (stored, size, in_order) = (self.dtype(), self.dtype().bytes(), order == Order::default());
        if in_order && stored == dtype && stored == tensor.dtype() {
            return tensor.file.read_at(tensor.offset + ((index * rows * cols + elements.start) * size) as u64, out);
        }
        let bytes = &self.elements()?[elements.start * size..elements.end * size];
        if stored == dtype {
            out.copy_from_slice(bytes);
            return Ok(());
        }
        let Content::Fp8(scales) = content else { return self.write(widened(bytes, stored), dtype, out) };
        let (scale, width) = (scales.read(index)?, scales.size[1]);
        // `elements` holds whole rows, since it is cut along a part's first dimension.
        let values = bytes.chunks_exact(cols).zip(elements.start / cols..).flat_map(|(codes, row)| {
            let blocks = codes.chunks(width).enumerate().map(move |(block, codes)| (codes, row, block * width));
            blocks.flat_map(|(codes, row, col)| {
                let scale = scale(row, col);
                codes.iter().map(move |&code| F8E4M3(code).to_f32() * scale)
            })
        });
        self.write(values, dtype, out)
    }

    /// The whole of a plain or FP8 matrix, in row-major order and as its [`dtype`](Self::dtype).
    pub fn elements(&self) -> Result<Vec<u8>> {
        let mut bytes = self.tensor.read_slice(self.index, self.rows * self.cols)?;
        if self.dtype() != self.tensor.dtype() {
            bytes = narrowed(&self.tensor, bytes, "an FP8", fp8_code)?;
        }
        if self.order == Order::default() { Ok(bytes) } else { reordered(&bytes, [self.rows, self.cols], self.order) }
    }

    fn write(&self, values: impl Iterator<Item = f32>, dtype: DType, out: &mut [u8]) -> Result<()> {
        for (value, to) in values.zip(out.chunks_exact_mut(dtype.bytes())) {
            let bits = narrow(value, dtype);
            if !widen(bits, dtype).is_finite() && value.is_finite() {
                let wider = Some(self.tensor.dtype()).filter(|stored| FLOATS.contains(stored)).unwrap_or(DType::F32);
                refuse!("`{}` holds {value}, which is too large for {dtype}; load it as {wider}", self.tensor.name);
            }
            match dtype {
                DType::F32 => to.copy_from_slice(&bits.to_le_bytes()),
                _ => to.copy_from_slice(&(bits as u16).to_le_bytes()),
            }
        }
        Ok(())
    }
}

/// The FP8 code that is exactly `value`.
pub fn fp8_code(value: f32) -> Option<u8> {
    Some(F8E4M3::from_f32(value)).filter(|code| code.to_f32() == value).map(|code| code.0)
}

/// The signed byte that is exactly `value`.
pub fn integer_code(value: f32) -> Option<u8> {
    (f32::from(value as i8) == value).then_some(value as i8 as u8)
}

/// The codes in `bytes`, one to a byte. If `tensor` holds them as wider floats, `exact` gives the code that each one is.
pub fn narrowed(tensor: &FileTensor, bytes: Vec<u8>, kind: &str, exact: impl Fn(f32) -> Option<u8>) -> Result<Vec<u8>> {
    if tensor.dtype().bytes() == 1 {
        return Ok(bytes);
    }
    let code = |value| match exact(value) {
        Some(code) => Ok(code),
        None => refuse!(
            "`{}` has scales, but holds {value}, which is not {kind} code; compress the model before stacking its experts",
            tensor.name
        ),
    };
    widened(&bytes, tensor.dtype()).map(code).collect()
}

/// The row-major matrix of `shape` that `stored` holds in `order`. Its elements have 1, 2 or 4 bytes.
pub fn reordered(stored: &[u8], shape: [usize; 2], order: Order) -> Result<Vec<u8>> {
    match stored.len() / (shape[0] * shape[1]) {
        1 => reordered_as::<1>(stored, shape, order),
        2 => reordered_as::<2>(stored, shape, order),
        _ => reordered_as::<4>(stored, shape, order),
    }
}

fn reordered_as<const SIZE: usize>(stored: &[u8], [rows, cols]: [usize; 2], order: Order) -> Result<Vec<u8>> {
    let mut bytes = zeroed(stored.len())?;
    let (from, to) = (stored.as_chunks::<SIZE>().0, bytes.as_chunks_mut::<SIZE>().0);
    let (row_step, col_step) = if order.transposed { (1, rows) } else { (cols, 1) };
    for first in (0..cols).step_by(TILE) {
        for row in 0..rows {
            let stored_row = if order.interleaved { row % (rows / 2) * 2 + row / (rows / 2) } else { row };
            for col in first..cols.min(first + TILE) {
                to[row * cols + col] = from[stored_row * row_step + col * col_step];
            }
        }
    }
    Ok(bytes)
}

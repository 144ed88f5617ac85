//! One stored matrix, and how it is brought to row-major order and to the type or packing asked for.

use std::{ops::Range, slice, sync::Arc};

use super::error::{refuse, zeroed};
use super::scales::{Scales, widened};
use super::source::FileTensor;
use crate::base::{Error, Result, Tensor, TensorMut};
use crate::numeric::{BLOCK, DType, F8E4M3, narrow, widen};
use crate::quant::codec::Zeros;
use crate::quant::packed::{Packing, Unpacked};
use crate::quant::weight::Weight;
use crate::runtime::{Device, FLOATS};

/// Columns copied together when transposing, so that the lines they read stay in the cache from row to row.
const TILE: usize = 64;
/// The zero point of symmetric int4.
pub const SYMMETRIC_ZERO: u8 = 8;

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
    /// Those scales, with one for each `block_rows` rows by 128 columns of the tensor.
    ScalesOnly { scales: Scales, block_rows: usize },
    /// The tensor's low-bit codes, which are decoded if read as floats.
    LowBit(Packing, Arc<Unpack>),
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
        if let Content::LowBit(packing, _) = self.content { Some(packing) } else { None }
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
        if let Some(packing) = self.packing() {
            let (mut packed, mut values) = (zeroed(packing.bytes())?, zeroed::<f32>(rows * cols)?);
            pack(slice::from_ref(self), packing, &mut packed)?;
            let weight = Weight::packed(Tensor::new(&packed, &[packed.len()])?, packing)?;
            weight.dequantize(&Device::cpu(), 0, TensorMut::new(&mut values, &[rows, cols])?)?;
            return self.write(values[elements].iter().copied(), dtype, out);
        }
        let (stored, size, in_order) = (self.dtype(), self.dtype().bytes(), order == Order::default());
        if in_order && stored == dtype && stored == tensor.dtype() {
            return tensor.file.read_at(tensor.offset + ((index * rows * cols + elements.start) * size) as u64, out);
        }
        let mut bytes = tensor.read_slice(index, rows * cols)?;
        if stored != tensor.dtype() {
            bytes = narrowed(tensor, bytes, "an FP8", fp8_code)?;
        }
        if !in_order {
            bytes = reordered(&bytes, [rows, cols], order)?;
        }
        let bytes = &bytes[elements.start * size..elements.end * size];
        if stored == dtype {
            out.copy_from_slice(bytes);
            return Ok(());
        }
        let Content::Fp8(scales) = content else { return self.write(widened(bytes, stored), dtype, out) };
        let scale = scales.read(index)?;
        // `elements` holds whole rows, since it is cut along a part's first dimension.
        let values = bytes.chunks_exact(cols).zip(elements.start / cols..).flat_map(|(codes, row)| {
            let blocks = codes.chunks(BLOCK).enumerate().map(move |(block, codes)| (codes, row, block * BLOCK));
            blocks.flat_map(|(codes, row, col)| {
                let scale = scale(row, col);
                codes.iter().map(move |&code| F8E4M3(code).to_f32() * scale)
            })
        });
        self.write(values, dtype, out)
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

/// The packing that holds the values of all `pieces`, or else two of them that none can hold together.
///
/// Int4 pieces may differ in their zero points, and without act-order in their group sizes.
pub fn common_packing(pieces: &[Piece]) -> std::result::Result<Option<Packing>, [&Piece; 2]> {
    pieces.iter().try_fold(pieces[0].packing(), |all, piece| match (all, piece.packing()) {
        (all, own) if all == own => Ok(all),
        (Some(all), Some(own))
            if Packing { group_size: all.group_size, zeros: all.zeros, ..own } == all
                && (!all.reordered || all.group_size == own.group_size) =>
        {
            let divides = |size: &usize| all.group_size.is_multiple_of(*size) && own.group_size.is_multiple_of(*size);
            let group_size = (1..=all.group_size).rev().find(divides).unwrap_or(1);
            let zeros = if all.zeros == own.zeros { all.zeros } else { Zeros::Integer };
            Ok(Some(Packing { group_size, zeros, ..all }))
        }
        _ => Err([&pieces[0], piece]),
    })
}

/// Repeats the scales or zero points of a matrix in the packing `from`, for the smaller groups of `to`.
fn regrouped(values: Vec<u8>, from: Packing, to: Packing) -> Vec<u8> {
    if values.is_empty() || from.group_size == to.group_size {
        return values;
    }
    let size = values.len() / (from.outputs * from.groups());
    let starts = (0..to.groups()).map(|group| group * to.group_size / from.group_size * size);
    let rows = values.chunks_exact(from.groups() * size);
    rows.flat_map(|row| starts.clone().flat_map(move |start| &row[start..start + size])).copied().collect()
}

/// Packs the matrix whose rows are those of low-bit `pieces`, one after another.
pub fn pack(pieces: &[Piece], packing: Packing, out: &mut [u8]) -> Result<()> {
    let [mut codes, mut scales, mut zeros] = [const { Vec::new() }; 3];
    let (mut groups, first) = (None, &pieces[0].tensor.name);
    for piece in pieces {
        let &Content::LowBit(stored, ref unpack) = &piece.content else { continue };
        let mut own = unpack(piece)?;
        if stored.zeros != packing.zeros {
            own.zeros = vec![SYMMETRIC_ZERO; stored.outputs * stored.groups()];
        }
        if *groups.get_or_insert_with(|| own.groups.clone()) != own.groups {
            refuse!("`{first}` and `{}` have different act-orders, but gate and up must share one", piece.tensor.name);
        }
        codes.extend(own.codes);
        scales.extend(regrouped(own.scales, stored, packing));
        zeros.extend(regrouped(own.zeros, stored, packing));
    }
    let parts =
        Unpacked::<&[u8]> { codes: &codes, scales: &scales, zeros: &zeros, groups: &groups.unwrap_or_default() };
    packing.pack(parts, out).map_err(|why| Error::Checkpoint(format!("cannot use `{first}`: {why}")))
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

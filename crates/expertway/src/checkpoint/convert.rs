//! Brings one stored matrix to row-major order and to the type asked for.

use std::ops::Range;

use half::{bf16, f16};

use super::{
    parts::{Content, Order, Piece},
    refuse,
    shards::FileTensor,
    zeroed,
};
use crate::{
    base::error::Result,
    numeric::{
        dtype::DType,
        fp8::{BLOCK, F8E4M3},
    },
    runtime::argument::FLOATS,
};

/// Columns copied together when transposing, so that the lines they read stay in the cache from row to row.
const TILE: usize = 64;

/// Writes `elements` of the piece, counted in row-major order, to `out` as `dtype`.
pub(super) fn read(piece: &Piece, elements: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
    let tensor = &piece.tensor;
    if let Content::ScalesOnly { scales, block_rows } = &piece.content {
        let scale = scales.read(piece.index)?;
        let values = elements.map(|at| scale(at / piece.cols * block_rows, at % piece.cols * BLOCK));
        return write(piece, values, dtype, out);
    }
    if let Content::LowBit(coded) = &piece.content {
        return write(piece, coded.decode(piece)?[elements].iter().copied(), dtype, out);
    }
    let size = tensor.dtype.bytes();
    let piece_bytes = piece.rows * piece.cols * size;
    let start = tensor.offset + (piece.index * piece_bytes) as u64;
    let in_order = piece.order == Order::default();
    if in_order && tensor.dtype == dtype {
        return tensor.file.read_at(start + (elements.start * size) as u64, out);
    }
    let mut bytes = zeroed(piece_bytes)?;
    tensor.file.read_at(start, &mut bytes)?;
    if !in_order {
        bytes = reordered(&bytes, [piece.rows, piece.cols], piece.order)?;
    }
    let bytes = &bytes[elements.start * size..elements.end * size];
    if tensor.dtype == dtype {
        out.copy_from_slice(bytes);
        return Ok(());
    }
    let Content::Fp8(scales) = &piece.content else {
        return write(piece, bytes.chunks_exact(size).map(|from| decode(from, tensor.dtype)), dtype, out);
    };
    let scale = scales.read(piece.index)?;
    // `elements` holds whole rows, since it is cut along a part's first dimension.
    let values = bytes.chunks_exact(piece.cols).zip(elements.start / piece.cols..).flat_map(|(codes, row)| {
        let blocks = codes.chunks(BLOCK).enumerate().map(move |(block, codes)| (codes, row, block * BLOCK));
        blocks.flat_map(|(codes, row, col)| {
            let scale = scale(row, col);
            codes.iter().map(move |&code| F8E4M3(code).to_f32() * scale)
        })
    });
    write(piece, values, dtype, out)
}

fn write(piece: &Piece, values: impl Iterator<Item = f32>, dtype: DType, out: &mut [u8]) -> Result<()> {
    for (value, to) in values.zip(out.chunks_exact_mut(dtype.bytes())) {
        if !encode(value, dtype, to) && value.is_finite() {
            let FileTensor { name, dtype: stored, .. } = &piece.tensor;
            let wider = if FLOATS.contains(stored) { *stored } else { DType::F32 };
            refuse!("`{name}` holds {value}, which is too large for {dtype}; load it as {wider}");
        }
    }
    Ok(())
}

/// The row-major matrix of `shape` that `stored` holds in `order`. Its elements have 1, 2 or 4 bytes.
pub(super) fn reordered(stored: &[u8], shape: [usize; 2], order: Order) -> Result<Vec<u8>> {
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

pub(super) fn decode(bytes: &[u8], dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        DType::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        _ => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
    }
}

/// Returns whether what was written is finite.
fn encode(value: f32, dtype: DType, out: &mut [u8]) -> bool {
    match dtype {
        DType::BF16 => out.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        DType::F16 => out.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        _ => out.copy_from_slice(&value.to_le_bytes()),
    }
    decode(out, dtype).is_finite()
}

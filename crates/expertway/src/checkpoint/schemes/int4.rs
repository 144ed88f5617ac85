//! Int4 matrices of eight codes to a 32-bit word, as GPTQ, AWQ and compressed-tensors store them.

use std::sync::Arc;

use safetensors::Dtype::{I32, I64};

use super::scheme::{Module, Reader};
use crate::base::{Error, Result};
use crate::checkpoint::error::{refuse, zeroed};
use crate::checkpoint::piece::{Content, Order, Piece, reordered};
use crate::checkpoint::scales::{WHOLE, read_finite, widened};
use crate::checkpoint::source::{FLOATS, FileTensor, Settings, whole};
use crate::quant::codec::Zeros;
use crate::quant::formats::LowBit;
use crate::quant::packed::layout::MIN_GROUP_SIZE;
use crate::quant::packed::{Packing, Unpacked};

const WORD_CODES: usize = 8;
const SYMMETRIC_ZERO: u8 = 8;
const TRANSPOSED: Order = Order { transposed: true, interleaved: false };

/// How one tool lays out a matrix. The strings are the suffixes of its tensors.
#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub codes: &'static str,
    pub scales: &'static str,
    pub zeros: &'static str,
    /// Each input's group.
    pub groups: &'static str,
    /// The tool's own record of the matrix's shape.
    pub shape: Option<&'static str>,
    /// Whether N is the last dimension of the codes, scales and zero points.
    pub transposed: bool,
    /// Whether a word of codes runs along N, and not along K. A word of zero points always does.
    pub words_along_n: bool,
    /// The nibble that holds each output, in a word that runs along N.
    pub nibbles: [usize; WORD_CODES],
    pub stores_symmetric_zeros: bool,
    /// Added to each stored zero point.
    pub zero_offset: u8,
}

/// The settings of one model.
#[derive(Clone, Copy, PartialEq)]
pub struct Int4 {
    pub layout: Layout,
    /// [`WHOLE`] for a whole row.
    pub group_size: usize,
    /// Whether every zero point is 8.
    pub symmetric: bool,
    /// Whether groups are scattered over a row.
    pub act_order: bool,
}

pub fn four_bits(settings: Settings<'_>, key: &str) -> Result<()> {
    settings.required(key, "4: other bit widths are not supported", |bits| (whole(bits) == Some(4)).then_some(()))
}

pub fn group_size(settings: Settings<'_>) -> Result<usize> {
    settings.required("group_size", &format!("a multiple of {MIN_GROUP_SIZE}, or -1 for a whole row"), |size| {
        let usable = whole(size).filter(|size| *size > 0 && size.is_multiple_of(MIN_GROUP_SIZE));
        usable.or((size == -1).then_some(WHOLE))
    })
}

impl Int4 {
    pub fn reader(self) -> Reader {
        Reader::LowBit(Box::new(move |module, shape| self.take(module, shape).map(Some)))
    }

    fn take(self, module: &mut Module<'_>, shape: &[usize]) -> Result<(FileTensor, Content)> {
        let Self { layout, group_size, symmetric, act_order } = self;
        let &[rows, cols] = shape else {
            refuse!("`{}` holds all experts, but int4 needs a module for each", module.name());
        };
        let packing = Packing::new(LowBit::Int4, [rows, cols])
            .map_err(|why| Error::Checkpoint(format!("`{}` cannot be held in 4 bits: {why}", module.name())))?;
        let (count, row_words, col_words) = (cols.div_ceil(group_size), rows.div_ceil(WORD_CODES), cols / WORD_CODES);
        let stored = |n, k| if layout.transposed { [k, n] } else { [n, k] };
        let code_shape = if layout.words_along_n { stored(row_words, cols) } else { stored(rows, col_words) };
        let codes = module.required(layout.codes, &[I32], &code_shape)?;
        let scales = module.required(layout.scales, FLOATS, &stored(rows, count))?;
        let has_zeros = !symmetric || layout.stores_symmetric_zeros;
        let zeros = has_zeros.then(|| module.required(layout.zeros, &[I32], &stored(row_words, count))).transpose()?;
        let shape = layout.shape.map_or(Ok(None), |end| module.optional(end, &[I32, I64], &[2]))?;
        let scattered = act_order && count > 1;
        let groups = match scattered {
            true => Some(module.required(layout.groups, &[I32], &[cols])?),
            false => module.optional(layout.groups, &[I32], &[cols])?,
        };
        let packing = packing.group_size(group_size)?.scale_dtype(scales.dtype())?;
        let packing = packing.zeros(if symmetric { Zeros::Symmetric } else { Zeros::Integer })?;
        let packing = if scattered { packing.reordered()? } else { packing };
        let unused_bias = module.optional(".bias", FLOATS, &[rows])?;
        let matrix = Matrix { layout, packing, scales, zeros, groups, shape, unused_bias };
        Ok((codes, Content::LowBit(packing, Arc::new(move |piece| matrix.unpack(piece)))))
    }
}

/// The tensors that go with one matrix's codes.
struct Matrix {
    layout: Layout,
    packing: Packing,
    scales: FileTensor,
    zeros: Option<FileTensor>,
    groups: Option<FileTensor>,
    shape: Option<FileTensor>,
    /// GPTQ's tools save one even for a module that has none.
    unused_bias: Option<FileTensor>,
}

impl Matrix {
    fn unpack(&self, piece: &Piece) -> Result<Unpacked<Vec<u8>>> {
        if let Some(tensor) = &self.shape {
            let (found, shape) = (integers(tensor)?, [piece.rows as i64, piece.cols as i64]);
            if found != shape {
                refuse!("`{}` is {found:?}, but the model's sizes make it {shape:?}", tensor.name);
            }
        }
        if let Some(bias) = &self.unused_bias
            && widened(&bias.read()?, bias.dtype()).any(|value| value != 0.0)
        {
            refuse!("`{}` is not all zeros, but this model type has no such bias", bias.name);
        }
        let (groups, codes) = (self.read_groups()?, self.read_codes(piece)?);
        let scales = self.row_major(&self.scales, read_finite(&self.scales, 0, self.scales.shape.iter().product())?)?;
        Ok(Unpacked { codes, scales, zeros: self.read_zeros(piece.rows)?, groups })
    }

    /// The `bytes` of `tensor`, with N as the first dimension.
    fn row_major(&self, tensor: &FileTensor, bytes: Vec<u8>) -> Result<Vec<u8>> {
        if self.layout.transposed {
            reordered(&bytes, [tensor.shape[1], tensor.shape[0]], TRANSPOSED)
        } else {
            Ok(bytes)
        }
    }

    fn read_codes(&self, &Piece { ref tensor, rows, cols, .. }: &Piece) -> Result<Vec<u8>> {
        let words = self.row_major(tensor, tensor.read()?)?;
        if !self.layout.words_along_n {
            return Ok(words);
        }
        let mut codes = zeroed(rows * cols / 2)?;
        for (row, codes) in codes.chunks_exact_mut(cols / 2).enumerate() {
            let pairs = words.as_chunks::<4>().0[row / WORD_CODES * cols..].chunks_exact(2);
            let at = self.layout.nibbles[row % WORD_CODES];
            codes.iter_mut().zip(pairs).for_each(|(to, two)| *to = nibble(two[0], at) | nibble(two[1], at) << 4);
        }
        Ok(codes)
    }

    fn read_zeros(&self, rows: usize) -> Result<Vec<u8>> {
        let Some(tensor @ FileTensor { name, .. }) = &self.zeros else { return Ok(Vec::new()) };
        let words = self.row_major(tensor, tensor.read()?)?;
        let count = tensor.shape[usize::from(!self.layout.transposed)];
        let mut zeros = zeroed::<u8>(rows * count)?;
        for (row, zeros) in zeros.chunks_exact_mut(count).enumerate() {
            let (words, at) = (&words.as_chunks().0[row / WORD_CODES * count..], self.layout.nibbles[row % WORD_CODES]);
            zeros.iter_mut().zip(words).for_each(|(zero, &word)| *zero = nibble(word, at) + self.layout.zero_offset);
        }
        if zeros.contains(&16) {
            refuse!(
                "`{name}` stores a zero point of 15 in GPTQ's first format, which some tools read as 16 and others as \
                 0; use a release that is symmetric or in the format \"gptq_v2\""
            );
        }
        if self.packing.zeros == Zeros::Integer {
            return Ok(zeros);
        }
        match zeros.iter().find(|&&zero| zero != SYMMETRIC_ZERO) {
            Some(zero) => refuse!(
                "`{name}` gives a zero point of {zero}, but `sym` is true, which makes all of them {SYMMETRIC_ZERO}; \
                 either that or `checkpoint_format` is wrong"
            ),
            None => Ok(Vec::new()),
        }
    }

    fn read_groups(&self) -> Result<Vec<u8>> {
        let Some(tensor) = &self.groups else { return Ok(Vec::new()) };
        if self.packing.reordered {
            return tensor.read();
        }
        let size = self.packing.group_size as i64;
        if let Some((group, input)) =
            integers(tensor)?.into_iter().zip(0..).find(|(group, input)| *group != input / size)
        {
            refuse!(
                "`{}` puts input {input} in group {group}, but the model's group size and act-order make it {}",
                tensor.name,
                input / size
            );
        }
        Ok(Vec::new())
    }
}

fn nibble(word: [u8; 4], at: usize) -> u8 {
    (u32::from_le_bytes(word) >> (4 * at)) as u8 & 15
}

fn integers(tensor: &FileTensor) -> Result<Vec<i64>> {
    let bytes = tensor.read()?;
    Ok(match tensor.stored {
        I64 => bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
        _ => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
    })
}

//! Int4 and int8 matrices as GPTQ, AWQ and compressed-tensors store them, mostly with several codes to a 32-bit word.

use safetensors::Dtype::{I8, I32, I64};

use super::module::{Matrices, Module};
use crate::base::Result;
use crate::checkpoint::error::{refuse, zeroed};
use crate::checkpoint::piece::{Content, Order, Piece, integer_code, narrowed, reordered};
use crate::checkpoint::scales::{read_finite, widened};
use crate::checkpoint::source::{FLOATS, FileTensor};
use crate::quant::codec::Zeros;
use crate::quant::formats::LowBit;
use crate::quant::packed::{Packing, Unpacked};

const WORD_BITS: usize = 32;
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
    /// Whether each code and zero point is a signed byte, and not part of a word.
    pub bytes: bool,
    /// Whether N is the last dimension of the codes, scales and zero points.
    pub transposed: bool,
    /// Whether a word of codes runs along N, and not along K. A word of zero points always does.
    pub words_along_n: bool,
    /// The place of each output, from the low bits, in a word that runs along N.
    pub places: [usize; 8],
    /// Whether the scales, which are one for each row, have no dimension for groups.
    pub squeezes_scales: bool,
    pub stores_symmetric_zeros: bool,
    /// Added to each stored zero point.
    pub zero_offset: u8,
}

/// The settings of one module.
#[derive(Clone, Copy, PartialEq)]
pub struct Integers {
    /// 4 or 8.
    pub bits: usize,
    pub layout: Layout,
    /// It may be more than a row.
    pub group_size: usize,
    /// Whether a matrix has a single scale. Its zero point is then a signed byte.
    pub one_scale: bool,
    /// Whether every zero point is the middle code.
    pub symmetric: bool,
    /// Whether groups are scattered over a row.
    pub act_order: bool,
    pub quantises_inputs: bool,
}

impl Integers {
    pub fn new(bits: usize, layout: Layout, group_size: usize, symmetric: bool) -> Self {
        Self { bits, layout, group_size, one_scale: false, symmetric, act_order: false, quantises_inputs: false }
    }

    pub fn take(self, module: &mut Module<'_>, matrices: Matrices) -> Result<(FileTensor, Content)> {
        let Self { bits, layout, group_size, one_scale, symmetric, act_order, quantises_inputs } = self;
        let Matrices { rows, cols, .. } = matrices;
        if matrices.transposed {
            refuse!("`{}` is int{bits}, and so must have its inputs last", module.name());
        }
        if matrices.count.is_some() && layout.transposed {
            refuse!("`{}` holds all experts, but GPTQ's and AWQ's layouts need a module for each", module.name());
        }
        let packing = Packing::new(if bits == 4 { LowBit::Int4 } else { LowBit::Int8 }, [rows, cols])
            .or_else(|why| refuse!("`{}` cannot be held in {bits} bits: {why}", module.name()))?;
        let (word, word_codes) = if layout.bytes { (&[I8], 1) } else { (&[I32], WORD_BITS / bits) };
        let (count, row_words, col_words) = (cols.div_ceil(group_size), rows.div_ceil(word_codes), cols / word_codes);
        let stored = |n, k| matrices.shape(&if layout.transposed { [k, n] } else { [n, k] });
        let code_shape = if layout.words_along_n { stored(row_words, cols) } else { stored(rows, col_words) };
        let code_types = [&word[..], if layout.bytes { FLOATS } else { &[] }].concat();
        let codes = module.required(layout.codes, &code_types, &code_shape)?;
        let mut grid = |end, dtypes, down| match one_scale {
            true => module.per_matrix(end, dtypes, matrices),
            false if layout.squeezes_scales => module.required(end, dtypes, &matrices.shape(&[down])),
            false => module.required(end, dtypes, &stored(down, count)),
        };
        let scales = grid(layout.scales, FLOATS, rows)?;
        let has_zeros = !symmetric || layout.stores_symmetric_zeros;
        let zeros =
            has_zeros.then(|| grid(layout.zeros, if one_scale { &[I8] } else { word }, row_words)).transpose()?;
        let shape = layout.shape.and_then(|end| module.any(end));
        shape.as_ref().map_or(Ok(()), |shape| shape.require(&[I32, I64]))?;
        let scattered = act_order && count > 1;
        let groups = match scattered {
            true => Some(module.required(layout.groups, &[I32], &matrices.shape(&[cols]))?),
            false => module.optional(layout.groups, &[I32], &matrices.shape(&[cols]))?,
        };
        let packing = packing.group_size(group_size)?.scale_dtype(scales.dtype())?;
        let packing = packing.zeros(if symmetric { Zeros::Symmetric } else { Zeros::Integer })?;
        let packing = if scattered { packing.reordered()? } else { packing };
        let unused_bias = module.optional(".bias", FLOATS, &[rows])?;
        let matrix = Matrix { layout, one_scale, matrices, packing, scales, zeros, groups, shape, unused_bias };
        Ok((codes, Content::low_bit(packing, quantises_inputs, move |piece| matrix.unpack(piece))))
    }
}

/// The tensors that go with one matrix's codes.
struct Matrix {
    layout: Layout,
    one_scale: bool,
    matrices: Matrices,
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
        self.shape.as_ref().map_or(Ok(()), |tensor| self.check_shape(tensor, piece.index))?;
        if let Some(bias) = &self.unused_bias
            && widened(&bias.read()?, bias.dtype()).any(|value| value != 0.0)
        {
            refuse!("`{}` is not all zeros, but this model type has no such bias", bias.name);
        }
        let (groups, codes) = (self.read_groups(piece.index)?, self.read_codes(piece)?);
        let scales = match self.one_scale {
            true => self.matrices.of_each_row(&self.scales, piece.index)?,
            false => read_finite(&self.scales, piece.index, piece.rows * self.packing.groups())?,
        };
        Ok(Unpacked { codes, scales: self.row_major(&self.scales, scales)?, zeros: self.read_zeros(piece)?, groups })
    }

    /// A stack's shape is recorded once, or for each expert, or for each expert's gate and up.
    fn check_shape(&self, tensor: &FileTensor, index: usize) -> Result<()> {
        let Matrices { count, rows, cols, halves, .. } = self.matrices;
        let is_each = tensor.shape.len() == 2 && count == Some(tensor.shape[0]);
        let found = integers(tensor, &if is_each { self.read(tensor, index)? } else { tensor.read()? });
        let shape = match is_each {
            true if halves && found.len() == 4 => [rows / 2, cols].repeat(2),
            true => vec![rows, cols],
            false => self.matrices.shape(&[rows, cols]),
        };
        if !found.iter().copied().eq(shape.iter().map(|&side| side as i64)) {
            refuse!("`{}` is {:?}, but the model's sizes make it {shape:?}", tensor.name, &found[..found.len().min(8)]);
        }
        Ok(())
    }

    /// The part of `tensor` that belongs to matrix number `index`.
    fn read(&self, tensor: &FileTensor, index: usize) -> Result<Vec<u8>> {
        tensor.read_slice(index, tensor.shape[usize::from(self.matrices.count.is_some())..].iter().product())
    }

    /// The signed `bytes` of `tensor`, raised so that the least code is 0.
    fn unsigned(&self, tensor: &FileTensor, bytes: Vec<u8>) -> Result<Vec<u8>> {
        let mut values = narrowed(tensor, bytes, "an integer", integer_code)?;
        if self.packing.format == LowBit::Int4
            && let Some(value) = values.iter().map(|&byte| byte as i8).find(|value| !(-8..8).contains(value))
        {
            refuse!("`{}` holds {value}, but int4 goes from -8 to 7", tensor.name);
        }
        let middle = self.packing.element().middle();
        values.iter_mut().for_each(|value| *value = value.wrapping_add(middle));
        Ok(values)
    }

    /// The `bytes` of `tensor`, with N as the first dimension.
    fn row_major(&self, tensor: &FileTensor, bytes: Vec<u8>) -> Result<Vec<u8>> {
        if self.layout.transposed {
            reordered(&bytes, [tensor.shape[1], tensor.shape[0]], TRANSPOSED)
        } else {
            Ok(bytes)
        }
    }

    fn read_codes(&self, &Piece { ref tensor, index, rows, cols, .. }: &Piece) -> Result<Vec<u8>> {
        if self.layout.bytes {
            let codes = self.unsigned(tensor, self.read(tensor, index)?)?;
            return Ok(match self.packing.format {
                LowBit::Int4 => codes.chunks_exact(2).map(|two| two[0] | two[1] << 4).collect(),
                _ => codes,
            });
        }
        let words = self.row_major(tensor, self.read(tensor, index)?)?;
        if !self.layout.words_along_n {
            return Ok(words);
        }
        // Only int4 is stored so.
        let mut codes = zeroed(rows * cols / 2)?;
        for (row, codes) in codes.chunks_exact_mut(cols / 2).enumerate() {
            let pairs = words.as_chunks::<4>().0[row / 8 * cols..].chunks_exact(2);
            let nibble = |word| field(word, self.layout.places[row % 8], 4);
            codes.iter_mut().zip(pairs).for_each(|(to, two)| *to = nibble(two[0]) | nibble(two[1]) << 4);
        }
        Ok(codes)
    }

    fn read_zeros(&self, &Piece { index, rows, .. }: &Piece) -> Result<Vec<u8>> {
        let Some(tensor @ FileTensor { name, .. }) = &self.zeros else { return Ok(Vec::new()) };
        if self.one_scale {
            return self.unsigned(tensor, self.matrices.of_each_row(tensor, index)?);
        }
        if self.layout.bytes {
            return self.unsigned(tensor, self.read(tensor, index)?);
        }
        let (words, count) = (self.row_major(tensor, self.read(tensor, index)?)?, self.packing.groups());
        let (bits, middle) = (self.packing.element().bits, self.packing.element().middle());
        let (word_codes, last) = (WORD_BITS / bits, u8::MAX >> (8 - bits));
        let mut zeros = zeroed::<u8>(rows * count)?;
        for (row, zeros) in zeros.chunks_exact_mut(count).enumerate() {
            let (words, at) = (&words.as_chunks().0[row / word_codes * count..], self.layout.places[row % word_codes]);
            zeros.iter_mut().zip(words).for_each(|(zero, &word)| *zero = field(word, at, bits));
        }
        if self.layout.zero_offset > 0 && zeros.contains(&last) {
            refuse!(
                "`{name}` stores a zero point of {last} in GPTQ's first format, which some tools read as {} and others \
                 as 0; use a release that is symmetric or in the format \"gptq_v2\"",
                1 << bits
            );
        }
        zeros.iter_mut().for_each(|zero| *zero += self.layout.zero_offset);
        if self.packing.zeros == Zeros::Integer {
            return Ok(zeros);
        }
        match zeros.iter().find(|&&zero| zero != middle) {
            Some(zero) => refuse!(
                "`{name}` gives a zero point of {zero}, but `sym` is true or `zero_point` false, which makes all of \
                 them {middle}; either that or the setting of the layout is wrong"
            ),
            None => Ok(Vec::new()),
        }
    }

    fn read_groups(&self, index: usize) -> Result<Vec<u8>> {
        let Some(tensor) = &self.groups else { return Ok(Vec::new()) };
        let groups = self.read(tensor, index)?;
        if self.packing.reordered {
            return Ok(groups);
        }
        let size = self.packing.group_size as i64;
        if let Some((group, input)) =
            integers(tensor, &groups).into_iter().zip(0..).find(|(group, input)| *group != input / size)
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

fn field(word: [u8; 4], at: usize, bits: usize) -> u8 {
    (u32::from_le_bytes(word) >> (bits * at)) as u8 & u8::MAX >> (8 - bits)
}

/// The values in `bytes`, which are from `tensor`.
fn integers(tensor: &FileTensor, bytes: &[u8]) -> Vec<i64> {
    match tensor.stored {
        I64 => bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
        _ => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
    }
}

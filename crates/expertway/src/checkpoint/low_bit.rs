//! 4-bit matrices: the tensors that each kind of checkpoint makes of one, and how they become a packed matrix.

use super::{
    convert::{decode, reordered},
    method::{Int4, Method, Writer},
    parts::{Content, Order, Piece},
    refuse,
    scales::read_finite,
    shards::{Block, FileTensor, block_prefix},
    zeroed,
};
use crate::{
    base::{
        error::{Error, Result},
        tensor::{Tensor, TensorMut},
    },
    numeric::dtype::DType::{self, I32, I64, U8},
    quant::{
        packed::{LowBit, Packing, Unpacked, Zeros, layout::SCALE_INPUTS},
        weight::Weight,
    },
    runtime::{argument::FLOATS, device::Device},
};

/// How the names of a module's int4 codes end.
pub(super) const CODE_NAMES: [&str; 2] = [".qweight", ".weight_packed"];
pub(super) const INTEGER_NAMES: &[&str] =
    &[".qweight", ".qzeros", "g_idx", ".weight_packed", ".weight_shape", ".weight_zero_point"];
const WORD_CODES: usize = 8;
/// The nibble of an AWQ word that holds each of its outputs.
const AWQ_NIBBLES: [usize; WORD_CODES] = [0, 4, 1, 5, 2, 6, 3, 7];
const SYMMETRIC_ZERO: u8 = 8;
const TRANSPOSED: Order = Order { transposed: true, interleaved: false };

/// The tensors that go with a matrix's codes.
#[derive(Clone)]
pub(super) struct Coded {
    pub packing: Packing,
    /// `None` for MXFP4.
    writer: Option<Writer>,
    scales: FileTensor,
    zeros: Option<FileTensor>,
    groups: Option<FileTensor>,
    /// The writer's own record of the matrix's shape.
    shape: Option<FileTensor>,
    /// GPTQ's tools save one even for a module that has none.
    unused_bias: Option<FileTensor>,
}

/// How the name of a tensor ends that `method` never stores without codes, so that its codes are missed if absent.
pub(super) fn companion(method: Option<Method>) -> Option<&'static str> {
    match method? {
        Method::Int4(Int4 { writer: Writer::CompressedTensors, .. }) => Some(".weight_scale"),
        Method::Int4(_) => Some(".qzeros"),
        Method::Mxfp4 => Some("_scales"),
        Method::Fp8(_) | Method::Saved => None,
    }
}

/// Takes the tensors whose names have one start.
struct Module<'a> {
    prefix: String,
    block: &'a mut Block,
    start: &'a str,
}

impl Module<'_> {
    fn optional(&mut self, end: &str, dtypes: &[DType], shape: &[usize]) -> Result<Option<FileTensor>> {
        let Some(tensor) = self.block.remove(&format!("{}{end}", self.start)) else { return Ok(None) };
        let FileTensor { name, dtype, shape: found, .. } = &tensor;
        if !dtypes.contains(dtype) {
            let known: Vec<_> = dtypes.iter().map(DType::to_string).collect();
            refuse!("`{name}` is {dtype}, but must be {}", known.join(" or "));
        }
        if found != shape {
            refuse!("`{name}` has shape {found:?}, but the model's sizes, bits and group size make it {shape:?}");
        }
        Ok(Some(tensor))
    }

    fn required(&mut self, end: &str, dtypes: &[DType], shape: &[usize]) -> Result<FileTensor> {
        match self.optional(end, dtypes, shape)? {
            Some(tensor) => Ok(tensor),
            None => {
                refuse!("there is no `{}{}{end}`, which its `quantization_config` calls for", self.prefix, self.start)
            }
        }
    }

    fn int4(&mut self, int4: Int4, [rows, cols]: [usize; 2]) -> Result<(FileTensor, Coded)> {
        let Int4 { writer, group_size, symmetric, act_order } = int4;
        let packing = Packing::new(LowBit::Int4, [rows, cols]).map_err(|why| {
            Error::Checkpoint(format!("`{}{}` cannot be held in 4 bits: {why}", self.prefix, self.start))
        })?;
        let (count, row_words, col_words) = (cols.div_ceil(group_size), rows.div_ceil(WORD_CODES), cols / WORD_CODES);
        let (codes, scales, zeros, order_name, shape);
        if writer == Writer::CompressedTensors {
            codes = self.required(".weight_packed", &[I32], &[rows, col_words])?;
            scales = self.required(".weight_scale", FLOATS, &[rows, count])?;
            zeros =
                (!symmetric).then(|| self.required(".weight_zero_point", &[I32], &[row_words, count])).transpose()?;
            (order_name, shape) = (".weight_g_idx", self.optional(".weight_shape", &[I32, I64], &[2])?);
        } else {
            let code_shape = if writer == Writer::Awq { [cols, row_words] } else { [col_words, rows] };
            codes = self.required(".qweight", &[I32], &code_shape)?;
            scales = self.required(".scales", FLOATS, &[count, rows])?;
            zeros = Some(self.required(".qzeros", &[I32], &[count, row_words])?);
            (order_name, shape) = (".g_idx", None);
        }
        let scattered = act_order && count > 1;
        let groups = match scattered {
            true => Some(self.required(order_name, &[I32], &[cols])?),
            false => self.optional(order_name, &[I32], &[cols])?,
        };
        let packing = packing.group_size(group_size)?.scale_dtype(scales.dtype)?;
        let packing = packing.zeros(if symmetric { Zeros::Symmetric } else { Zeros::Integer })?;
        let packing = if scattered { packing.reordered()? } else { packing };
        let unused_bias = self.optional(".bias", FLOATS, &[rows])?;
        Ok((codes, Coded { packing, writer: Some(writer), scales, zeros, groups, shape, unused_bias }))
    }

    fn mxfp4(&mut self, [count, rows, cols]: [usize; 3]) -> Result<(FileTensor, Coded)> {
        if !cols.is_multiple_of(SCALE_INPUTS) {
            let Self { prefix, start, .. } = self;
            refuse!("`{prefix}{start}` has {cols} inputs, but blocks of MXFP4 need a multiple of {SCALE_INPUTS}");
        }
        let codes = self.required("_blocks", &[U8], &[count, rows, cols / SCALE_INPUTS, SCALE_INPUTS / 2])?;
        let scales = self.required("_scales", &[U8], &[count, rows, cols / SCALE_INPUTS])?;
        let packing = Packing::new(LowBit::Mxfp4, [rows, cols])?;
        Ok((codes, Coded { packing, writer: None, scales, zeros: None, groups: None, shape: None, unused_bias: None }))
    }
}

impl Coded {
    /// If the weight with one of `names` and of `shape` is low-bit, removes its tensors from `block`.
    pub fn take(
        block: &mut Block,
        names: &[&str],
        shape: &[usize],
        method: Option<Method>,
    ) -> Result<Option<(FileTensor, Content)>> {
        for &plain in names {
            let start = plain.strip_suffix(".weight").unwrap_or(plain);
            let companion = companion(method).filter(|_| !block.contains_key(plain));
            let mut ends = CODE_NAMES.into_iter().chain(["_blocks"]).chain(companion);
            let Some(found) = ends.find_map(|end| block.get(&format!("{start}{end}"))) else { continue };
            let name = found.name.clone();
            let mut module = Module { prefix: block_prefix(block), block, start };
            let (codes, coded) = match (method, shape) {
                (Some(Method::Int4(int4)), &[rows, cols]) => module.int4(int4, [rows, cols])?,
                (Some(Method::Mxfp4), &[count, rows, cols]) => module.mxfp4([count, rows, cols])?,
                (Some(Method::Int4(_)), _) => refuse!("`{name}` holds all experts, but int4 needs a module for each"),
                _ => refuse!("`{name}` holds low-bit codes that no `quantization_config` in config.json describes"),
            };
            return Ok(Some((codes, Content::LowBit(Box::new(coded)))));
        }
        Ok(None)
    }

    pub fn of(piece: &Piece) -> Option<&Self> {
        match &piece.content {
            Content::LowBit(coded) => Some(coded),
            _ => None,
        }
    }

    /// Packs the matrix whose rows are those of `pieces`, one after another.
    pub fn pack(pieces: &[Piece], packing: Packing, out: &mut [u8]) -> Result<()> {
        let [mut codes, mut scales, mut zeros] = [const { Vec::new() }; 3];
        let (mut groups, first) = (None, &pieces[0].tensor.name);
        for (piece, coded) in pieces.iter().filter_map(|piece| Some((piece, Self::of(piece)?))) {
            coded.check(piece)?;
            let own = coded.read_groups()?;
            if *groups.get_or_insert_with(|| own.clone()) != own {
                refuse!(
                    "`{first}` and `{}` have different act-orders, but gate and up must share one",
                    piece.tensor.name
                );
            }
            codes.extend(coded.read_codes(piece)?);
            scales.extend(coded.read_scales(piece)?);
            zeros.extend(coded.read_zeros()?);
        }
        let parts =
            Unpacked::<&[u8]> { codes: &codes, scales: &scales, zeros: &zeros, groups: &groups.unwrap_or_default() };
        packing.pack(parts, out).map_err(|why| Error::Checkpoint(format!("cannot use `{first}`: {why}")))
    }

    /// The values of `piece`, in row-major order.
    pub fn decode(&self, piece: &Piece) -> Result<Vec<f32>> {
        let (mut packed, mut values) = (zeroed(self.packing.bytes())?, zeroed(piece.rows * piece.cols)?);
        Self::pack(std::slice::from_ref(piece), self.packing, &mut packed)?;
        let weight = Weight::packed(Tensor::new(&packed, &[packed.len()])?, self.packing)?;
        weight.dequantize(&Device::cpu(), 0, TensorMut::new(&mut values, &[piece.rows, piece.cols])?)?;
        Ok(values)
    }

    /// Checks the tensors that nothing is taken from.
    fn check(&self, piece: &Piece) -> Result<()> {
        if let Some(tensor) = &self.shape {
            let (found, shape) = (integers(tensor)?, [piece.rows as i64, piece.cols as i64]);
            if found != shape {
                refuse!("`{}` is {found:?}, but the model's sizes make it {shape:?}", tensor.name);
            }
        }
        if let Some(bias) = &self.unused_bias
            && bias.read(0, 1)?.chunks_exact(bias.dtype.bytes()).any(|value| decode(value, bias.dtype) != 0.0)
        {
            refuse!("`{}` is not all zeros, but this model type has no such bias", bias.name);
        }
        Ok(())
    }

    fn read_codes(&self, piece: &Piece) -> Result<Vec<u8>> {
        let &Piece { ref tensor, index, rows, cols, order, .. } = piece;
        match self.writer {
            None => reordered(&tensor.read(index, tensor.shape[0])?, [rows, cols / WORD_CODES], order),
            Some(Writer::CompressedTensors) => tensor.read(0, 1),
            Some(Writer::GptqV1 | Writer::GptqV2) => {
                reordered(&tensor.read(0, 1)?, [rows, cols / WORD_CODES], TRANSPOSED)
            }
            Some(Writer::Awq) => {
                // For each 8 outputs, a word for each input.
                let words = reordered(&tensor.read(0, 1)?, [tensor.shape[1], cols], TRANSPOSED)?;
                let mut codes = zeroed(rows * cols / 2)?;
                for (row, codes) in codes.chunks_exact_mut(cols / 2).enumerate() {
                    let pairs = words.as_chunks::<4>().0[row / WORD_CODES * cols..].chunks_exact(2);
                    let at = AWQ_NIBBLES[row % WORD_CODES];
                    codes
                        .iter_mut()
                        .zip(pairs)
                        .for_each(|(to, two)| *to = nibble(two[0], at) | nibble(two[1], at) << 4);
                }
                Ok(codes)
            }
        }
    }

    fn read_scales(&self, piece: &Piece) -> Result<Vec<u8>> {
        let (tensor, shape) = (&self.scales, [piece.rows, piece.cols.div_ceil(self.packing.group_size)]);
        let bytes = read_finite(tensor, piece.index, shape[0] * shape[1])?;
        match self.writer {
            None => reordered(&bytes, shape, piece.order),
            Some(Writer::CompressedTensors) => Ok(bytes),
            Some(_) => reordered(&bytes, shape, TRANSPOSED),
        }
    }

    fn read_zeros(&self) -> Result<Vec<u8>> {
        let Some((tensor, writer)) = self.zeros.as_ref().zip(self.writer) else { return Ok(Vec::new()) };
        let (bytes, name, stride) = (tensor.read(0, 1)?, &tensor.name, tensor.shape[1]);
        let (words, count) = (bytes.as_chunks::<4>().0, self.packing.inputs.div_ceil(self.packing.group_size));
        let mut zeros = zeroed::<u8>(self.packing.outputs * count)?;
        for (row, zeros) in zeros.chunks_exact_mut(count).enumerate() {
            let (word, at) = (row / WORD_CODES, row % WORD_CODES);
            for (group, zero) in zeros.iter_mut().enumerate() {
                *zero = match writer {
                    Writer::GptqV1 => nibble(words[group * stride + word], at) + 1,
                    Writer::GptqV2 => nibble(words[group * stride + word], at),
                    Writer::Awq => nibble(words[group * stride + word], AWQ_NIBBLES[at]),
                    Writer::CompressedTensors => nibble(words[word * stride + group], at),
                };
            }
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
            return tensor.read(0, 1);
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
    let bytes = tensor.read(0, 1)?;
    Ok(match tensor.dtype {
        I64 => bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
        _ => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
    })
}

//! One MoE layer of a model in the Hugging Face format.
//!
//! `source` reaches files (through `hub` when they are remote), `shards` finds tensors in them, `config` reads what the
//! layer computes, `parts` matches tensors to their roles, `scales` does so for the scales of FP8 weights, and
//! `convert` brings them to one layout.

mod config;
mod convert;
#[cfg(feature = "hub")]
mod download;
mod hub;
mod parts;
mod progress;
mod scales;
mod shards;
mod source;

use std::{
    collections::BTreeMap,
    ops::Range,
    path::Path,
    ptr, slice,
    sync::{Mutex, PoisonError},
    thread,
};

use expertway_jit::parallel_map;

pub use self::{
    config::{LayerConfig, activation_settings, plain_config},
    parts::Part,
};
use self::{parts::Stored, progress::Progress, shards::Shards, source::Source};
use crate::{
    device::Device,
    error::{Error, Result, require},
    operand::{Argument, FLOATS},
    tensor::{DType, Element, TensorMut},
};

/// Returns [`Error::Checkpoint`] with the formatted message.
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::Error::Checkpoint(format!($($message)+)))
    };
}
use refuse;

/// One MoE layer of a checkpoint, checked and ready to be read.
///
/// Every model comes out in the same layout (see [`Part`]), whatever order its files use.
///
/// ```no_run
/// use expertway::{Part, StoredLayer, Tensor, bf16};
///
/// let layer = StoredLayer::open("ibm-granite/granite-3.1-1b-a400m-instruct", 3)?;
/// let values = layer.read::<bf16>(Part::GateUp)?;
/// let gate_up = Tensor::new(&values, layer.shape(Part::GateUp).unwrap())?;
/// println!("{:?}, top {}", gate_up.shape(), layer.config().top_k);
/// # Ok::<(), expertway::Error>(())
/// ```
pub struct StoredLayer {
    config: LayerConfig,
    parts: BTreeMap<Part, Stored>,
}

impl StoredLayer {
    /// Opens layer number `layer` of the model in a folder, or else of the hub's model with that id. Reads no weights.
    pub fn open(folder_or_hub_id: impl AsRef<Path>, layer: usize) -> Result<Self> {
        let model = folder_or_hub_id.as_ref();
        let open = || {
            let mut source = Source::new(model)?;
            let (family, config, block_size) = config::parse(&source.config()?)?;
            let block = Shards::open(&source)?.moe_block(layer)?;
            Ok(Self { parts: parts::assign(block, family, &config, block_size)?, config })
        };
        open().map_err(|error| match error {
            Error::Checkpoint(why) => Error::Checkpoint(format!("cannot load {}: {why}", model.display())),
            other => other,
        })
    }

    /// What the layer computes.
    pub fn config(&self) -> &LayerConfig {
        &self.config
    }

    /// The type that the routed experts' weights are stored in. It is FP8 only if all of them are.
    pub fn dtype(&self) -> DType {
        let pieces = [Part::GateUp, Part::Down].into_iter().flat_map(|part| &self.parts[&part].pieces);
        pieces.map(|piece| piece.tensor.dtype).find(|&dtype| dtype != DType::F8E4M3).unwrap_or(DType::F8E4M3)
    }

    /// If `part` can be read as [`F8E4M3`](crate::F8E4M3), the number of its rows that share a scale.
    ///
    /// The scales are a part of their own, such as [`Part::GateUpScales`].
    pub fn block_rows(&self, part: Part) -> Option<usize> {
        self.parts.get(&part)?.block_rows
    }

    /// The shape of `part`, if the layer has it.
    pub fn shape(&self, part: Part) -> Option<&[usize]> {
        self.parts.get(&part).map(|stored| stored.shape.as_slice())
    }

    /// Reads `part` in row-major order as `bf16`, `f16` or `f32`. A value too large for `T` is an error.
    ///
    /// FP8 weights are multiplied by their scales, unless they are read as [`F8E4M3`](crate::F8E4M3).
    pub fn read<T: Element>(&self, part: Part) -> Result<Vec<T>> {
        self.read_experts(part, 0..self.stored(part)?.shape[0])
    }

    /// As [`read`](Self::read), but only a range of the first dimension, such as a rank's own experts.
    pub fn read_experts<T: Element>(&self, part: Part, experts: Range<usize>) -> Result<Vec<T>> {
        let mut shape = self.stored(part)?.shape.clone();
        require!(experts.end <= shape[0], "`experts` is {experts:?}, but must lie within 0..{}", shape[0]);
        shape[0] = experts.len();
        let mut values = zeroed::<T>(shape.iter().product())?;
        read_part(self, part, experts.start, TensorMut::new(&mut values, &shape)?, &mut || true)?;
        Ok(values)
    }

    fn stored(&self, part: Part) -> Result<&Stored> {
        self.parts.get(&part).ok_or_else(|| {
            let present: Vec<_> = self.parts.keys().collect();
            Error::Value(format!("`part` is {part:?}, but this layer has only {present:?}"))
        })
    }
}

/// The parts that `layer` has, each with its name in Python.
pub fn named_parts(layer: &StoredLayer) -> impl Iterator<Item = (&'static str, Part)> {
    layer.parts.keys().map(|&part| (part.name(), part))
}

/// Fills `out` with `part`, from index `first` of its first dimension on: for a range of experts, `out` is shorter.
///
/// `go_on` is asked between reads, on the calling thread.
pub fn read_part(
    layer: &StoredLayer,
    part: Part,
    first: usize,
    out: TensorMut<'_>,
    go_on: &mut dyn FnMut() -> bool,
) -> Result<()> {
    let (stored, out) = (layer.stored(part)?, &out.0);
    let fp8 = stored.block_rows.map(|_| DType::F8E4M3);
    Argument::new("out", out, &Device::cpu(), &[FLOATS, fp8.as_slice()].concat())?;
    let (dtype, whole, shape, span) = (out.dtype(), &stored.shape, out.shape(), out.span());
    require!(
        shape.len() == whole.len() && shape[1..] == whole[1..] && first.saturating_add(shape[0]) <= whole[0],
        "`out` has shape {shape:?}, but must be a slice from {first} on of {whole:?}"
    );
    let row_major = |dim: usize| shape[dim] <= 1 || out.strides()[dim] == shape[dim + 1..].iter().product::<usize>();
    require!((0..shape.len()).all(row_major), "`out` has strides {:?}, but must be contiguous", out.strides());
    if span.is_empty() {
        return Ok(());
    }
    // SAFETY: a contiguous host view covers exactly its span, and a `TensorMut` is the only user of its elements.
    let out = unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut::<u8>(span.start), span.len()) };
    let step: usize = whole[1..].iter().product();
    let wanted = first * step..(first + shape[0]) * step;

    let mut jobs = Vec::new();
    let (mut start, mut rest) = (0, out);
    for piece in &stored.pieces {
        let end = start + piece.rows * piece.cols;
        let overlap = wanted.start.clamp(start, end) - start..wanted.end.clamp(start, end) - start;
        if !overlap.is_empty() {
            let (head, tail) = rest.split_at_mut(overlap.len() * dtype.bytes());
            jobs.push((piece, overlap, Mutex::new(head)));
            rest = tail;
        }
        start = end;
    }
    let progress = Progress::new(part.name(), span.len());
    for batch in jobs.chunks(thread::available_parallelism().map_or(1, usize::from)) {
        if !go_on() {
            refuse!("reading `{}` was interrupted", part.name());
        }
        // Not rayon's global pool: a forked child would wait for ever on its parent's threads.
        let outcomes = parallel_map(batch, |(piece, overlap, out)| {
            let mut out = out.lock().unwrap_or_else(PoisonError::into_inner);
            convert::read(piece, overlap.clone(), dtype, &mut out).map(|()| progress.advance(out.len()))
        });
        outcomes.into_iter().collect::<Result<()>>()?;
    }
    Ok(())
}

/// `len` zeros, or an error if they do not fit in memory.
fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    if values.try_reserve_exact(len).is_err() {
        refuse!("{len} {} values do not fit in memory", T::DTYPE);
    }
    // SAFETY: every `Element` is a number, for which all-zero bits are valid.
    values.resize(len, unsafe { std::mem::zeroed() });
    Ok(values)
}

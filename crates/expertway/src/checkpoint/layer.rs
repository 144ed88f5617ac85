//! The public interface: opens a layer, and reads its parts.

use std::{collections::BTreeMap, ops::Range, path::Path, slice, sync::Mutex};

use half::{bf16, f16};
use safetensors::Dtype;

use super::error::{refuse, zeroed};
use super::families::assign::assign;
use super::families::config::{LayerConfig, parse};
use super::join::pack;
use super::part::{Part, Stored};
use super::prefetch::{Reading, list_tensors};
use super::read::{Job, cores, host_slice, run_jobs};
use super::schemes::Quantization;
use super::source::{FileTensor, HubOptions, Repository, Shards, Source};
use crate::base::{Element, Error, Result, Tensor, TensorMut, require};
use crate::numeric::DType;
use crate::quant::format::InputFormat;
use crate::quant::formats::LowBit;
use crate::quant::packed::Packing;
use crate::runtime::FLOATS;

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
    pub(super) config: LayerConfig,
    pub(super) parts: BTreeMap<Part, Stored>,
}

impl StoredLayer {
    /// Opens layer number `layer` of the model in a folder, or else of the hub's model with that id. Reads no weights.
    ///
    /// It refuses a layer that has any [`extra_steps`](Self::extra_steps).
    pub fn open(folder_or_hub_id: impl AsRef<Path>, layer: usize) -> Result<Self> {
        Self::open_with(folder_or_hub_id, layer, &HubOptions::new())
    }

    /// As [`open`](Self::open), with a revision or a token for the hub.
    pub fn open_with(folder_or_hub_id: impl AsRef<Path>, layer: usize, options: &HubOptions) -> Result<Self> {
        Self::open_with_steps(folder_or_hub_id, layer, options, &[])
    }

    /// As [`open_with`](Self::open_with), for a caller that takes these [`extra_steps`](Self::extra_steps) itself.
    ///
    /// It refuses a layer that has any other.
    pub fn open_with_steps(
        folder_or_hub_id: impl AsRef<Path>,
        layer: usize,
        options: &HubOptions,
        steps: &[&str],
    ) -> Result<Self> {
        open_model(folder_or_hub_id.as_ref(), options, |source| {
            let json = source.config()?;
            let described = parse(&json, layer)?;
            let shards = Shards::open(&source)?;
            let quantization = Quantization::read(&json, &source, &shards)?;
            if quantization.saved_by_expertway {
                refuse!("it was saved by expertway.transformers, which alone reads it; use the model it came from");
            }
            let block = shards.moe_block(layer, |name| described.family.tensors.iter().any(|(_, own)| *own == name))?;
            if let Some(download) = source.repository().and_then(|repository| repository.download()) {
                list_tensors(download, &block);
            }
            let mut opened = Self { parts: assign(block, &described, &quantization)?, config: described.config };
            opened.config.float32_router &= opened.parts[&Part::Router].pieces[0].tensor.stored == Dtype::F32;
            let dropped: Vec<_> = opened.extra_steps().into_iter().filter(|step| !steps.contains(step)).collect();
            if !dropped.is_empty() {
                refuse!(
                    "the layer has `{}`, which this program does not apply; use ew.MoE in Python, or in Rust apply \
                     each yourself and name it in `StoredLayer::open_with_steps`",
                    dropped.join("`, `")
                );
            }
            if described.family.zeroes_groups {
                opened.require_positive_scores()?;
            }
            Ok(opened)
        })
    }

    /// Refuses a correction bias under which the kept groups may have fewer than `top_k` biased scores above 0.
    fn require_positive_scores(&self) -> Result<()> {
        let LayerConfig { experts, top_k, groups, keep_groups, .. } = self.config;
        if keep_groups == groups {
            return Ok(());
        }
        let bias = self.read::<f32>(Part::CorrectionBias)?;
        let positive = |group: &[f32]| group.iter().filter(|&&bias| bias >= 0.0).count();
        let mut counts: Vec<_> = bias.chunks(experts / groups).map(positive).collect();
        counts.sort_unstable();
        if counts[..keep_groups].iter().sum::<usize>() < top_k {
            refuse!(
                "so much of `e_score_correction_bias` is negative that transformers may choose experts outside the \
                 `topk_group` best groups, which is not supported"
            );
        }
        Ok(())
    }

    /// For a model on the hub, the commit that all of the layer's files come from.
    pub fn commit(&self) -> Option<&str> {
        Some(&self.repository()?.commit)
    }

    /// What the layer computes.
    pub fn config(&self) -> &LayerConfig {
        &self.config
    }

    /// What the layer does besides its router, its routed experts and a plain shared expert, which is often nothing.
    ///
    /// Each names a field of [`LayerConfig`] or a [`Part`], in snake case.
    pub fn extra_steps(&self) -> Vec<&'static str> {
        let LayerConfig { activation, shared_activation, shared_intermediate, .. } = self.config;
        let differs = (shared_intermediate > 0 && shared_activation != activation).then_some("shared_activation");
        let parts = self.parts.range(Part::SharedGate..).map(|(part, _)| part.name());
        parts.chain(self.config.steps().map(|(name, _)| name)).chain(differs).collect()
    }

    /// The type that the routed experts' weights are stored in. It is FP8 only if all of them are plain FP8.
    ///
    /// If neither projection is unquantised and one is packed, it is float16 for float16 scales, and otherwise bfloat16.
    pub fn dtype(&self) -> DType {
        let routed = || [Part::GateUp, Part::Down].into_iter().filter_map(|part| self.parts.get(&part));
        let pieces = routed().filter(|stored| stored.packing.is_none()).flat_map(|stored| &stored.pieces);
        let plain = pieces.map(|piece| piece.dtype()).find(|&dtype| dtype != DType::F8E4M3);
        let of_scales = |packing: Packing| if packing.scale_dtype == DType::F16 { DType::F16 } else { DType::BF16 };
        plain.or_else(|| routed().find_map(|stored| stored.packing.map(of_scales))).unwrap_or(DType::F8E4M3)
    }

    /// FP8 if the routed experts have int4 or MXFP4 weights, and the checkpoint declares activations of at most 8 bits
    /// for those and for any 4-bit weight of the shared expert. It is for [`Experts::input_format`](crate::Experts::input_format).
    ///
    /// NVFP4 never has it, since FP8 tensor cores would round its weights too.
    pub fn input_format(&self) -> Option<InputFormat> {
        let declared = |part| self.parts.get(&part)?.quantises_inputs();
        let all = [Part::GateUp, Part::Down, Part::SharedGateUp, Part::SharedDown].map(declared);
        (all[..2].contains(&Some(true)) && !all.contains(&Some(false))).then_some(InputFormat::Fp8)
    }

    /// If `part` can be read as [`F8E4M3`](crate::F8E4M3), the number of its rows that share a scale.
    ///
    /// The scales are a part of their own, such as [`Part::GateUpScales`].
    pub fn block_rows(&self, part: Part) -> Option<usize> {
        self.parts.get(&part)?.block_rows
    }

    /// If `part` is quantised but not plain FP8, the format in which [`read_packed`](Self::read_packed) gives it unchanged.
    pub fn packing(&self, part: Part) -> Option<Packing> {
        self.parts.get(&part)?.packing
    }

    /// The shape of `part`, if the layer has it.
    pub fn shape(&self, part: Part) -> Option<&[usize]> {
        self.parts.get(&part).map(|stored| stored.shape.as_slice())
    }

    /// Reads `part` in row-major order as `bf16`, `f16` or `f32`. A value too large for `T` is an error.
    ///
    /// Low-bit weights are decoded. So are FP8 ones, unless they are read as [`F8E4M3`](crate::F8E4M3).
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

    /// Reads a range of experts as `[experts, packing.bytes()]`, for [`Weight::packed`](crate::Weight::packed).
    ///
    /// If the part has a [`packing`](Self::packing), pass that. Any other weight is read in the type of the scales
    /// (`f32` if that is no float type) and quantised, an expert at a time.
    pub fn read_packed(&self, part: Part, experts: Range<usize>, packing: Packing) -> Result<Vec<u8>> {
        let count = self.stored(part)?.shape[0];
        require!(experts.end <= count, "`experts` is {experts:?}, but must lie within 0..{count}");
        let mut bytes = zeroed(experts.len().saturating_mul(packing.bytes()))?;
        let out = TensorMut::new(&mut bytes, &[experts.len(), packing.bytes()])?;
        read_packed_part(self, part, experts.start, packing, out, &mut || true)?;
        Ok(bytes)
    }

    /// Quantises one expert from its values as `T`.
    fn quantize<T: Element>(&self, part: Part, expert: usize, packing: Packing, out: &mut [u8]) -> Result<()> {
        let values = self.read_experts::<T>(part, expert..expert + 1)?;
        packing
            .quantize(Tensor::new(&values, &[packing.outputs, packing.inputs])?, out)
            .map_err(|why| Error::Checkpoint(format!("cannot quantise expert {expert} of `{}`: {why}", part.name())))
    }

    fn repository(&self) -> Option<&Repository> {
        self.parts[&Part::Down].pieces[0].tensor.file.repository.as_deref()
    }

    fn reading(&self, part: Part, experts: Range<usize>, bytes: usize) -> Reading<'_> {
        let download = self.repository().and_then(Repository::download);
        Reading { download, parts: &self.parts, part, experts, bytes }
    }

    fn stored(&self, part: Part) -> Result<&Stored> {
        self.parts.get(&part).ok_or_else(|| {
            let present: Vec<_> = self.parts.keys().collect();
            Error::Value(format!("`part` is {part:?}, but this layer has only {present:?}"))
        })
    }
}

/// Runs `open` on the model's files, and names the model in its errors.
pub fn open_model<T>(model: &Path, options: &HubOptions, open: impl FnOnce(Source) -> Result<T>) -> Result<T> {
    Source::new(model, options).and_then(open).map_err(|error| match error {
        Error::Checkpoint(why) => Error::Checkpoint(format!("cannot load {}: {why}", model.display())),
        other => other,
    })
}

/// The parts that `layer` has, each with its name in Python.
pub fn named_parts(layer: &StoredLayer) -> impl Iterator<Item = (&'static str, Part)> {
    layer.parts.keys().map(|&part| (part.name(), part))
}

/// Fills `out` with `part`, from index `first` of its first dimension on: for a range of experts, `out` is shorter.
///
/// `go_on` is called between reads, on the calling thread. If it returns false, the read stops with an error.
pub fn read_part(
    layer: &StoredLayer,
    part: Part,
    first: usize,
    out: TensorMut<'_>,
    go_on: &mut dyn FnMut() -> bool,
) -> Result<()> {
    let stored = layer.stored(part)?;
    let (dtype, whole) = (out.0.dtype(), &stored.shape);
    if part == Part::TokenExperts {
        return read_ids(&stored.pieces[0].tensor, layer.config.experts, first, out);
    }
    let fp8 = stored.block_rows.map(|_| DType::F8E4M3);
    let (count, out) = host_slice(out, &[FLOATS, fp8.as_slice()].concat(), first, whole)?;
    let step: usize = whole[1..].iter().product();
    let wanted = first * step..(first + count) * step;
    let reading = layer.reading(part, first..first + count, out.len());

    let mut jobs = Vec::new();
    let (mut start, mut rest) = (0, out);
    for piece in &stored.pieces {
        let end = start + piece.rows * piece.cols;
        let overlap = wanted.start.clamp(start, end) - start..wanted.end.clamp(start, end) - start;
        if !overlap.is_empty() {
            let (head, tail) = rest.split_at_mut(overlap.len() * dtype.bytes());
            jobs.push(Job { pieces: slice::from_ref(piece), what: overlap, out: Mutex::new(head) });
            rest = tail;
        }
        start = end;
    }
    run_jobs(&reading, jobs, cores(), go_on, |job, out| job.pieces[0].read(job.what.clone(), dtype, out))
}

/// Fills `out` from row `first` of a table of int32 or int64 ids.
fn read_ids(table: &FileTensor, experts: usize, first: usize, out: TensorMut<'_>) -> Result<()> {
    let (bytes, out) = (table.read()?, host_slice(out, &[DType::I32], first, &table.shape)?.1);
    let ids = bytes.chunks_exact(table.stored.bitsize() / 8).skip(first * table.shape[1]);
    for (id, to) in ids.zip(out.chunks_exact_mut(4)) {
        if id.iter().rev().fold(0, |id, &byte| id << 8 | u64::from(byte)) >= experts as u64 {
            refuse!("`{}` holds an id that is not from 0 to {}", table.name, experts - 1);
        }
        to.copy_from_slice(&id[..4]);
    }
    Ok(())
}

/// As [`read_part`], for [`StoredLayer::read_packed`].
pub fn read_packed_part(
    layer: &StoredLayer,
    part: Part,
    first: usize,
    packing: Packing,
    out: TensorMut<'_>,
    go_on: &mut dyn FnMut() -> bool,
) -> Result<()> {
    let stored = layer.stored(part)?;
    let (shape, given) = (&stored.shape, [packing.outputs, packing.inputs]);
    require!(shape[1..] == given, "`packing` is for matrices of {given:?}, but {part:?} has shape {shape:?}");
    require!(
        stored.packing.is_none_or(|own| own == packing || own.format == LowBit::Fp8Groups),
        "`packing` is {packing:?}, but {part:?} is low-bit already, and is never requantised; pass its own packing"
    );
    let (count, out) = host_slice(out, &[DType::U8], first, &[shape[0], packing.bytes()])?;
    let reading = layer.reading(part, first..first + count, out.len());
    let job = |(expert, out)| Job { pieces: stored.pieces_of(expert..expert + 1), what: expert, out: Mutex::new(out) };
    let jobs: Vec<_> = (first..).zip(out.chunks_mut(packing.bytes())).map(job).collect();
    if stored.packing == Some(packing) {
        return run_jobs(&reading, jobs, cores(), go_on, |job, out| pack(job.pieces, packing, out));
    }
    // The quantiser has threads of its own.
    run_jobs(&reading, jobs, 1, go_on, |job, out| match packing.scale_dtype {
        DType::BF16 => layer.quantize::<bf16>(part, job.what, packing, out),
        DType::F16 => layer.quantize::<f16>(part, job.what, packing, out),
        _ => layer.quantize::<f32>(part, job.what, packing, out),
    })
}

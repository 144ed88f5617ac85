//! Quantisation schemes: how each tool stores a weight.
//!
//! A tool's settings give the formats that a model has, and each module's tensors show which of those is its own. The
//! patterns that name modules are a last resort: they use the names of the tool's model, which the files often do not.

mod auto_round;
mod compressed_tensors;
mod format;
mod fp8;
mod gptq;
mod int4;
mod modelopt;
mod module;
mod mxfp4;
mod targets;

use std::cmp::Reverse;

use serde_json::{Map, Value};

use self::format::{Format, no_transforms};
use self::int4::Int4;
pub use self::module::{CODES, COMPANIONS, Matrices, STACK_SCALE, is_narrow};
use self::module::{INPUT_SCALES, Module};
use self::targets::Targets;
use super::error::refuse;
use super::piece::{Content, fp8_code};
use super::scales::{WHOLE, widened};
use super::source::{Block, CONFIG, FLOATS, FileTensor, Settings, Shards, Source};
use crate::base::Result;

/// Reads a tool's settings, and refuses every one that cannot be honoured.
type Configure = fn(Settings<'_>, &Source) -> Result<Vec<Format>>;

/// By their `quant_method`.
const SCHEMES: [(&str, Configure); 7] = [
    ("fp8", |settings, _| configure_fp8(settings)),
    ("gptq", gptq::configure),
    ("awq", |settings, _| gptq::configure_awq(settings)),
    ("compressed-tensors", |settings, _| compressed_tensors::configure(settings)),
    ("modelopt", |settings, _| modelopt::configure(settings)),
    ("auto-round", |settings, _| auto_round::configure(settings)),
    ("mxfp4", |_, _| Ok(vec![Format::Mxfp4Blocks])),
];
/// For a model with no `quantization_config`: the suffix of a tensor that reveals a scheme, the scheme, and its file.
const OWN_FILES: [[&str; 3]; 2] =
    [[".qweight", "gptq", gptq::OWN_FILE], ["weight_scale", "modelopt", modelopt::OWN_FILE]];

fn configure_fp8(settings: Settings<'_>) -> Result<Vec<Format>> {
    settings.only("fmt", "e4m3")?;
    settings.one_of("activation_scheme", Some("dynamic"), &["dynamic", "static"])?;
    let blocks = settings.get("weight_block_size").map(|_| Format::fp8_blocks(settings, "weight_block_size"));
    Ok(vec![blocks.unwrap_or(Ok(Format::Fp8([WHOLE; 2])))?])
}

/// How one model is quantised.
#[derive(Default)]
pub struct Quantization {
    /// Those that need more tensors come first.
    formats: Vec<Format>,
    targets: Targets,
    /// Whether a stack of experts may hold its codes as wider floats.
    has_wide_stacks: bool,
    /// Whether `expertway.transformers` saved the model.
    pub saved_by_expertway: bool,
}

impl Quantization {
    pub fn read(config: &Map<String, Value>, source: &Source, shards: &Shards<'_>) -> Result<Self> {
        let config = Settings(config, CONFIG);
        let owners = [Some(config), config.get("text_config").and_then(Value::as_object).map(|o| Settings(o, CONFIG))];
        let owners = || owners.into_iter().flatten();
        let Some(settings) = owners().find_map(|owner| owner.object("quantization_config").transpose()) else {
            return Self::from_own_file(source, shards);
        };
        let settings = settings?;
        // Older versions of modelopt name themselves only as the producer.
        let producer = || settings.get("producer")?.get("name").filter(|name| *name == "modelopt");
        let method = settings.get("quant_method").or_else(producer).and_then(Value::as_str);
        let method = method.unwrap_or("an unnamed method");
        if method == "expertway" {
            return Ok(Self { saved_by_expertway: true, ..Self::default() });
        }
        let mut formats = configure(method, settings, source)?;
        // DeepSeek-V4 is FP8 but for its routed experts.
        for owner in owners().chain([settings]).filter(|_| method == "fp8") {
            formats.extend(
                (owner.one_of("expert_dtype", Some("fp8"), &["fp8", "fp4"])? == "fp4").then_some(Format::Mxfp4),
            );
        }
        let mut model = Self::new(formats)?;
        if method == "compressed-tensors" {
            model.has_wide_stacks = true;
            if model.formats.iter().any(|format| model.formats.iter().any(|other| other.extends(format))) {
                model.targets = Targets::new(compressed_tensors::targets(settings)?, &model.formats, shards);
            }
        }
        Ok(model)
    }

    fn from_own_file(source: &Source, shards: &Shards<'_>) -> Result<Self> {
        for [end, method, name] in OWN_FILES {
            let is_likely = shards.names().any(|tensor| tensor.ends_with(end));
            let Some(file) = is_likely.then(|| source.find_first(&[name])).transpose()?.flatten() else { continue };
            let json = file.json()?;
            Settings(&json, name).only("quant_method", method)?;
            return Self::new(configure(method, Settings(&json, name), source)?);
        }
        Ok(Self::default())
    }

    fn new(declared: Vec<Format>) -> Result<Self> {
        let mut formats = distinct(declared);
        // GPTQ's tensors look the same with any zero points and in any order, so the most general reading is used.
        for other in formats.clone() {
            for format in &mut formats {
                if let (Format::Int4(own), Format::Int4(other)) = (format, &other)
                    && own.layout.stores_symmetric_zeros
                    && own.group_size == other.group_size
                {
                    (own.symmetric, own.act_order) =
                        (own.symmetric && other.symmetric, own.act_order || other.act_order);
                }
            }
        }
        formats.sort_by_key(|format| match *format {
            Format::Int4(Int4 { symmetric, act_order, .. }) => Reverse((true, act_order, !symmetric)),
            Format::Unsupported(_) => Reverse((true, true, true)),
            _ => Reverse((false, false, false)),
        });
        if let Some(Format::Unsupported(why)) = formats.first()
            && formats.iter().all(|format| matches!(format, Format::Unsupported(_)))
        {
            refuse!("{why}");
        }
        Ok(Self { formats: distinct(formats), ..Self::default() })
    }

    /// Refuses a stack of codes that has lost its scales. No trained weight starts with only FP8 values, some above 1.
    pub fn check_plain(&self, tensor: &FileTensor) -> Result<()> {
        const SAMPLE: usize = 1024;
        let FileTensor { name, stored, shape, .. } = tensor;
        if !(self.has_wide_stacks && name.ends_with("_proj") && shape.len() == 3 && FLOATS.contains(stored)) {
            return Ok(());
        }
        let start = tensor.read_slice(0, SAMPLE.min(shape.iter().product()))?;
        let values = || widened(&start, tensor.dtype());
        if values().all(|value| fp8_code(value).is_some()) && values().any(|value| value.abs() > 1.0) {
            refuse!("`{name}` holds codes, but there is no `{name}_scale`");
        }
        Ok(())
    }

    /// Refuses a module that may fit `format` only because it has lost a tensor. `faults` has the formats that it failed.
    fn check_complete(
        &self,
        module: &Module<'_>,
        format: &Format,
        matrices: Option<Matrices>,
        faults: &[(&Format, String)],
    ) -> Result<()> {
        let groups = |format: &Format| matrices.map(|each| each.cols.div_ceil(format.block(each)[1]));
        if let Some((_, why)) =
            faults.iter().find(|(other, _)| other.extends(format) && groups(other) == groups(format))
            && !self.targets.gives(&module.name(), format)
        {
            refuse!("{why}; the `targets` in {CONFIG} do not put that module in a group that needs none");
        }
        Ok(())
    }

    /// If the weight with one of `names` and of `shape` is quantised, removes its tensors from `block`.
    ///
    /// `matrices` is `None` for a bias or an interleaved weight.
    pub fn take(
        &self,
        block: &mut Block,
        names: &[&str],
        shape: &[usize],
        matrices: Option<Matrices>,
    ) -> Result<Option<(FileTensor, Content)>> {
        let mut modules = names.iter().map(|plain| Module { block, plain, taken: Vec::new() });
        let Some((evidence, module)) = modules.find_map(|module| Some((module.evidence()?, module))) else {
            names.iter().filter_map(|name| block.get(*name)).try_for_each(|plain| self.check_plain(plain))?;
            return Ok(None);
        };
        let is_plain = block.get(module.plain).is_some_and(|plain| plain.name == evidence.name);
        let (mut found, mut faults) = (None, Vec::new());
        for format in self.formats.iter().filter(|format| format.may_be(evidence, is_plain)) {
            let (mut module, size) = (module.clone(), matrices.map(|matrices| format.block(matrices)));
            match (format.take(&mut module, shape, matrices), &found) {
                (Err(why), _) => faults.push((format, why.to_string())),
                (Ok(taken), None) => {
                    self.check_complete(&module, format, matrices, &faults)?;
                    found = Some((taken, module, size));
                }
                (Ok(_), Some((_, _, first))) if *first != size => refuse!(
                    "the scales of `{}` fit two of the block or group sizes in {CONFIG}, {:?} and {:?}",
                    module.name(),
                    first.unwrap_or_default(),
                    size.unwrap_or_default()
                ),
                (Ok(_), Some(_)) => {}
            }
        }
        let Some((taken, mut module, _)) = found else {
            let (FileTensor { name, stored, .. }, faults) =
                (evidence, distinct(faults.into_iter().map(|(_, why)| why).collect()));
            match &faults[..] {
                [] => refuse!("`{name}` is {stored}, which no `quantization_config` in {CONFIG} describes"),
                [only] if only.contains(&module.name()) => refuse!("{only}"),
                _ => refuse!("`{name}` is {stored}, and fits none of the model's settings: {}", faults.join("; ")),
            }
        };
        INPUT_SCALES.iter().for_each(|end| drop(module.any(end)));
        module.taken.into_iter().for_each(|key| drop(block.remove(&key)));
        Ok(Some(taken))
    }
}

fn configure(method: &str, settings: Settings<'_>, source: &Source) -> Result<Vec<Format>> {
    let Some((_, configure)) = SCHEMES.iter().find(|(known, _)| *known == method) else {
        let known = SCHEMES.map(|(known, _)| known);
        refuse!("it is quantised with {method:.80}, but only {} are supported", known.join(", "));
    };
    no_transforms(settings)?;
    configure(settings, source)
}

fn distinct<T: PartialEq>(all: Vec<T>) -> Vec<T> {
    all.into_iter().fold(Vec::new(), |mut kept, one| {
        if !kept.contains(&one) {
            kept.push(one);
        }
        kept
    })
}

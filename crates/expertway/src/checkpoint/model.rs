//! The quantised weights of a whole model, for a loader that knows the model's shapes and reads the rest itself.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::error::refuse;
use super::families::assign::assign_experts;
use super::families::config::plain_config;
use super::layer::{StoredLayer, open_model};
use super::part::{Part, Stored};
use super::piece::{Content, Order, Piece};
use super::scales::STEP;
use super::schemes::{CODES, COMPANIONS, Matrices, Quantization, STACK_SCALE, is_narrow};
use super::source::{Block, FileTensor, HubOptions, Shards, is_recipe_state, routed_name};
use crate::base::Result;
use crate::runtime::MAX_EXPERTS;

/// A model whose safetensors files and index have all been checked.
pub struct StoredModel {
    quantization: Quantization,
    /// The quantised modules outside the routed experts.
    modules: BTreeSet<String>,
    /// The tensors of the routed experts, for each layer in which they are quantised.
    experts: BTreeMap<usize, Block>,
    others: Block,
}

/// The quantised weight that `tensor`, with the key `name`, belongs to, even if that weight's codes are missing.
fn module_of<'a>(name: &'a str, tensor: &FileTensor, shards: &Shards<'_>) -> Option<&'a str> {
    let is_routed = routed_name(name).is_some();
    // A suffix without a dot belongs to a tensor that holds all routed experts.
    let start = |ends: &[&str]| {
        ends.iter().filter(|end| is_routed || end.starts_with('.')).find_map(|end| name.strip_suffix(end))
    };
    let is_plain = |start: &str| shards.has(start) || shards.has(&format!("{start}.weight"));
    let narrow = || start(&[".weight", ""]).filter(|_| is_narrow(tensor));
    let wide = || name.strip_suffix("_scale").filter(|_| is_routed && name.ends_with(STACK_SCALE));
    start(&CODES).or_else(narrow).or_else(wide).or_else(|| start(&COMPANIONS).filter(|start| !is_plain(start)))
}

impl StoredModel {
    /// Loads no weights.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        open_model(folder.as_ref(), &HubOptions::new(), |source| {
            let json = source.config()?;
            let shards = Shards::open(&source)?;
            let quantization = Quantization::read(&json, &source, &shards)?;
            let all = shards.tensors(|_| true, &|name| (shards.has(name) && !is_recipe_state(name)).then_some(name))?;
            let all = quantization.respelled(all)?;
            let (mut modules, mut experts, mut others) = (BTreeSet::new(), BTreeMap::new(), Block::new());
            for (name, tensor) in all.iter().filter(|_| !quantization.saved_by_expertway) {
                match (module_of(name, tensor, &shards), routed_name(name)) {
                    (Some(_), Some((layer, _))) => drop(experts.insert(layer, Block::new())),
                    (module, _) => modules.extend(module.map(str::to_owned)),
                }
            }
            for (name, tensor) in all {
                let routed = routed_name(&name).filter(|_| !name.ends_with("_proj_bias"));
                let repeated = match routed.and_then(|(layer, within)| Some((experts.get_mut(&layer)?, within))) {
                    Some((block, within)) => block.insert(within.to_owned(), tensor),
                    None => others.insert(name.clone(), tensor),
                };
                if let Some(other) = repeated {
                    refuse!("`{name}` repeats `{}`", other.name);
                }
            }
            others.values().try_for_each(|tensor| quantization.check_plain(tensor))?;
            Ok(Self { quantization, modules, experts, others })
        })
    }

    /// The name and file of every tensor that is no part of quantised routed experts or of a recipe's history.
    pub fn other_tensors(&self) -> impl Iterator<Item = (&str, &str)> {
        self.others.values().map(|tensor| (tensor.name.as_str(), tensor.file.name.as_str()))
    }

    /// The routed experts called `module` in the model, if they are quantised. `shape` is `[E, H, I]`.
    ///
    /// The result has no other parts. Rows keep their order, so `interleaved` ones stay so.
    pub fn experts(
        &self,
        module: &str,
        shape: [usize; 3],
        gated: bool,
        interleaved: bool,
    ) -> Result<Option<StoredLayer>> {
        let block = routed_name(&format!("{module}.")).and_then(|(layer, _)| self.experts.get(&layer));
        let Some(block) = block else { return Ok(None) };
        if !(1..=MAX_EXPERTS).contains(&shape[0]) {
            refuse!("config.json gives `{module}` {} experts, but it must have 1 to {MAX_EXPERTS}", shape[0]);
        }
        if shape.contains(&0) {
            refuse!("config.json makes the experts of `{module}` {} by {}, which holds no weights", shape[1], shape[2]);
        }
        // Other tools put the gate's rows first, or do not say what they did.
        if interleaved && !block.keys().any(|name| name.ends_with("_blocks")) {
            refuse!("`{module}` interleaves gate and up, and so can be quantised only with `quant_method` \"mxfp4\"");
        }
        let parts = assign_experts(block.clone(), shape, gated, &self.quantization)?;
        for stored in [Part::GateUp, Part::Down].map(|part| &parts[&part]) {
            let is_plain = stored.pieces.iter().all(|piece| matches!(piece.content, Content::Plain));
            if !is_plain && stored.packing.is_none() && stored.block_rows.is_none() {
                refuse!("only some matrices of `{module}` are FP8, but those of one projection must all be, or none");
            }
        }
        Ok(Some(StoredLayer { config: plain_config(shape[1], shape[2], shape[0], 1), parts }))
    }

    /// The checkpoint's names for its other quantised modules.
    pub fn modules(&self) -> impl Iterator<Item = &str> {
        self.modules.iter().map(String::as_str)
    }

    /// The weight of one of them, as the [`Part::Down`] of one expert, and the names of the tensors that it is made of.
    ///
    /// Without `has_bias`, any bias must be zero.
    pub fn module(&self, module: &str, [rows, cols]: [usize; 2], has_bias: bool) -> Result<(StoredLayer, Vec<String>)> {
        if rows == 0 || cols == 0 {
            refuse!("`{module}` is quantised, but config.json makes it {rows} by {cols}, which holds no weights");
        }
        let own = self.others.range(format!("{module}.")..format!("{module}/"));
        let own = own.filter(|(name, _)| !(has_bias && name.ends_with(".bias")));
        let mut left: Block = own.clone().map(|(name, tensor)| (name.clone(), tensor.clone())).collect();
        let (name, matrices) = (format!("{module}.weight"), Some(Matrices::one(rows, cols)));
        let Some((tensor, content)) = self.quantization.take(&mut left, &[&name], &[rows, cols], matrices)? else {
            refuse!("`{module}` is not one of the model's quantised modules");
        };
        let piece = Piece { tensor, index: 0, rows, cols, order: Order::default(), content };
        let mut weight = Stored::new(&[1, rows, cols], vec![piece]);
        // What no format holds is left to be decoded.
        let scales = weight.keep_codes(cols.is_multiple_of(STEP)).unwrap_or(None);
        let parts = scales.map(|scales| (Part::DownScales, scales)).into_iter().chain([(Part::Down, weight)]).collect();
        let taken = own.filter(|(key, _)| !left.contains_key(*key)).map(|(_, tensor)| tensor.name.clone()).collect();
        Ok((StoredLayer { config: plain_config(rows, cols, 1, 1), parts }, taken))
    }
}

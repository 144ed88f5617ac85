//! The low-bit weights of a whole model, for a loader that knows the model's shapes and reads the rest itself.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::error::refuse;
use super::families::assign::assign_experts;
use super::families::config::plain_config;
use super::layer::{StoredLayer, open_model};
use super::piece::{Order, Piece, pack};
use super::read::host_slice;
use super::schemes::{Quantization, code_suffixes, tensor_suffixes};
use super::source::{Block, HubOptions, Select, Shards, is_recipe_state, routed_name};
use crate::base::{Result, TensorMut};
use crate::numeric::DType;
use crate::quant::packed::Packing;
use crate::runtime::MAX_EXPERTS;

/// The suffixes of a module's tensors that are read here. It may have others, such as a router's correction bias.
fn module_suffixes() -> impl Iterator<Item = &'static str> {
    tensor_suffixes().filter(|end| end.starts_with('.')).chain([".weight", ".bias"])
}

/// A model whose safetensors files and index have all been checked.
pub struct StoredModel {
    quantization: Quantization,
    files: BTreeMap<String, String>,
    modules: BTreeSet<String>,
    /// The tensors of `modules`.
    tensors: Block,
    /// Those of the routed experts, for each layer in which they are low-bit.
    experts: BTreeMap<usize, Block>,
}

/// The low-bit weight that the tensor called `name` belongs to, even if that weight's codes are missing.
fn module_of<'a>(name: &'a str, quantization: &Quantization, shards: &Shards<'_>) -> Option<&'a str> {
    let is_plain = |start: &str| shards.has(start) || shards.has(&format!("{start}.weight"));
    let without_codes = || name.strip_suffix(quantization.companion?).filter(|start| !is_plain(start));
    // A suffix without a dot belongs to a tensor that holds all routed experts.
    let mut suffixes = code_suffixes().filter(|end| end.starts_with('.') || routed_name(name).is_some());
    suffixes.find_map(|end| name.strip_suffix(end)).or_else(without_codes)
}

impl StoredModel {
    /// Reads no weights.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        open_model(folder.as_ref(), &HubOptions::new(), |source| {
            let json = source.config()?;
            let shards = Shards::open(&source)?;
            let quantization = Quantization::read(&json, &source, &shards)?;
            let module_of = |name| module_of(name, &quantization, &shards);
            let coded = || shards.names().filter(|name| module_of(name).is_some());
            let layers: BTreeSet<_> = coded().filter_map(|name| Some(routed_name(name)?.0)).collect();
            let modules = coded().filter(|name| routed_name(name).is_none()).filter_map(module_of);
            let modules: BTreeSet<_> = modules.map(str::to_owned).collect();
            let select: Select<'_> = &|name| match routed_name(name) {
                _ if is_recipe_state(name) => None,
                Some((layer, _)) => (layers.contains(&layer) && !name.ends_with("_proj_bias")).then_some(name),
                None => {
                    let (module, end) = name.split_at(name.rfind('.')?);
                    (modules.contains(module) && module_suffixes().any(|known| known == end)).then_some(name)
                }
            };
            let (mut tensors, mut experts) = (Block::new(), BTreeMap::<_, Block>::new());
            for (name, tensor) in shards.tensors(|_| true, select)? {
                let repeated = match routed_name(&name) {
                    Some((layer, within)) => experts.entry(layer).or_default().insert(within.to_owned(), tensor),
                    None => tensors.insert(name.clone(), tensor),
                };
                if let Some(other) = repeated {
                    refuse!("`{name}` repeats `{}`", other.name);
                }
            }
            let mut files = shards.files;
            files.retain(|name, _| !is_recipe_state(name));
            Ok(Self { quantization, files, modules, tensors, experts })
        })
    }

    /// The name and file of every tensor that is no part of a low-bit weight or of a recipe's history.
    pub fn other_tensors(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_low_bit = |name: &str| match routed_name(name) {
            Some((layer, within)) => self.experts.get(&layer).is_some_and(|block| block.contains_key(within)),
            None => self.tensors.contains_key(name),
        };
        self.files.iter().filter(move |(name, _)| !is_low_bit(name)).map(|(name, file)| (name.as_str(), file.as_str()))
    }

    /// The routed experts called `module` in the model, if they are low-bit. `shape` is `[E, H, I]`.
    ///
    /// The result has no other parts. Rows keep their order, so `interleaved` ones stay so.
    pub fn experts(&self, module: &str, shape: [usize; 3], interleaved: bool) -> Result<Option<StoredLayer>> {
        let block = routed_name(&format!("{module}.")).and_then(|(layer, _)| self.experts.get(&layer));
        let Some(block) = block else { return Ok(None) };
        if !(1..=MAX_EXPERTS).contains(&shape[0]) {
            refuse!("config.json gives `{module}` {} experts, but it must have 1 to {MAX_EXPERTS}", shape[0]);
        }
        let parts = assign_experts(block.clone(), shape, interleaved, &self.quantization)?;
        Ok(Some(StoredLayer { config: plain_config(shape[1], shape[2], shape[0], 1), parts }))
    }

    /// The checkpoint's names for its other low-bit modules.
    pub fn modules(&self) -> impl Iterator<Item = &str> {
        self.modules.iter().map(String::as_str)
    }

    /// The file that holds the tensor called `name`.
    pub fn file(&self, name: &str) -> Option<&str> {
        self.files.get(name).map(String::as_str)
    }

    /// The format of `module`, whose weight must be of `shape`. Without `has_bias`, any bias must be zero.
    pub fn packing(&self, module: &str, shape: [usize; 2], has_bias: bool) -> Result<Packing> {
        Ok(self.piece(module, shape, has_bias)?.1)
    }

    /// Fills `out`, of shape `[1, bytes]`, with the packed weight of `module`.
    pub fn read(&self, module: &str, shape: [usize; 2], has_bias: bool, out: TensorMut<'_>) -> Result<()> {
        let (piece, packing) = self.piece(module, shape, has_bias)?;
        pack(&[piece], packing, host_slice(out, &[DType::U8], 0, &[1, packing.bytes()])?.1)
    }

    fn piece(&self, module: &str, shape: [usize; 2], has_bias: bool) -> Result<(Piece, Packing)> {
        let own = module_suffixes().filter_map(|end| self.tensors.get_key_value(&format!("{module}{end}")));
        let own = own.filter(|(name, _)| !(has_bias && name.ends_with(".bias")));
        let mut block: Block = own.map(|(name, tensor)| (name.clone(), tensor.clone())).collect();
        let ([rows, cols], order) = (shape, Order::default());
        let taken = self.quantization.take_low_bit(&mut block, &[module], &shape)?;
        let piece = taken.map(|(tensor, content)| Piece { tensor, index: 0, rows, cols, order, content });
        if let Some(unknown) = block.keys().next() {
            refuse!("`{unknown}` has no known role in a module that is quantised as config.json describes");
        }
        match piece.and_then(|piece| piece.packing().map(|packing| (piece, packing))) {
            Some(found) => Ok(found),
            None => refuse!("`{module}` is not one of the model's low-bit modules"),
        }
    }
}

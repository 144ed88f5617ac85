//! What a loader of whole models needs beside their MoE layers.

use std::{collections::BTreeSet, path::Path};

use super::{
    host_slice,
    low_bit::{CODE_NAMES, Coded},
    method::Method,
    open_model,
    parts::{Order, Piece},
    refuse,
    shards::{Block, Shards, is_routed},
};
use crate::{
    error::Result,
    packed::Packing,
    tensor::{DType, TensorMut},
};

/// The int4 modules of a model, other than its routed experts.
pub struct StoredLinears {
    method: Option<Method>,
    modules: BTreeSet<String>,
    tensors: Block,
}

impl StoredLinears {
    /// Also checks every safetensors file of the model, and its index.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        open_model(folder.as_ref(), |mut source| {
            let json = source.config()?;
            let shards = Shards::open(&source)?;
            let method = Method::read(&json, &source, &shards)?;
            let module = |name: &str| CODE_NAMES.iter().find_map(|end| name.strip_suffix(end)).map(str::to_owned);
            let modules: BTreeSet<_> = shards.names().filter(|name| !is_routed(name)).filter_map(module).collect();
            let tensors = shards.whole_model(&|name| modules.contains(name.rsplit_once('.')?.0).then_some(name))?;
            Ok(Self { method, modules, tensors })
        })
    }

    /// Their names in the checkpoint.
    pub fn modules(&self) -> impl Iterator<Item = &str> {
        self.modules.iter().map(String::as_str)
    }

    /// The format of `module`, whose weight must be of `shape`. Without `has_bias`, any bias must be zero.
    pub fn packing(&self, module: &str, shape: [usize; 2], has_bias: bool) -> Result<Packing> {
        Ok(self.piece(module, shape, has_bias)?.1)
    }

    /// Fills `out`, of shape `[1, bytes]`, with the packed weight of `module`.
    pub fn read(&self, module: &str, shape: [usize; 2], has_bias: bool, out: TensorMut<'_>) -> Result<()> {
        let (piece, packing) = self.piece(module, shape, has_bias)?;
        Coded::pack(&[piece], packing, host_slice(out, &[DType::U8], 0, &[1, packing.bytes()])?.1)
    }

    fn piece(&self, module: &str, shape: [usize; 2], has_bias: bool) -> Result<(Piece, Packing)> {
        let own = self.tensors.range(format!("{module}.")..format!("{module}/"));
        let own = own.filter(|(name, _)| !(has_bias && name.ends_with(".bias")));
        let mut block: Block = own.map(|(name, tensor)| (name.clone(), tensor.clone())).collect();
        let piece = Coded::take(&mut block, &[module], &shape, self.method)?.map(|(tensor, content)| Piece {
            tensor,
            index: 0,
            rows: shape[0],
            cols: shape[1],
            order: Order::default(),
            content,
        });
        if let Some(unknown) = block.keys().next() {
            refuse!("`{unknown}` has no known role in a module that is quantised as config.json describes");
        }
        match piece.and_then(|piece| Coded::of(&piece).map(|coded| coded.packing).map(|packing| (piece, packing))) {
            Some(found) => Ok(found),
            None => refuse!("`{module}` is not one of the model's int4 modules"),
        }
    }
}

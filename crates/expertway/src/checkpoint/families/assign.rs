//! Matches the tensors of an MoE block to their roles, and refuses a block with any left over.

use std::collections::BTreeMap;

use safetensors::Dtype;

use super::config::{Described, LayerConfig};
use super::descriptors::Family;
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::part::{Part, Stored};
use crate::checkpoint::piece::{Content, Order, Piece};
use crate::checkpoint::scales::STEP;
use crate::checkpoint::schemes::{Matrices, Quantization};
use crate::checkpoint::source::{Block, FileTensor, block_prefix, is_recipe_state};

/// The two weights of the routed experts, then those of the shared one, each with its scales.
const BANKS: [[(Part, Part); 2]; 2] = [
    [(Part::GateUp, Part::GateUpScales), (Part::Down, Part::DownScales)],
    [(Part::SharedGateUp, Part::SharedGateUpScales), (Part::SharedDown, Part::SharedDownScales)],
];

struct Assignment<'a> {
    prefix: String,
    block: Block,
    quantization: &'a Quantization,
    /// Whether the experts have a gate projection.
    gated: bool,
    parts: BTreeMap<Part, Stored>,
}

impl Assignment<'_> {
    /// Removes from the block the first of `names` that it has, which must be of `shape`.
    ///
    /// `matrices` is `None` for a tensor that may not be FP8.
    fn take(&mut self, names: &[&str], shape: &[usize], matrices: Option<Matrices>) -> Result<(FileTensor, Content)> {
        if let Some(found) = self.quantization.take(&mut self.block, names, shape, matrices)? {
            return Ok(found);
        }
        let Some(tensor) = names.iter().find_map(|name| self.block.remove(*name)) else {
            refuse!("the MoE block `{}` has no `{}`", self.prefix.trim_end_matches('.'), names.join("` or `"));
        };
        tensor.require(&[Dtype::BF16, Dtype::F16, Dtype::F32])?;
        if tensor.shape != shape {
            let FileTensor { name, shape: found, .. } = tensor;
            refuse!("`{name}` has shape {found:?}, but config.json and its model type make it {shape:?}");
        }
        Ok((tensor, Content::Plain))
    }

    /// `halves` says that it is a gate above an up projection.
    fn matrix(&mut self, names: &[&str], shape: &[usize], halves: bool) -> Result<Piece> {
        let (rows, cols) = (shape[0], shape[1..].iter().product());
        let matrices = Matrices { count: None, rows, cols, transposed: false, halves };
        let (tensor, content) = self.take(names, shape, (shape.len() == 2).then_some(matrices))?;
        Ok(Piece { tensor, index: 0, rows, cols, order: Order::default(), content })
    }

    fn has(&self, start: &str) -> bool {
        self.block.keys().any(|name| name.starts_with(start))
    }

    fn is_fused(&self) -> bool {
        FUSED_GATE_UP.iter().chain([&FUSED_UP]).any(|name| self.has(name.trim_end_matches("weight")))
    }

    fn plain(&mut self, part: Part, names: &[&str], shape: &[usize]) -> Result<()> {
        let pieces = vec![self.matrix(names, shape, false)?];
        self.parts.insert(part, Stored::new(shape, pieces));
        Ok(())
    }

    /// One tensor with a matrix or vector for each expert.
    fn stack(&mut self, names: &[&str], shape: &[usize], order: Order, halves: bool) -> Result<Vec<Piece>> {
        // Only a tensor under its plain name is transposed. Low-bit blocks run along K, which is therefore last.
        let is_plain = names.iter().any(|name| self.block.contains_key(*name));
        let order = Order { transposed: order.transposed && is_plain, ..order };
        let mut stored_shape = shape.to_vec();
        if order.transposed {
            stored_shape.swap(1, 2);
        }
        let (rows, cols, transposed) = (shape[1], shape[2..].iter().product(), order.transposed);
        let matrices = Matrices { count: Some(shape[0]), rows, cols, transposed, halves };
        let (tensor, content) =
            self.take(names, &stored_shape, (shape.len() == 3 && !order.interleaved).then_some(matrices))?;
        let first = Piece { tensor, index: 0, rows, cols, order, content };
        Ok((0..shape[0]).map(|index| Piece { index, ..first.clone() }).collect())
    }

    fn stacked(&mut self, part: Part, names: &[&str], shape: &[usize], order: Order) -> Result<()> {
        let pieces = self.stack(names, shape, order, part == Part::GateUp && self.gated)?;
        self.parts.insert(part, Stored::new(shape, pieces));
        Ok(())
    }

    /// A tensor for each projection in each of `modules`, whose names end in a dot.
    fn separate(&mut self, [gate_up, down]: [Part; 2], modules: &[String], [hidden, inner]: [usize; 2]) -> Result<()> {
        let known = PROJECTIONS.into_iter().find(|(firsts, _)| self.has(&format!("{}{}.", modules[0], firsts[0])));
        let (firsts, last) = if self.gated { known.unwrap_or(PROJECTIONS[0]) } else { UNGATED };
        let (outputs, halves) = (self.outputs(inner), self.gated && firsts.len() == 1);
        let (mut first, mut second) = (Vec::new(), Vec::new());
        for module in modules {
            for name in firsts {
                first.push(self.matrix(
                    &[&format!("{module}{name}.weight")],
                    &[outputs / firsts.len(), hidden],
                    halves,
                )?);
            }
            second.push(self.matrix(&[&format!("{module}{last}.weight")], &[hidden, inner], false)?);
        }
        self.parts.insert(gate_up, Stored::new(&[modules.len(), outputs, hidden], first));
        self.parts.insert(down, Stored::new(&[modules.len(), hidden, inner], second));
        Ok(())
    }

    /// The outputs of an expert's first GEMM.
    fn outputs(&self, inner: usize) -> usize {
        if self.gated { 2 * inner } else { inner }
    }

    /// The routed experts' weights: two tensors in the order given, three, or else a module for each expert.
    fn routed(&mut self, [experts, hidden, inner]: [usize; 3], fused: Option<Order>) -> Result<()> {
        let (first, second) = ([experts, self.outputs(inner), hidden], [experts, hidden, inner]);
        if let Some(order) = fused {
            self.stacked(Part::GateUp, if self.gated { &FUSED_GATE_UP } else { &[FUSED_UP] }, &first, order)?;
            return self.stacked(Part::Down, &FUSED_DOWN, &second, Order { interleaved: false, ..order });
        }
        if self.has("moe.") {
            let mut half = |name| self.stack(&[name], &[experts, inner, hidden], Order::default(), false);
            let pairs = half("moe.gate_proj.weight")?.into_iter().zip(half("moe.up_proj.weight")?);
            self.parts.insert(Part::GateUp, Stored::new(&first, pairs.flat_map(<[Piece; 2]>::from).collect()));
            return self.stacked(Part::Down, &["moe.down_proj.weight"], &second, Order::default());
        }
        let modules: Vec<String> = (0..experts).map(|expert| format!("experts.{expert}.")).collect();
        self.separate([Part::GateUp, Part::Down], &modules, [hidden, inner])
    }

    /// One of a family's further tensors.
    fn further(&mut self, part: Part, name: &str, config: &LayerConfig) -> Result<()> {
        match part {
            // Only some layers have a table.
            Part::TokenExperts => {
                let Some(tensor) = self.block.remove(name) else { return Ok(()) };
                tensor.require(&[Dtype::I64, Dtype::I32])?;
                let (shape, cols) = (tensor.shape.clone(), config.top_k);
                if !matches!(shape[..], [rows, given] if rows > 0 && given == cols) {
                    refuse!("`{}` has shape {shape:?}, but must be [vocabulary, {cols}]", tensor.name);
                }
                let (order, content) = (Order::default(), Content::Plain);
                let piece = Piece { tensor, index: 0, rows: shape[0], cols, order, content };
                self.parts.insert(part, Stored::new(&shape, vec![piece]));
                Ok(())
            }
            Part::SharedGate if config.shared_intermediate == 0 => {
                self.block.remove(name);
                Ok(())
            }
            Part::SharedGate => self.plain(part, &[name], &[1, config.hidden]),
            Part::ExpertFactors => self.plain(part, &[name], &[config.experts]),
            _ => self.plain(part, &[name], &[config.hidden]),
        }
    }

    fn finish(mut self) -> Result<BTreeMap<Part, Stored>> {
        // llm-compressor saves an empty tensor beside stacked experts.
        if let Some(unknown) = self.block.values().find(|tensor| tensor.bytes > 0) {
            refuse!("`{}` has no known role in this model type as config.json describes it", unknown.name);
        }
        for bank in BANKS {
            let Some(down) = self.parts.get(&bank[1].0) else { continue };
            let is_aligned = down.shape[1..].iter().all(|size| size.is_multiple_of(STEP));
            for (part, scales_part) in bank {
                let kept = self.parts.get_mut(&part).map_or(Ok(None), |stored| stored.keep_codes(is_aligned));
                // A shared expert can be decoded instead. Routed ones would take up to four times the memory.
                let scales = if bank == BANKS[0] { kept? } else { kept.unwrap_or(None) };
                self.parts.extend(scales.map(|scales| (scales_part, scales)));
            }
        }
        Ok(self.parts)
    }
}

// The names that families have for one tensor or module.
#[rustfmt::skip]
const ROUTER: [&str; 8] = [
    "gate.weight", "router.weight", "router.layer.weight", "router.gate.weight", "router.proj.weight",
    "router.classifier.weight", "gate.wg.weight", "moe.gate.weight",
];
#[rustfmt::skip]
const CORRECTION_BIAS: [&str; 9] = [
    "gate.e_score_correction_bias", "e_score_correction_bias", "router.e_score_correction_bias",
    "experts.e_score_correction_bias", "moe_statics.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias", "gate.bias", "expert_bias", "moe.router_bias",
];
const SHARED: [&str; 4] = ["shared_experts.", "shared_expert.", "shared_mlp.", "share_expert."];
/// Gate and up, apart or together, and then down.
const PROJECTIONS: [(&[&str], &str); 5] = [
    (&["gate_proj", "up_proj"], "down_proj"),
    (&["w1", "w3"], "w2"),
    (&["linear_gate", "up_proj"], "down_proj"),
    (&["gate_up_proj"], "down_proj"),
    (&["input_linear"], "output_linear"),
];
const UNGATED: (&[&str], &str) = (&["up_proj"], "down_proj");
const FUSED_GATE_UP: [&str; 3] = ["experts.gate_up_proj", "input_linear.weight", "experts.fc1.weight"];
const FUSED_UP: &str = "experts.up_proj";
const FUSED_DOWN: [&str; 3] = ["experts.down_proj", "output_linear.weight", "experts.fc2.weight"];

/// The two fused tensors are never both square, so their shapes tell. A pair that disagrees fails the check of shapes.
fn looks_transposed(block: &Block, [_, hidden, inner]: [usize; 3]) -> Result<bool> {
    // Whether each that has its plain name fits the usual order, and whether it fits the other.
    let fits = [(FUSED_GATE_UP[0], 2 * inner, hidden), (FUSED_DOWN[0], hidden, inner)].map(|(name, rows, cols)| {
        let tensor = block.get(name)?;
        let cols = if tensor.stored == Dtype::U8 { cols / 2 } else { cols };
        Some((tensor, [[rows, cols], [cols, rows]].map(|shape| tensor.shape.ends_with(&shape))))
    });
    match fits {
        [Some((square, [true, true])), None] | [None, Some((square, [true, true]))] => refuse!(
            "`{}` is square and the other projection is packed, so nothing shows whether its inputs come first or last",
            square.name
        ),
        _ => Ok(fits.iter().flatten().all(|(_, [_, other])| *other) && fits.iter().any(Option::is_some)),
    }
}

fn fused_order(block: &Block, family: &Family, config: &LayerConfig) -> Result<Order> {
    let shape = [config.experts, config.hidden, config.intermediate];
    let transposed = family.transposed.map_or_else(|| looks_transposed(block, shape), Ok)?;
    Ok(Order { transposed, interleaved: family.interleaved })
}

/// Removes what transformers saves but never reads, and dimensions that mean nothing.
fn tidy(block: &mut Block, config: &LayerConfig) {
    let (experts, scored) = (config.experts, config.experts + config.identity_experts);
    let is_identity = |name: &str| {
        let (expert, rest) = name.strip_prefix("experts.")?.split_once('.')?;
        Some((experts..scored).contains(&expert.parse().ok()?) && !rest.starts_with("down_proj."))
    };
    let is_shared = |name: &str| SHARED.iter().any(|module| name.starts_with(module));
    let is_empty = |(name, tensor): (&String, &FileTensor)| is_shared(name) && tensor.shape.contains(&0);
    // An empty shared expert may still have scales, which are not empty.
    let drops_shared = config.shared_intermediate == 0 && block.iter().any(is_empty);
    block.retain(|name, tensor| {
        if name == FUSED_GATE_UP[0] && tensor.shape.first() == Some(&scored) {
            tensor.shape[0] = experts;
        } else if CORRECTION_BIAS.contains(&name.as_str()) && tensor.shape == [1, scored] {
            tensor.shape.remove(0);
        }
        let is_idle = is_shared(name) && (tensor.shape.contains(&0) || drops_shared && name.contains("scale"));
        !(is_recipe_state(name) || is_idle || is_identity(name) == Some(true))
    });
}

pub fn assign(block: Block, described: &Described, quantization: &Quantization) -> Result<BTreeMap<Part, Stored>> {
    let Described { family, config, correction_bias } = described;
    let &LayerConfig { hidden, intermediate, experts, shared_intermediate, latent, .. } = config;
    let scored = experts + config.identity_experts;
    let mut block = quantization.respelled(block)?;
    tidy(&mut block, config);
    let order = fused_order(&block, family, config)?;

    let (prefix, gated) = (block_prefix(&block), family.gated);
    let mut found = Assignment { prefix, block, quantization, gated, parts: BTreeMap::new() };
    found.plain(Part::Router, &ROUTER, &[scored, hidden])?;
    let routed = [experts, if latent > 0 { latent } else { hidden }, intermediate];
    found.routed(routed, (family.interleaved || found.is_fused()).then_some(order))?;
    if latent > 0 {
        found.plain(Part::ToLatent, &["fc1_latent_proj.weight"], &[latent, hidden])?;
        found.plain(Part::FromLatent, &["fc2_latent_proj.weight"], &[hidden, latent])?;
    }
    if family.biases {
        let order = Order { transposed: false, ..order };
        found.plain(Part::RouterBias, &["router.bias"], &[experts])?;
        found.stacked(Part::GateUpBias, &["experts.gate_up_proj_bias"], &[experts, 2 * intermediate], order)?;
        found.plain(Part::DownBias, &["experts.down_proj_bias"], &[experts, hidden])?;
    }
    family.tensors.iter().try_for_each(|&(part, name)| found.further(part, name, config))?;
    if *correction_bias && !found.parts.contains_key(&Part::TokenExperts) {
        found.plain(Part::CorrectionBias, &CORRECTION_BIAS, &[scored])?;
    }
    if shared_intermediate > 0 {
        // Gemma's shared expert is the block itself, and its routed ones lie beside that.
        let bare = if found.has("up_proj.") { "" } else { SHARED[0] };
        let module = SHARED.into_iter().find(|module| found.has(module)).unwrap_or(bare);
        found.separate([Part::SharedGateUp, Part::SharedDown], &[module.to_owned()], [hidden, shared_intermediate])?;
    }
    found.finish()
}

/// For a block that holds only the weights of quantised routed experts. `shape` is `[E, H, I]`.
pub fn assign_experts(
    block: Block,
    shape: [usize; 3],
    gated: bool,
    quantization: &Quantization,
) -> Result<BTreeMap<Part, Stored>> {
    let order = Order { transposed: gated && looks_transposed(&block, shape)?, interleaved: false };
    let mut found = Assignment { prefix: block_prefix(&block), block, quantization, gated, parts: BTreeMap::new() };
    found.routed(shape, found.is_fused().then_some(order))?;
    found.finish()
}

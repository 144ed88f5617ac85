//! Matches the tensors of an MoE block to their roles, and refuses a block with any left over.

use std::collections::BTreeMap;

use super::{
    config::{Family, LayerConfig},
    refuse,
    shards::{Block, FileTensor},
};
use crate::error::Result;

/// A tensor of a layer. The letters are the sizes in [`LayerConfig`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Part {
    /// `[E, H]`, the weight that gives the logits.
    Router,
    /// `[E]`, added to the logits. Optional.
    RouterBias,
    /// `[E]`, added to the scores for ranking only; read it as `f32`. Optional.
    CorrectionBias,
    /// `[E, 2I, H]`, gate rows first.
    GateUp,
    /// `[E, 2I]`, gates first. Optional.
    GateUpBias,
    /// `[E, H, I]`.
    Down,
    /// `[E, H]`. Optional.
    DownBias,
    /// `[1, 2S, H]`, gate rows first. Optional.
    SharedGateUp,
    /// `[1, H, S]`. Optional.
    SharedDown,
}

impl Part {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Router => "router",
            Self::RouterBias => "router_bias",
            Self::CorrectionBias => "correction_bias",
            Self::GateUp => "gate_up",
            Self::GateUpBias => "gate_up_bias",
            Self::Down => "down",
            Self::DownBias => "down_bias",
            Self::SharedGateUp => "shared_gate_up",
            Self::SharedDown => "shared_down",
        }
    }
}

/// How a stored matrix differs from the one that is handed out.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Order {
    /// Stored as `[cols, rows]`.
    pub transposed: bool,
    /// The rows of the first half are stored at even places, and those of the second half at odd ones.
    pub interleaved: bool,
}

/// One matrix of a stored tensor.
pub(super) struct Piece {
    pub tensor: FileTensor,
    /// Which of the tensor's matrices.
    pub index: usize,
    pub rows: usize,
    pub cols: usize,
    pub order: Order,
}

/// A part, as the pieces whose concatenation it is.
pub(super) struct Stored {
    pub shape: Vec<usize>,
    pub pieces: Vec<Piece>,
}

struct Assignment {
    block: Block,
    parts: BTreeMap<Part, Stored>,
}

impl Assignment {
    /// Removes from the block the first of `names` that it has, which must be of `shape`.
    fn take(&mut self, names: &[&str], shape: &[usize]) -> Result<FileTensor> {
        let Some(tensor) = names.iter().find_map(|name| self.block.remove(*name)) else {
            refuse!("the layer's MoE block has no `{}`", names.join("` or `"));
        };
        if tensor.shape != shape {
            let FileTensor { name, shape: found, .. } = tensor;
            refuse!("`{name}` has shape {found:?}, but config.json and its model type make it {shape:?}");
        }
        Ok(tensor)
    }

    fn matrix(&mut self, names: &[&str], shape: &[usize]) -> Result<Piece> {
        let (rows, cols) = (shape[0], shape[1..].iter().product());
        Ok(Piece { tensor: self.take(names, shape)?, index: 0, rows, cols, order: Order::default() })
    }

    fn plain(&mut self, part: Part, names: &[&str], shape: &[usize]) -> Result<()> {
        let pieces = vec![self.matrix(names, shape)?];
        self.parts.insert(part, Stored { shape: shape.to_vec(), pieces });
        Ok(())
    }

    /// One tensor with a matrix or vector for each expert.
    fn stacked(&mut self, part: Part, names: &[&str], shape: &[usize], order: Order) -> Result<()> {
        let mut stored_shape = shape.to_vec();
        if order.transposed {
            stored_shape.swap(1, 2);
        }
        let tensor = self.take(names, &stored_shape)?;
        let (rows, cols) = (shape[1], shape[2..].iter().product());
        let pieces = (0..shape[0]).map(|index| Piece { tensor: tensor.clone(), index, rows, cols, order }).collect();
        self.parts.insert(part, Stored { shape: shape.to_vec(), pieces });
        Ok(())
    }

    /// Three tensors in each of `modules`, named by `projections`: gate, up and down.
    fn separate(
        &mut self,
        [gate_up, down]: [Part; 2],
        modules: &[String],
        projections: [&str; 3],
        [hidden, inner]: [usize; 2],
    ) -> Result<()> {
        let (mut first, mut second) = (Vec::new(), Vec::new());
        for module in modules {
            let [gate, up, down] = projections.map(|projection| format!("{module}.{projection}.weight"));
            first.push(self.matrix(&[&gate], &[inner, hidden])?);
            first.push(self.matrix(&[&up], &[inner, hidden])?);
            second.push(self.matrix(&[&down], &[hidden, inner])?);
        }
        self.parts.insert(gate_up, Stored { shape: vec![modules.len(), 2 * inner, hidden], pieces: first });
        self.parts.insert(down, Stored { shape: vec![modules.len(), hidden, inner], pieces: second });
        Ok(())
    }
}

const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
const FUSED_GATE_UP: [&str; 2] = ["experts.gate_up_proj", "input_linear.weight"];
const FUSED_DOWN: [&str; 2] = ["experts.down_proj", "output_linear.weight"];

fn fused_order(block: &Block, family: Family, config: &LayerConfig) -> Order {
    let &LayerConfig { hidden, intermediate, experts, .. } = config;
    let has_shape = |name: &str, shape: [usize; 3]| block.get(name).is_some_and(|tensor| tensor.shape == shape);
    let transposed = match family {
        Family::GptOss => true,
        // Published with inputs first, but transformers 5 saves it with outputs first. Either tensor may be square,
        // but never both, so the pair tells which; a pair that disagrees fails the check of shapes.
        Family::Qwen3Vl => {
            has_shape(FUSED_GATE_UP[0], [experts, hidden, 2 * intermediate])
                && has_shape(FUSED_DOWN[0], [experts, intermediate, hidden])
        }
        Family::DeepseekV3 | Family::Qwen3 | Family::Mixtral => false,
    };
    Order { transposed, interleaved: family == Family::GptOss }
}

pub(super) fn assign(block: Block, family: Family, config: &LayerConfig) -> Result<BTreeMap<Part, Stored>> {
    let &LayerConfig { hidden, intermediate, experts, shared_intermediate, .. } = config;
    let fused = family == Family::GptOss || FUSED_GATE_UP.iter().any(|name| block.contains_key(*name));
    let order = fused_order(&block, family, config);
    let numbered = block.contains_key("experts.0.w1.weight");

    let mut found = Assignment { block, parts: BTreeMap::new() };
    found.plain(Part::Router, &["gate.weight", "router.weight", "router.layer.weight"], &[experts, hidden])?;
    if fused {
        found.stacked(Part::GateUp, &FUSED_GATE_UP, &[experts, 2 * intermediate, hidden], order)?;
        let order = Order { interleaved: false, ..order };
        found.stacked(Part::Down, &FUSED_DOWN, &[experts, hidden, intermediate], order)?;
    } else {
        let modules: Vec<String> = (0..experts).map(|expert| format!("experts.{expert}")).collect();
        let projections = if numbered { ["w1", "w3", "w2"] } else { PROJECTIONS };
        found.separate([Part::GateUp, Part::Down], &modules, projections, [hidden, intermediate])?;
    }
    if family == Family::GptOss {
        let order = Order { transposed: false, ..order };
        found.plain(Part::RouterBias, &["router.bias"], &[experts])?;
        found.stacked(Part::GateUpBias, &["experts.gate_up_proj_bias"], &[experts, 2 * intermediate], order)?;
        found.plain(Part::DownBias, &["experts.down_proj_bias"], &[experts, hidden])?;
    }
    if family == Family::DeepseekV3 {
        found.plain(Part::CorrectionBias, &["gate.e_score_correction_bias"], &[experts])?;
        // transformers saves a shared expert of no width when there is none.
        found.block.retain(|name, tensor| !(name.starts_with("shared_experts.") && tensor.shape.contains(&0)));
    }
    if shared_intermediate > 0 {
        let parts = [Part::SharedGateUp, Part::SharedDown];
        found.separate(parts, &["shared_experts".to_owned()], PROJECTIONS, [hidden, shared_intermediate])?;
    }
    if let Some(unknown) = found.block.values().next() {
        refuse!("`{}` has no known role in this model type as config.json describes it", unknown.name);
    }
    Ok(found.parts)
}

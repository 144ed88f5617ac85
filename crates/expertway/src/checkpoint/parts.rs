//! Matches the tensors of an MoE block to their roles, and refuses a block with any left over.

use std::collections::BTreeMap;

use super::{
    config::{Family, LayerConfig},
    low_bit::Coded,
    method::Method,
    refuse,
    scales::{Matrices, STEP, Scales},
    shards::{Block, FileTensor, block_prefix},
};
use crate::{
    base::error::Result,
    numeric::{dtype::DType, fp8::BLOCK},
    quant::packed::Packing,
};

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
    /// `[E, ceil(2I / block_rows), ceil(H / 128)]`; read it as `f32`. Present when the routed experts are FP8.
    GateUpScales,
    /// `[E, ceil(H / block_rows), ceil(I / 128)]`, likewise.
    DownScales,
    /// `[1, ceil(2S / block_rows), ceil(H / 128)]`; read it as `f32`. Present when the shared expert is FP8.
    SharedGateUpScales,
    /// `[1, ceil(H / block_rows), ceil(S / 128)]`, likewise.
    SharedDownScales,
}

/// The two weights of each kind of expert, with their scales.
const BANKS: [[(Part, Part); 2]; 2] = [
    [(Part::GateUp, Part::GateUpScales), (Part::Down, Part::DownScales)],
    [(Part::SharedGateUp, Part::SharedGateUpScales), (Part::SharedDown, Part::SharedDownScales)],
];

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
            Self::GateUpScales => "gate_up_scales",
            Self::DownScales => "down_scales",
            Self::SharedGateUpScales => "shared_gate_up_scales",
            Self::SharedDownScales => "shared_down_scales",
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

/// What the elements of a [`Piece`] are.
#[derive(Clone)]
pub(super) enum Content {
    /// The tensor's own.
    Plain,
    /// The tensor's FP8 values, which are multiplied by their scales if read as another type.
    Fp8(Scales),
    /// Those scales, with one for each `block_rows` rows by 128 columns of the tensor.
    ScalesOnly { scales: Scales, block_rows: usize },
    /// The tensor's 4-bit codes, which are decoded if read as floats.
    LowBit(Box<Coded>),
}

/// One matrix of a stored tensor.
#[derive(Clone)]
pub(super) struct Piece {
    pub tensor: FileTensor,
    /// Which of the tensor's matrices.
    pub index: usize,
    pub rows: usize,
    pub cols: usize,
    pub order: Order,
    pub content: Content,
}

/// A part, as the pieces whose concatenation it is.
pub(super) struct Stored {
    pub shape: Vec<usize>,
    pub pieces: Vec<Piece>,
    /// Present if the part can be read as FP8, with its scales as another part.
    pub block_rows: Option<usize>,
    /// Present if the part can be read in its low-bit form.
    pub packing: Option<Packing>,
}

impl Stored {
    fn new(shape: &[usize], pieces: Vec<Piece>) -> Self {
        Self { shape: shape.to_vec(), pieces, block_rows: None, packing: None }
    }

    /// The scales of a stack of matrices and the rows that share one, if every piece is FP8.
    fn scales(&self) -> Option<(Self, usize)> {
        let fp8 = self.pieces.iter().map(|piece| match &piece.content {
            Content::Fp8(scales) => Some((piece, scales)),
            _ => None,
        });
        let fp8: Vec<_> = fp8.collect::<Option<_>>()?;
        let block_rows =
            fp8.iter().map(|(piece, scales)| scales.block_rows(piece.rows, piece.rows < self.shape[1])).min()?;
        let cols = self.shape[2].div_ceil(BLOCK);
        let pieces = fp8.into_iter().map(|(piece, scales)| {
            let content = Content::ScalesOnly { scales: scales.clone(), block_rows };
            Piece { rows: piece.rows.div_ceil(block_rows), cols, content, ..piece.clone() }
        });
        Some((Self::new(&[self.shape[0], self.shape[1].div_ceil(block_rows), cols], pieces.collect()), block_rows))
    }
}

struct Assignment {
    prefix: String,
    block: Block,
    method: Option<Method>,
    parts: BTreeMap<Part, Stored>,
}

impl Assignment {
    /// Removes from the block the first of `names` that it has, which must be of `shape`.
    ///
    /// It may be FP8 if `matrices` says how they lie.
    fn take(&mut self, names: &[&str], shape: &[usize], matrices: Option<Matrices>) -> Result<(FileTensor, Content)> {
        if let Some(found) = Coded::take(&mut self.block, names, shape, self.method)? {
            return Ok(found);
        }
        let Some((name, tensor)) = names.iter().find_map(|name| self.block.remove_entry(*name)) else {
            refuse!("the MoE block `{}` has no `{}`", self.prefix.trim_end_matches('.'), names.join("` or `"));
        };
        if tensor.shape != shape {
            let FileTensor { name, shape: found, .. } = tensor;
            refuse!("`{name}` has shape {found:?}, but config.json and its model type make it {shape:?}");
        }
        if tensor.dtype != DType::F8E4M3 {
            return Ok((tensor, Content::Plain));
        }
        let Some(Method::Fp8(size)) = self.method else {
            refuse!("`{}` is F8_E4M3, but config.json has no `quantization_config` for FP8", tensor.name);
        };
        let Some(matrices) = matrices else {
            refuse!("`{}` is F8_E4M3, but a bias or an interleaved weight must be BF16, F16 or F32", tensor.name);
        };
        let scales = Scales::take(&mut self.block, &name, &tensor, size, matrices)?;
        Ok((tensor, Content::Fp8(scales)))
    }

    fn matrix(&mut self, names: &[&str], shape: &[usize]) -> Result<Piece> {
        let (rows, cols) = (shape[0], shape[1..].iter().product());
        let matrices = Matrices { count: None, rows, cols, transposed: false, halves: false };
        let (tensor, content) = self.take(names, shape, (shape.len() == 2).then_some(matrices))?;
        Ok(Piece { tensor, index: 0, rows, cols, order: Order::default(), content })
    }

    fn plain(&mut self, part: Part, names: &[&str], shape: &[usize]) -> Result<()> {
        let pieces = vec![self.matrix(names, shape)?];
        self.parts.insert(part, Stored::new(shape, pieces));
        Ok(())
    }

    /// One tensor with a matrix or vector for each expert.
    fn stacked(&mut self, part: Part, names: &[&str], shape: &[usize], order: Order) -> Result<()> {
        // Blocks of MXFP4 run along the inputs, so those come last whatever the model's 16-bit order.
        let order = Order { transposed: order.transposed && self.block.contains_key(names[0]), ..order };
        let mut stored_shape = shape.to_vec();
        if order.transposed {
            stored_shape.swap(1, 2);
        }
        let (rows, cols, transposed) = (shape[1], shape[2..].iter().product(), order.transposed);
        let matrices = Matrices { count: Some(shape[0]), rows, cols, transposed, halves: part == Part::GateUp };
        let (tensor, content) =
            self.take(names, &stored_shape, (shape.len() == 3 && !order.interleaved).then_some(matrices))?;
        let first = Piece { tensor, index: 0, rows, cols, order, content };
        let pieces = (0..shape[0]).map(|index| Piece { index, ..first.clone() }).collect();
        self.parts.insert(part, Stored::new(shape, pieces));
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
        self.parts.insert(gate_up, Stored::new(&[modules.len(), 2 * inner, hidden], first));
        self.parts.insert(down, Stored::new(&[modules.len(), hidden, inner], second));
        Ok(())
    }

    /// The routed experts' weights: two tensors in the order given, or else a module for each expert.
    fn routed(&mut self, [experts, hidden, inner]: [usize; 3], fused: Option<Order>) -> Result<()> {
        if let Some(order) = fused {
            self.stacked(Part::GateUp, &FUSED_GATE_UP, &[experts, 2 * inner, hidden], order)?;
            let order = Order { interleaved: false, ..order };
            return self.stacked(Part::Down, &FUSED_DOWN, &[experts, hidden, inner], order);
        }
        let numbered = self.block.keys().any(|name| name.starts_with("experts.0.w1."));
        let modules: Vec<String> = (0..experts).map(|expert| format!("experts.{expert}")).collect();
        let projections = if numbered { ["w1", "w3", "w2"] } else { PROJECTIONS };
        self.separate([Part::GateUp, Part::Down], &modules, projections, [hidden, inner])
    }

    fn finish(mut self) -> Result<BTreeMap<Part, Stored>> {
        if let Some(unknown) = self.block.values().next() {
            refuse!("`{}` has no known role in this model type as config.json describes it", unknown.name);
        }
        BANKS.into_iter().try_for_each(|bank| self.offer_fp8(bank).and_then(|()| self.offer_low_bit(bank)))?;
        Ok(self.parts)
    }

    /// Offers a kind of expert as FP8 if all of its matrices are.
    fn offer_fp8(&mut self, bank: [(Part, Part); 2]) -> Result<()> {
        let [Some(first), Some(second)] = bank.map(|(part, _)| self.parts.get(&part)?.scales()) else { return Ok(()) };
        let [hidden, inner] = [1, 2].map(|dim| self.parts[&bank[1].0].shape[dim]);
        if !hidden.is_multiple_of(STEP) || !inner.is_multiple_of(STEP) {
            refuse!("its FP8 experts are {hidden} by {inner}, but both sizes must be multiples of {STEP}");
        }
        for ((part, scales_part), (scales, block_rows)) in bank.into_iter().zip([first, second]) {
            self.parts.entry(part).and_modify(|stored| stored.block_rows = Some(block_rows));
            self.parts.insert(scales_part, scales);
        }
        Ok(())
    }

    /// Offers a kind of expert in low-bit form if each of its two weights has one format throughout.
    ///
    /// Otherwise a shared expert is decoded. Routed ones are refused, since they would take four times the memory.
    fn offer_low_bit(&mut self, bank: [(Part, Part); 2]) -> Result<()> {
        let [Some(first), Some(second)] = bank.map(|(part, _)| self.parts.get(&part)) else { return Ok(()) };
        let format = |piece: &Piece| Coded::of(piece).map(|coded| coded.packing);
        let odd = [first, second].into_iter().find_map(|stored| {
            let model = &stored.pieces[0];
            Some([model, stored.pieces.iter().find(|piece| format(piece) != format(model))?])
        });
        let heads = [&first.pieces[0], &second.pieces[0]];
        let odd = odd.or((format(heads[0]).is_some() != format(heads[1]).is_some()).then_some(heads));
        if let Some([one, other]) = odd.filter(|_| bank == BANKS[0]) {
            refuse!(
                "`{}` and `{}` are not quantised alike; a layer whose routed experts mix formats, types of scales or \
                 orders is not supported",
                one.tensor.name,
                other.tensor.name
            );
        }
        if let (None, [Some(above), Some(below)]) = (odd, heads.map(format)) {
            let packings = [Packing { outputs: first.shape[1], ..above }, below];
            for ((part, _), packing) in bank.into_iter().zip(packings) {
                self.parts.entry(part).and_modify(|stored| stored.packing = Some(packing));
            }
        }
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

/// Whether a tensor is part of a training recipe's history, which changes nothing that a layer computes.
pub(super) fn is_recipe_state(name: &str) -> bool {
    name.contains(".expertway_recipe.")
}

pub(super) fn assign(
    mut block: Block,
    family: Family,
    config: &LayerConfig,
    method: Option<Method>,
) -> Result<BTreeMap<Part, Stored>> {
    let &LayerConfig { hidden, intermediate, experts, shared_intermediate, .. } = config;
    block.retain(|name, _| !is_recipe_state(name));
    let is_fused = |name: &String| FUSED_GATE_UP.iter().any(|fused| name.starts_with(fused.trim_end_matches("weight")));
    let fused = family == Family::GptOss || block.keys().any(is_fused);
    let order = fused_order(&block, family, config);

    let mut found = Assignment { prefix: block_prefix(&block), block, method, parts: BTreeMap::new() };
    found.plain(Part::Router, &["gate.weight", "router.weight", "router.layer.weight"], &[experts, hidden])?;
    found.routed([experts, hidden, intermediate], fused.then_some(order))?;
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
    found.finish()
}

/// For a block that holds only the weights of low-bit routed experts. `shape` is `[E, H, I]`.
pub(super) fn assign_experts(
    block: Block,
    shape: [usize; 3],
    fused: bool,
    method: Option<Method>,
) -> Result<BTreeMap<Part, Stored>> {
    let mut found = Assignment { prefix: block_prefix(&block), block, method, parts: BTreeMap::new() };
    found.routed(shape, fused.then(Order::default))?;
    found.finish()
}

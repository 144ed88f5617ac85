//! Matches the tensors of an MoE block to their roles, and refuses a block with any left over.

use std::collections::BTreeMap;

use safetensors::Dtype;

use super::config::LayerConfig;
use super::descriptors::Family;
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::part::{Part, Stored};
use crate::checkpoint::piece::{Content, Order, Piece};
use crate::checkpoint::scales::STEP;
use crate::checkpoint::schemes::Quantization;
use crate::checkpoint::schemes::fp8::{Matrices, take_scales};
use crate::checkpoint::source::{Block, FileTensor, block_prefix, is_recipe_state};
use crate::quant::packed::Packing;

/// The two weights of the routed experts, then those of the shared one, each with its scales.
const BANKS: [[(Part, Part); 2]; 2] = [
    [(Part::GateUp, Part::GateUpScales), (Part::Down, Part::DownScales)],
    [(Part::SharedGateUp, Part::SharedGateUpScales), (Part::SharedDown, Part::SharedDownScales)],
];

struct Assignment<'a> {
    prefix: String,
    block: Block,
    quantization: &'a Quantization,
    parts: BTreeMap<Part, Stored>,
}

impl Assignment<'_> {
    /// Removes from the block the first of `names` that it has, which must be of `shape`.
    ///
    /// `matrices` is `None` for a tensor that may not be FP8.
    fn take(&mut self, names: &[&str], shape: &[usize], matrices: Option<Matrices>) -> Result<(FileTensor, Content)> {
        if let Some(found) = self.quantization.take_low_bit(&mut self.block, names, shape)? {
            return Ok(found);
        }
        let Some((name, tensor)) = names.iter().find_map(|name| self.block.remove_entry(*name)) else {
            refuse!("the MoE block `{}` has no `{}`", self.prefix.trim_end_matches('.'), names.join("` or `"));
        };
        tensor.require(&[Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::F8_E4M3])?;
        if tensor.shape != shape {
            let FileTensor { name, shape: found, .. } = tensor;
            refuse!("`{name}` has shape {found:?}, but config.json and its model type make it {shape:?}");
        }
        if tensor.stored != Dtype::F8_E4M3 {
            return Ok((tensor, Content::Plain));
        }
        let scales = take_scales(&mut self.block, &name, &tensor, self.quantization.fp8_blocks(), matrices)?;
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
        // Only a tensor under its plain name is transposed. Low-bit blocks run along K, which is therefore last.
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

    /// Lets a bank be read as FP8 if all of its matrices are.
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

    /// Lets a bank be read in low-bit form if each of its two weights has one format throughout.
    ///
    /// Otherwise a shared expert is decoded. Routed ones are refused, since they would take four times the memory.
    fn offer_low_bit(&mut self, bank: [(Part, Part); 2]) -> Result<()> {
        let [Some(first), Some(second)] = bank.map(|(part, _)| self.parts.get(&part)) else { return Ok(()) };
        let format = Piece::packing;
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

fn fused_order(block: &Block, family: &Family, config: &LayerConfig) -> Order {
    let &LayerConfig { hidden, intermediate, experts, .. } = config;
    let has_shape = |name: &str, shape: [usize; 3]| block.get(name).is_some_and(|tensor| tensor.shape == shape);
    // The two tensors are never both square, so their shapes tell. A pair that disagrees fails the check of shapes.
    let looks_transposed = has_shape(FUSED_GATE_UP[0], [experts, hidden, 2 * intermediate])
        && has_shape(FUSED_DOWN[0], [experts, intermediate, hidden]);
    Order { transposed: family.transposed.unwrap_or(looks_transposed), interleaved: family.interleaved }
}

pub fn assign(
    mut block: Block,
    family: &Family,
    config: &LayerConfig,
    quantization: &Quantization,
) -> Result<BTreeMap<Part, Stored>> {
    let &LayerConfig { hidden, intermediate, experts, shared_intermediate, .. } = config;
    block.retain(|name, _| !is_recipe_state(name));
    let is_fused = |name: &String| FUSED_GATE_UP.iter().any(|fused| name.starts_with(fused.trim_end_matches("weight")));
    let fused = family.interleaved || block.keys().any(is_fused);
    let order = fused_order(&block, family, config);

    let mut found = Assignment { prefix: block_prefix(&block), block, quantization, parts: BTreeMap::new() };
    found.plain(Part::Router, &["gate.weight", "router.weight", "router.layer.weight"], &[experts, hidden])?;
    found.routed([experts, hidden, intermediate], fused.then_some(order))?;
    if family.biases {
        let order = Order { transposed: false, ..order };
        found.plain(Part::RouterBias, &["router.bias"], &[experts])?;
        found.stacked(Part::GateUpBias, &["experts.gate_up_proj_bias"], &[experts, 2 * intermediate], order)?;
        found.plain(Part::DownBias, &["experts.down_proj_bias"], &[experts, hidden])?;
    }
    if family.grouped {
        found.plain(Part::CorrectionBias, &["gate.e_score_correction_bias"], &[experts])?;
    }
    if family.shared_experts {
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
pub fn assign_experts(
    block: Block,
    shape: [usize; 3],
    fused: bool,
    quantization: &Quantization,
) -> Result<BTreeMap<Part, Stored>> {
    let mut found = Assignment { prefix: block_prefix(&block), block, quantization, parts: BTreeMap::new() };
    found.routed(shape, fused.then(Order::default))?;
    found.finish()
}

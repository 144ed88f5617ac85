//! DeepEP's `get_dispatch_layout`: counts where a batch's tokens would go, without sending them.

use crate::base::{Array, Matrix, Result, Tensor, TensorMut, require};
use crate::exchange::config::check_experts;
use crate::numeric::DType;
use crate::params::DispatchLayoutParams;
use crate::runtime::{Argument, Device, Grid, INDICES, MAX_ROWS, Target, check_ids, check_top_k, kernel};

/// The ranks that DeepEP counts as a node.
const NODE_RANKS: usize = 8;

/// The results, all contiguous. Ranks hold equal shares of the experts.
#[derive(Debug)]
pub struct DispatchLayout<'o> {
    /// `i32`, `[ranks]`: the tokens that name one of each rank's experts.
    pub per_rank: TensorMut<'o>,
    /// The same for each eight ranks.
    pub per_node: Option<TensorMut<'o>>,
    /// `i32`, `[experts]`: the slots that name each.
    pub per_expert: TensorMut<'o>,
    /// Bytes, `[T, ranks]`: 1 where a token goes, and 0 elsewhere.
    pub destinations: TensorMut<'o>,
}

impl DispatchLayout<'_> {
    /// `ids` is `[T, k]`.
    pub fn run(self, device: &Device, ids: Tensor<'_>) -> Result<()> {
        let ids = Argument::new("topk_idx", &ids, device, INDICES)?;
        let per_rank = Argument::new("per_rank", &self.per_rank.0, device, &[DType::I32])?;
        let per_expert = Argument::new("per_expert", &self.per_expert.0, device, &[DType::I32])?;
        let ([tokens, top_k], [ranks], [experts]) =
            (ids.dims(["tokens", "top_k"])?, per_rank.dims(["ranks"])?, per_expert.dims(["experts"])?);
        check_top_k(top_k)?;
        check_experts(experts, ranks.max(1))?;
        require!(experts.is_multiple_of(ranks), "`num_experts` is {experts}, but must be a multiple of {ranks} ranks");
        require!(tokens <= MAX_ROWS / top_k, "`topk_idx` has {tokens} tokens, but at most {} fit", MAX_ROWS / top_k);
        let (per_node, nodes) = (self.per_node.map(|per_node| per_node.0), ranks.div_ceil(NODE_RANKS));
        let per_node = Argument::optional("per_node", &per_node, device, &[DType::I32])?;
        let per_node = per_node.map(|per_node| per_node.shaped(&[nodes], "[nodes]")?.dense()).transpose()?;
        let destinations = Argument::new("destinations", &self.destinations.0, device, &[DType::U8])?;
        let destinations = destinations.shaped(&[tokens, ranks], "[tokens, ranks]")?.dense()?;
        let (ids, per_rank, per_expert) = (ids.dense()?, per_rank.dense()?, per_expert.dense()?);

        let Target::Cuda(cuda) = &device.0 else {
            // SAFETY: all were checked against views.
            unsafe { check_ids(&ids, experts) }?;
            // SAFETY: likewise.
            unsafe { count(&ids, [Some(per_rank), per_node, Some(per_expert)], &destinations, experts) };
            return Ok(());
        };
        let params = DispatchLayoutParams {
            ids: Array::from(&ids),
            per_rank: Array::from(&per_rank),
            per_node: per_node.as_ref().map(Array::from).unwrap_or_default(),
            per_expert: Array::from(&per_expert),
            destinations: Array::from(&destinations),
            tokens: tokens as u32,
            top_k: top_k as u32,
            ranks: ranks as u32,
            node_ranks: NODE_RANKS as u32,
            local_experts: (experts / ranks) as u32,
        };
        let blocks = (ranks + per_node.map_or(0, |_| nodes)) as u32;
        // SAFETY: likewise.
        unsafe { cuda.launch(LayoutKernel, Grid { blocks, smem_bytes: 4 * params.local_experts }, &params) }
    }
}

/// `outputs` has the counts for ranks, nodes and experts.
///
/// # Safety
/// All are valid host memory.
unsafe fn count(ids: &Matrix, outputs: [Option<Matrix>; 3], destinations: &Matrix, experts: usize) {
    let ranks = destinations.cols;
    let mut counts = [ranks, ranks.div_ceil(NODE_RANKS), experts].map(|len| vec![0; len]);
    let (mut goes, [per_rank, per_node, per_expert]) = (vec![0u8; ranks], &mut counts);
    for token in 0..ids.rows {
        goes.fill(0);
        // SAFETY: the caller's promise.
        let named = (0..ids.cols).filter_map(|slot| usize::try_from(unsafe { ids.index(token, slot) }).ok());
        for expert in named.filter(|&expert| expert < experts) {
            per_expert[expert] += 1;
            goes[expert / (experts / ranks)] = 1;
        }
        per_rank.iter_mut().zip(&goes).for_each(|(count, &goes)| *count += i32::from(goes));
        per_node
            .iter_mut()
            .zip(goes.chunks(NODE_RANKS))
            .for_each(|(count, goes)| *count += i32::from(goes.contains(&1)));
        // SAFETY: likewise.
        unsafe { destinations.at::<u8>(token, 0).copy_from(goes.as_ptr(), ranks) };
    }
    for (output, counts) in outputs.iter().zip(&counts) {
        // SAFETY: likewise.
        output.inspect(|output| unsafe { output.at::<i32>(0, 0).copy_from(counts.as_ptr(), counts.len()) });
    }
}

kernel! {
    LayoutKernel for DispatchLayoutParams => ("exchange/deep_ep/dispatch_layout.cu", "get_dispatch_layout", 1024),
    pdl: false
}

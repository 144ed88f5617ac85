//! The exchange between GPUs. Each phase is two kernels: a wait kernel of one block, and a worker that moves rows and
//! never waits. A large dispatch starts with two more. In a direct combine, the down GEMM is the send phase's worker.

mod order;
mod placement;

use self::placement::BLOCK_WARPS;
use crate::base::{Array, Matrix, Result, require};
use crate::exchange::layout::{Header, Operands, Step};
use crate::exchange::protocol::Phase;
use crate::numeric::{DType, dtype_code};
pub(crate) use crate::params::{ExchangeParams, LateParams};
use crate::runtime::{Cuda, Grid, kernel};

pub(crate) use self::order::StreamOrder;
pub(crate) use self::placement::Placement;

pub(super) const THREADS: u32 = 32 * BLOCK_WARPS;
/// What a worker needs of shared memory besides the pieces of rows.
const WORKER_BYTES: u32 = 3 << 10;

impl ExchangeParams {
    pub(crate) fn new(step: &Step, operands: &Operands) -> Self {
        let array = |matrix: Option<Matrix>| matrix.as_ref().map(Array::from).unwrap_or_default();
        Self {
            step: *step,
            rows: Array::from(&operands.rows),
            scales: array(operands.scales),
            ids: array(operands.ids),
            weights: array(operands.weights),
            counts: array(operands.counts),
            offsets: array(operands.offsets),
            biases: operands.biases.map(array),
            destinations: array(operands.destinations),
            carried: array(operands.carried),
            relay_counts: array(operands.relay_counts),
            slot_rows: array(operands.slot_rows),
            row_addresses: operands.row_addresses,
            relay_words: operands.relay_counts.map_or(0, |totals| (totals.rows * totals.cols) as u32),
            overlap: operands.overlap,
            records: operands.records,
            output: operands.output,
            row_count: operands.rows.rows as u32,
            row_bytes: operands.row_bytes() as u32,
            aligned: operands.rows.is_vector_aligned().into(),
            slot_count: operands.slot_rows.map_or(0, |rows| (rows.rows * rows.cols) as u32),
            by_rank: operands.by_rank.into(),
            ..Self::default()
        }
    }
}

kernel! {
    enum ExchangeKernel for ExchangeParams {
        /// These two place the slots of a large batch, before its wait kernel.
        Count => ("exchange/intranode/cuda/placement.cu", "count_parts", THREADS),
        Place => ("exchange/intranode/cuda/placement.cu", "place_parts", THREADS),
        WaitToSend => ("exchange/intranode/cuda/wait.cu", "wait_to_send", THREADS),
        WaitToReceive => ("exchange/intranode/cuda/wait.cu", "wait_to_receive", THREADS),
        Stage => ("exchange/intranode/cuda/dispatch.cu", "stage_tokens", THREADS),
        Pull => ("exchange/intranode/cuda/dispatch.cu", "pull_tokens", THREADS),
        Push => ("exchange/intranode/cuda/combine.cu", "push_partials", THREADS),
        /// A `Push` that first sums each token's rows.
        PushSums => ("exchange/intranode/cuda/combine.cu", "push_sums", THREADS),
        /// The two ends of a direct combine's send phase, between which another kernel writes the rows.
        Address => ("exchange/intranode/cuda/direct.cu", "address_rows", THREADS),
        Announce => ("exchange/intranode/cuda/direct.cu", "announce_rows", THREADS),
        Sum => ("exchange/intranode/cuda/combine.cu", "sum_partials", THREADS),
        /// A relay rank's `Sum`, which passes each partial sum on in place of adding them.
        Forward => ("exchange/intranode/cuda/combine.cu", "forward_partials", THREADS),
        /// A relay rank's `Sum`, which does not round.
        SumToFloats => ("exchange/intranode/cuda/combine.cu", "sum_to_floats", THREADS),
    }
    pdl: false,
}

// It has half the threads of the others, since it needs more registers.
kernel!(LateKernel for LateParams => ("exchange/intranode/cuda/late.cu", "late_rounds", THREADS / 2), pdl: false);

/// Queues the step's round and any later ones that turn out to have tokens.
///
/// # Safety
/// As for [`open`], with the operands of both phases.
pub(crate) unsafe fn run_late_rounds(cuda: &Cuda, step: &Step, sent: &Operands, received: &Operands) -> Result<()> {
    require!(sent.slot_rows.is_none(), "a layer's combine needs a bound on every rank's tokens");
    let params = LateParams { sent: ExchangeParams::new(step, sent), received: ExchangeParams::new(step, received) };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(LateKernel, Grid { blocks: 1, smem_bytes: 0 }, &params) }
}

/// Queues a phase's wait kernel.
///
/// # Safety
/// The windows, the step's tables and the operands are valid on this GPU until the stream has run the phase.
pub(crate) unsafe fn open(cuda: &Cuda, step: &Step, phase: Phase, operands: &Operands) -> Result<()> {
    let mut params = ExchangeParams::new(step, operands);
    let mut smem_bytes = 0;
    if phase == Phase::Send && step.starts_route() {
        let Header { tokens, top_k, .. } = step.header;
        let placement = Placement::new(&step.comm, tokens as usize * top_k as usize);
        params.placement_blocks = placement.most_parts.min(cuda.sms);
        params.placement_warps = tokens.div_ceil(32 / top_k).clamp(1, placement.most_warps);
        smem_bytes = params.placement_warps * placement.warp_bytes;
    }
    let wait_kernel = if phase == Phase::Send { ExchangeKernel::WaitToSend } else { ExchangeKernel::WaitToReceive };
    // SAFETY: the caller's promise.
    unsafe {
        if params.placement_blocks > 1 {
            for kernel in [ExchangeKernel::Count, ExchangeKernel::Place] {
                cuda.launch(kernel, Grid { blocks: params.placement_blocks, smem_bytes }, &params)?;
            }
        }
        cuda.launch(wait_kernel, Grid { blocks: 1, smem_bytes }, &params)
    }
}

/// Queues a phase's worker.
///
/// # Safety
/// As for [`open`], which came just before.
pub(crate) unsafe fn work(cuda: &Cuda, step: &Step, phase: Phase, operands: &Operands) -> Result<()> {
    let (kernel, tokens) = match (step.combines(), phase) {
        (_, Phase::Receive) if step.is_barrier() => (ExchangeKernel::Sum, 0),
        (false, Phase::Send) => (ExchangeKernel::Stage, step.header.tokens),
        (false, Phase::Receive) => (ExchangeKernel::Pull, step.most_tokens),
        (true, Phase::Send) if operands.slot_rows.is_some() => (ExchangeKernel::PushSums, step.most_tokens),
        (true, Phase::Send) => (ExchangeKernel::Push, step.most_tokens),
        (true, Phase::Receive) if operands.output.forwards != 0 => (ExchangeKernel::Forward, step.header.tokens),
        (true, Phase::Receive) if operands.rows.dtype == DType::F32 => {
            (ExchangeKernel::SumToFloats, step.header.tokens)
        }
        (true, Phase::Receive) => (ExchangeKernel::Sum, step.header.tokens),
    };
    let mut params = ExchangeParams::new(step, operands);
    if kernel == ExchangeKernel::SumToFloats {
        params.row_bytes /= 2;
    }
    let copies = matches!(kernel, ExchangeKernel::Stage | ExchangeKernel::Pull | ExchangeKernel::Push)
        && step.header.dtype == dtype_code(operands.rows.dtype);
    if copies && params.aligned != 0 && cuda.capabilities().has_tma {
        params.piece_bytes = piece_bytes(params.row_bytes, cuda.info().smem_per_block);
        params.cached_rows = (cuda.info().l2_bytes / u64::from(params.row_bytes)) as u32;
    }
    // Padding is written too, and can be most of a small batch.
    let padded = kernel == ExchangeKernel::Pull && step.tables.alignment > 1 && operands.output.leaves_gaps == 0;
    let blocks = if padded { cuda.sms } else { (step.share(tokens) as u32).clamp(1, cuda.sms) };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(kernel, Grid { blocks, smem_bytes: BLOCK_WARPS * params.piece_bytes }, &params) }
}

/// Queues a direct combine's whole send phase. `write` queues the kernels that store the rows.
///
/// # Safety
/// As for [`open`].
pub(crate) unsafe fn send_directly(
    cuda: &Cuda,
    step: &Step,
    operands: &Operands,
    write: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let params = ExchangeParams::new(step, operands);
    let blocks = params.slot_count.div_ceil(THREADS).clamp(1, cuda.sms);
    // SAFETY: the caller's promise.
    unsafe {
        open(cuda, step, Phase::Send, operands)?;
        cuda.launch(ExchangeKernel::Address, Grid { blocks, smem_bytes: 0 }, &params)?;
        write()?;
        cuda.launch(ExchangeKernel::Announce, Grid { blocks: 1, smem_bytes: 0 }, &params)
    }
}

/// Cuts a row into the fewest equal pieces of which each warp can hold one.
pub(super) fn piece_bytes(row_bytes: u32, smem_bytes: u32) -> u32 {
    let most = (smem_bytes - WORKER_BYTES) / BLOCK_WARPS / 128 * 128;
    row_bytes.div_ceil(row_bytes.div_ceil(most)).next_multiple_of(128)
}

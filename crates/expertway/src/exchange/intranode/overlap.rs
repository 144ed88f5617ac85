//! Launches the workers that move a layer's rows beside its GEMMs.

use expertway_jit::GpuInfo;

use super::cuda::{ExchangeParams, THREADS, open, piece_bytes};
use crate::base::Result;
use crate::exchange::layout::{Operands, Step};
use crate::exchange::protocol::Phase;
use crate::runtime::{Capabilities, Cuda, Entry, Grid, Kernel};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum OverlapKernel {
    PullSlots,
    PullRows,
    PushRows,
}

impl Kernel for OverlapKernel {
    type Params = ExchangeParams;

    const USES_PDL: bool = false;

    fn all(gpu: &GpuInfo) -> Vec<Self> {
        if Capabilities::of(gpu).has_tma { vec![Self::PullSlots, Self::PullRows, Self::PushRows] } else { Vec::new() }
    }

    fn threads(&self) -> u32 {
        // It holds a row's terms in registers.
        if *self == Self::PushRows { THREADS * 5 / 8 } else { THREADS }
    }

    /// Blocks come in pairs, so that the SMs which they leave can hold the GEMM's clusters.
    fn cluster(&self) -> u32 {
        if *self == Self::PullSlots { 1 } else { 2 }
    }

    fn entry(&self) -> Entry {
        let function = ["pull_slots", "pull_rows", "push_rows"][*self as usize];
        Entry::plain("exchange/intranode/cuda/overlap.cu", function)
    }
}

/// Queues the worker of a dispatch whose rows come late. It leaves the receive phase open, for [`pull_rows`].
///
/// # Safety
/// As for [`open`], which came just before.
pub(crate) unsafe fn pull_slots(cuda: &Cuda, step: &Step, operands: &Operands) -> Result<()> {
    let grid = Grid { blocks: cuda.sms, smem_bytes: 0 };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(OverlapKernel::PullSlots, grid, &ExchangeParams::new(step, operands)) }
}

/// Queues the worker that pulls a dispatch's rows and closes its receive phase. The GEMM that reads them comes next.
///
/// # Safety
/// As for [`open`]. The phase's slots have been pulled, and sorted into the operands' order.
pub(crate) unsafe fn pull_rows(cuda: &Cuda, step: &Step, operands: &Operands) -> Result<()> {
    let mut params = ExchangeParams::new(step, operands);
    params.piece_bytes = piece_bytes(params.row_bytes, cuda.info().smem_per_block);
    let blocks = if operands.overlap.words > 0 { operands.overlap.words } else { cuda.sms.max(2) / 2 * 2 };
    let grid = Grid { blocks, smem_bytes: THREADS / 32 * params.piece_bytes };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(OverlapKernel::PullRows, grid, &params) }
}

/// Queues a combine's whole send phase. `multiply` queues the GEMM that makes the rows, and leaves `blocks` SMs free.
///
/// # Safety
/// As for [`open`].
pub(crate) unsafe fn push_rows(
    cuda: &Cuda,
    (step, operands): (&Step, &Operands),
    blocks: u32,
    multiply: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let late = ExchangeParams::new(step, operands);
    let mut early = late;
    early.overlap.is_early = 1;
    // SAFETY: the caller's promise.
    unsafe {
        open(cuda, step, Phase::Send, operands)?;
        multiply()?;
        cuda.launch_beside(OverlapKernel::PushRows, Grid { blocks, smem_bytes: 0 }, &early)?;
        cuda.launch(OverlapKernel::PushRows, Grid { blocks: blocks.max(cuda.sms / 2 * 2), smem_bytes: 0 }, &late)
    }
}

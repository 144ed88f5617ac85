//! Waits for a GEMM that runs beside a low-latency combine, as in SGLang's single-batch overlap.
//!
//! That GEMM adds to a signal, with release ordering, whenever it has stored a tile of the signal's rows.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use crate::base::{Matrix, Result, Tensor, require};
use crate::exchange::fault::Cause;
use crate::exchange::group::ExpertGroup;
use crate::exchange::intranode::notifier::FailureNotifier;
use crate::exchange::layout::Fault;
use crate::exchange::waiter::Waiter;
use crate::numeric::DType;
use crate::params::SignalParams;
use crate::runtime::{Argument, Device, Grid, MAX_ROWS, Target, kernel};

/// The signals of a rank's experts.
#[derive(Clone, Copy, Debug)]
pub struct Signals<'a> {
    /// `i32`, `[local experts, blocks]`: one for each block of an expert's rows.
    pub values: Tensor<'a>,
    /// Each expert's rows, `i32`, and the rows of a block. With these, blocks that have no rows are not awaited.
    pub rows: Option<(Tensor<'a>, usize)>,
    /// What a signal reaches once all of its rows are stored.
    pub threshold: u32,
}

impl Signals<'_> {
    /// Waits, on the device, until they have all been given. At the group's timeout that ends the group.
    pub fn wait(&self, group: &ExpertGroup, device: &Device) -> Result<()> {
        let values = Argument::new("signals", &self.values, device, &[DType::I32])?;
        let ([experts, blocks], values) = (values.dims(["experts", "blocks"])?, values.dense()?);
        let (counts, block_rows) = (self.rows.map(|rows| rows.0), self.rows.map_or(1, |rows| rows.1));
        let counts = Argument::optional("counts", &counts, device, &[DType::I32])?;
        let counts = counts.map(|counts| counts.shaped(&[experts], "[experts]")?.dense()).transpose()?;
        require!(
            blocks.saturating_mul(experts.max(block_rows)) <= MAX_ROWS,
            "`signals` has {blocks} blocks of {block_rows} rows for {experts} experts, which is too many"
        );
        group.0.with_call(device, |call| {
            let Target::Cuda(cuda) = &device.0 else {
                // SAFETY: both were checked against views.
                let outcome = unsafe { on_cpu(&values, counts, block_rows, self.threshold, &call.group.notifier) };
                return outcome.or_else(|fault| call.group.notifier.raise(&fault));
            };
            let params = SignalParams {
                comm: call.group.node,
                signals: values.address as u64,
                counts: counts.map_or(0, |counts| counts.address as u64),
                experts: experts as u32,
                blocks: blocks as u32,
                block_rows: block_rows as u32,
                threshold: self.threshold,
            };
            // SAFETY: likewise, and closing the group waits for its kernels.
            unsafe { cuda.launch(SignalKernel, Grid { blocks: 1, smem_bytes: 0 }, &params) }
        })
    }
}

/// # Safety
/// Both matrices are valid host memory.
unsafe fn on_cpu(
    values: &Matrix,
    counts: Option<Matrix>,
    block_rows: usize,
    threshold: u32,
    notifier: &FailureNotifier,
) -> std::result::Result<(), Box<Fault>> {
    let (mut waiter, mut waited) = (Waiter::new(), Duration::ZERO);
    for expert in 0..values.rows {
        // SAFETY: the caller's promise.
        let rows = counts.map(|counts| unsafe { counts.index(0, expert) }.max(0) as usize);
        for block in 0..rows.map_or(values.cols, |rows| rows.div_ceil(block_rows).min(values.cols)) {
            // SAFETY: likewise.
            let signal = unsafe { AtomicU32::from_ptr(values.at(expert, block)) };
            while let seen = signal.load(Acquire)
                && seen < threshold
            {
                if waited >= notifier.status.timeout() {
                    let late = *Fault::new(Cause::Unsignalled, []);
                    return Err(Box::new(Fault { field: expert as u32, mine: threshold, theirs: seen, ..late }));
                }
                let longer = waiter.pause(waited).filter(|_| notifier.why_left().is_none());
                waited = longer.ok_or_else(|| Fault::new(Cause::Interrupted, []))?;
            }
        }
    }
    Ok(())
}

kernel!(SignalKernel for SignalParams => ("exchange/deep_ep/signals.cu", "wait_for_signals", 256), pdl: false);

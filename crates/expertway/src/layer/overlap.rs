//! GEMMs with an exchange beside them: one starts on the rows that have arrived, and another's rows leave as they are
//! finished.

use crate::base::{Matrix, Result, TensorMut};
use crate::exchange::{Combine, ExpertGroup, LateRows, RowProgress};
use crate::gemm::cuda::{Gemm, OverlapParams};
use crate::runtime::{Cuda, Device};

/// One SM in so many pulls rows, which can keep an NVLink busy.
const PULL_SHARE: u32 = 8;
/// To push a row takes an SM as long as to multiply it by this many 16-bit inputs, on an H200.
const PUSH_INPUTS: usize = 256;
/// More than a GEMM has on one SM.
const SM_WARPS: usize = 32;

/// The exchange's side of an overlap.
#[derive(Clone, Copy)]
pub(super) struct Overlap<'a> {
    pub group: &'a ExpertGroup,
    /// With the SMs that the exchange may use.
    pub exchange: &'a Device,
}

impl Overlap<'_> {
    /// The blocks that pull rows beside `gemm`, on an SM each. It is 0 if no exchange can run beside that.
    pub fn pullers(&self, cuda: &Cuda, gemm: &Gemm) -> u32 {
        let most = self.exchange.gpu().filter(|_| gemm.runs_beside_exchange()).map_or(0, |exchange| exchange.sms);
        (cuda.sms / PULL_SHARE).min(most).min(LateRows::MOST_BLOCKS) / 2 * 2
    }

    /// The same for those that push its rows: enough to keep up with it. FP8 inputs take half as long.
    pub fn pushers(&self, cuda: &Cuda, gemm: &Gemm) -> u32 {
        let inputs = gemm.desc.weights.inputs * gemm.desc.x.dtype.bytes() / 2;
        let wanted = (cuda.sms as usize * PUSH_INPUTS / (PUSH_INPUTS + inputs)) as u32;
        let most = self.exchange.gpu().filter(|_| self.pullers(cuda, gemm) > 0).map_or(0, |exchange| exchange.sms);
        wanted.max(2).min(most).min(cuda.sms / 4) / 2 * 2
    }

    /// Of the memory in which a GEMM tells the pushing blocks how far it has come.
    pub fn progress_bytes(cuda: &Cuda) -> usize {
        (1 + SM_WARPS * cuda.sms as usize) * size_of::<u32>()
    }

    /// Pulls the rows and queues `gemm`, which gathers them. If it can, it starts on those that have arrived.
    ///
    /// # Safety
    /// As for [`Gemm::launch`] and [`LateRows::pull`].
    pub unsafe fn pull(&self, cuda: &Cuda, gemm: Gemm, rows: LateRows, order: (u64, Matrix)) -> Result<()> {
        let pullers = self.pullers(cuda, &gemm);
        // SAFETY: the caller's promise.
        let multiply = |arrived| unsafe {
            if pullers == 0 {
                return gemm.launch(cuda);
            }
            // The second launch takes over the SMs that have pulled.
            let (most, both) = (cuda.sparing(pullers), OverlapParams { pullers, arrived, ..OverlapParams::default() });
            let rest = cuda.sparing(most.sms);
            Gemm { overlap: OverlapParams { later_blocks: gemm.blocks(&rest), ..both }, ..gemm }.launch(&most)?;
            Gemm { overlap: OverlapParams { first_block: gemm.blocks(&most), ..both }, ..gemm }.launch(&rest)
        };
        // SAFETY: the caller's promise.
        unsafe { rows.pull(self.group, self.exchange, order, pullers, multiply) }
    }

    /// Queues `gemm`, which has [`pushers`](Self::pushers), and the combine of its rows.
    ///
    /// # Safety
    /// As for [`Gemm::launch`] and [`Combine::run_behind`]. `progress` has [`Self::progress_bytes`].
    pub unsafe fn push(
        &self,
        cuda: &Cuda,
        gemm: Gemm,
        (combine, out): (&Combine<'_>, TensorMut<'_>),
        [token_of_row, progress]: [u64; 2],
    ) -> Result<()> {
        let pushers = self.pushers(cuda, &gemm);
        // The first word is the combine's own.
        let overlap = OverlapParams { reached: progress + size_of::<u32>() as u64, ..OverlapParams::default() };
        let (gemm, cuda) = (Gemm { overlap, ..gemm }, cuda.sparing(pushers));
        let words = 1 + gemm.math_warps(&cuda);
        let progress = RowProgress { progress, token_of_row, table: gemm.table, words, is_early: 0 };
        // SAFETY: the caller's promise.
        unsafe { combine.run_behind(self.group, self.exchange, out, (progress, pushers), || gemm.launch(&cuda)) }
    }
}

//! When an exchange can run beside a GEMM, and a dispatch whose rows arrive while the GEMM that reads them runs.

use std::mem::offset_of;

use super::group::ExpertGroup;
use super::intranode::overlap::pull_rows;
use super::layout::{CARRIED_BYTES, Control, Operands, RowProgress, Step, TokenLayout};
use super::route::ExchangeRoute;
use crate::base::{Error, Matrix, Result};
use crate::params::kMostPullers;
use crate::runtime::Device;

/// With less than this in a batch's slots, the further kernels cost about what they hide.
const LEAST_BYTES: usize = 16 << 20;

impl ExpertGroup {
    /// Whether a batch takes one round in a group of one node. With masking, a rank would hold its peers' buffers for as
    /// long as its experts run.
    pub(super) fn is_simple(&self, batch: usize, rows: TokenLayout) -> bool {
        let comm = &self.0.world;
        let is_plain = self.0.network.is_none() && comm.masks == 0 && comm.sized_in_bytes == 0;
        is_plain && rows.layout(comm).is_ok_and(|layout| batch <= layout.capacity as usize)
    }

    /// Whether batches of at most `batch` tokens are worth moving beside a layer's GEMMs, and can be. With no link to
    /// wait for, that would only take SMs from them. All ranks decide alike.
    pub(crate) fn allows_overlap(&self, batch: usize, top_k: usize, row_bytes: usize) -> bool {
        let back = TokenLayout::of_combine(row_bytes + CARRIED_BYTES, top_k.min(self.ranks()));
        let there = TokenLayout { row_bytes, rows: 1, slots: top_k, scales: 0 };
        let is_worthwhile = self.0.has_link && self.ranks() > 1 && batch * top_k * row_bytes >= LEAST_BYTES;
        is_worthwhile && self.is_simple(batch, there) && self.is_simple(batch, back)
    }

    /// The same for the largest batches that the group was made for, with 16-bit rows.
    #[doc(hidden)]
    pub fn may_overlap(&self) -> bool {
        self.allows_overlap(self.0.config.max_tokens, self.0.config.top_k, 2 * self.0.config.hidden)
    }
}

impl ExchangeRoute<'_> {
    pub(crate) fn allows_overlap(&self, group: &ExpertGroup, row_bytes: usize) -> bool {
        group.allows_overlap(self.most_tokens as usize, self.top_k(), row_bytes)
    }
}

/// The rows of a dispatch whose other results have been received. Until they are pulled, no other exchange may start.
pub struct LateRows {
    pub(super) step: Step,
    pub(super) operands: Operands,
}

impl LateRows {
    pub(crate) const MOST_BLOCKS: u32 = kMostPullers as u32;

    /// Queues the kernel that pulls them, in the order of each row's token and each slot's row. Unless `blocks` is 0, it
    /// has that many, and the next kernel may run beside it.
    ///
    /// `read` is given the address at which those blocks say how far they have come. It queues every kernel that looks
    /// there, since the group's next call resets it, and may come on another stream.
    ///
    /// # Safety
    /// The sort of the received ids fills both tables first. They and the dispatch's results are valid until the stream
    /// has run the kernel.
    pub(crate) unsafe fn pull(
        self,
        group: &ExpertGroup,
        device: &Device,
        (token_of_row, row_of_slot): (u64, Matrix),
        blocks: u32,
        read: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        let comm = &self.step.comm;
        let overlap = RowProgress { token_of_row, words: blocks, ..RowProgress::default() };
        let operands = Operands { overlap, slot_rows: Some(row_of_slot), ..self.operands };
        let cuda = device.gpu().ok_or_else(|| Error::Value("only a GPU pulls rows beside a GEMM".into()))?;
        let arrived = comm.windows[comm.rank as usize] + offset_of!(Control, arrived) as u64;
        // SAFETY: the caller's promise.
        group.0.with_call(device, |_| unsafe { pull_rows(cuda, &self.step, &operands) }.and_then(|()| read(arrived)))
    }
}

//! A dispatch whose rows arrive while the GEMM that reads them runs.

use super::group::ExpertGroup;
use super::intranode::overlap::pull_rows;
use super::layout::{Operands, RowProgress, Step};
use crate::base::{Error, Matrix, Result};
use crate::runtime::Device;

/// The rows of a dispatch whose other results have been received. Until they are pulled, no other exchange may start.
pub(crate) struct LateRows {
    pub(super) step: Step,
    pub(super) operands: Operands,
}

impl LateRows {
    /// Queues the kernel that pulls them, in the order of the sorted slots. The next kernel may run beside it.
    ///
    /// # Safety
    /// The sort of the received ids fills both tables first. They and the dispatch's results are valid until the stream
    /// has run the kernel.
    pub unsafe fn pull(
        self,
        group: &ExpertGroup,
        device: &Device,
        token_of_row: u64,
        row_of_slot: Matrix,
    ) -> Result<()> {
        let overlap = RowProgress { token_of_row, ..self.operands.overlap };
        let operands = Operands { overlap, slot_rows: Some(row_of_slot), ..self.operands };
        let cuda = device.gpu().ok_or_else(|| Error::Value("only a GPU pulls rows beside a GEMM".into()))?;
        // SAFETY: the caller's promise.
        group.0.with_call(device, |_| unsafe { pull_rows(cuda, &self.step, &operands) })
    }
}

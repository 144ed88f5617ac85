//! The copy of the rows that weights with reordered inputs need.

use crate::base::{Array, Matrix, Result, Scratch};
use crate::gemm::desc::GemmDesc;
use crate::groups::TileTable;
pub(crate) use crate::params::ReorderParams;
use crate::quant::packed::cuda::PackedParams;
use crate::runtime::{Cuda, Grid, kernel};

impl ReorderParams {
    /// If `desc` needs the copy, takes its memory and makes it the GEMM's rows.
    pub fn insert(desc: &mut GemmDesc, table: TileTable, scratch: &mut Scratch) -> Option<Self> {
        let (rows, GemmDesc { x, gather, weights, .. }) = (desc.rows(), *desc);
        weights.packing().filter(|packing| packing.reordered)?;
        let own_rows = scratch.take(4 * rows);
        desc.x = scratch.matrix(x.dtype, rows, x.cols);
        desc.gather = gather.map(|gather| Matrix { address: own_rows as usize, ..gather });
        Some(Self {
            x: Array::from(&x),
            out: Array::from(&desc.x),
            token_of_row: gather.map_or(0, |gather| gather.address as u64),
            own_rows,
            packed: PackedParams::from(&weights),
            table,
            rows: rows as u32,
            inputs: x.cols as u32,
        })
    }

    /// # Safety
    /// As for [`Gemm::launch`](crate::gemm::cuda::Gemm::launch).
    pub unsafe fn launch(&self, cuda: &Cuda) -> Result<()> {
        // With an odd number of blocks, the first rows of the tiles fall to different ones.
        let blocks = self.rows.min(8 * cuda.sms - 1) | 1;
        // SAFETY: the caller's promise.
        unsafe { cuda.launch(ReorderKernel, Grid { blocks, smem_bytes: 0 }, self) }
    }
}

kernel!(ReorderKernel for ReorderParams => ("gemm/cuda/common/reorder.cu", "reorder_inputs", 256));

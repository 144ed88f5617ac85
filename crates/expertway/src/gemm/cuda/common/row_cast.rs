//! The cast of a GEMM's rows to the type and order that its plan reads.

use super::operands::RowOrder;
use crate::base::{Array, Matrix, Result, Scales, Scratch};
use crate::gemm::desc::GemmDesc;
use crate::groups::UsedRows;
use crate::numeric::{BLOCK, DType};
use crate::params::RowCastParams;
use crate::runtime::{Cuda, Grid, kernel};

const THREADS: u32 = 256;
/// The inputs that a thread takes.
const THREAD_INPUTS: usize = 16;
const BLOCKS_PER_SM: u32 = 64;
/// Where most rows may be unused, blocks that find none must not come in several waves.
const RESIDENT_BLOCKS_PER_SM: u32 = 6;

kernel!(RowCastKernel for RowCastParams => ("gemm/cuda/common/row_cast.cu", "cast_used_rows", THREADS));

#[derive(Clone, Copy)]
pub(crate) struct RowCast {
    order: Option<RowOrder>,
    source: Matrix,
    data: Matrix,
    scales: Scales,
    used: Option<UsedRows>,
    starts_early: bool,
}

impl RowCast {
    /// If the rows of `desc` are not what its plan reads, takes memory for those and makes them the GEMM's rows. The plan
    /// reads FP8 in some `order`, or else `dtype`. FP8 rows that `desc` already has are in the natural order.
    pub fn insert(order: Option<RowOrder>, dtype: DType, desc: &mut GemmDesc, scratch: &mut Scratch) -> Option<Self> {
        let (source, given) = (desc.x, desc.x_scales);
        let (data, scales) = match (order, given) {
            (None, None) | (Some(RowOrder::Natural), Some(_)) => return None,
            (None, Some(scales)) => (scratch.matrix(dtype, source.rows, source.cols), scales),
            (Some(order), _) => fp8_rows(scratch, order, source.rows, source.cols, desc.gather.is_some()),
        };
        let scales = given.unwrap_or(scales);
        (desc.x, desc.x_scales) = (data, order.map(|_| scales));
        Some(Self { order, source, data, scales, used: None, starts_early: false })
    }

    /// The same cast of only the `used` rows.
    pub fn only(self, used: UsedRows) -> Self {
        Self { used: Some(used), ..self }
    }

    /// The same cast, at once with the kernel before it. That must have waited for the rows, and must leave them alone.
    pub fn early(self) -> Self {
        Self { starts_early: true, ..self }
    }

    /// # Safety
    /// The rows and the scratch must be memory of this GPU that stays valid until the stream has run the call.
    pub unsafe fn launch(&self, cuda: &Cuda) -> Result<()> {
        let Self { order, source, data, scales, used, starts_early } = self;
        let params = RowCastParams {
            x: Array::from(source),
            out: data.into(),
            scales: Some(*scales).into(),
            used: used.unwrap_or_default(),
            rows: source.rows as u32,
            inputs: source.cols as u32,
            interleaves: (*order == Some(RowOrder::Interleaved)).into(),
            starts_early: (*starts_early).into(),
        };
        let threads = source.rows * source.cols.next_multiple_of(BLOCK) / THREAD_INPUTS;
        let most_blocks = cuda.sms * if used.is_some() { RESIDENT_BLOCKS_PER_SM } else { BLOCKS_PER_SM };
        let blocks = threads.div_ceil(THREADS as usize).clamp(1, most_blocks as usize) as u32;
        // SAFETY: the caller's promise.
        unsafe { cuda.launch(RowCastKernel, Grid { blocks, smem_bytes: 0 }, &params) }
    }
}

/// Room for E4M3 rows and their scales. The scales are row-major if the rows are `gathered`, and otherwise column-major,
/// which is the order in which the GEMM reads them.
pub(crate) fn fp8_rows(
    scratch: &mut Scratch,
    order: RowOrder,
    rows: usize,
    cols: usize,
    gathered: bool,
) -> (Matrix, Scales) {
    let (data, blocks) = (scratch.matrix(DType::F8E4M3, rows, order.padded(cols)), cols.div_ceil(BLOCK));
    let strides = if gathered { [0, blocks, 1] } else { [0, 1, rows] };
    (data, Scales { address: scratch.matrix(DType::F32, rows, blocks).address, block_lines: 1, strides })
}

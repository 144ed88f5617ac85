//! The cast of a GEMM's rows to the FP8 that its plan reads.

use expertway_jit::Source;

use super::operands::RowOrder;
use crate::base::{Array, Matrix, Result, Scales, Scratch};
use crate::gemm::desc::GemmDesc;
use crate::numeric::{BLOCK, DType};
use crate::params::InterleaveParams;
use crate::quant::cast;
use crate::runtime::{Cuda, Grid, Kernel, kernel};

const THREADS: u32 = 256;
/// The inputs that a thread of the interleaving kernel takes.
const THREAD_INPUTS: usize = 16;
const BLOCKS_PER_SM: u32 = 64;

kernel!(InterleaveKernel for InterleaveParams => ("gemm/cuda/common/interleave.cu", "interleave_rows", THREADS));

#[derive(Clone, Copy)]
pub(crate) struct RowCast {
    order: RowOrder,
    source: Matrix,
    data: Matrix,
    scales: Scales,
}

impl RowCast {
    /// If the plan of `desc` reads FP8 rows in some `order`, and those are not what `desc` has, takes memory for them and
    /// makes them the GEMM's rows. FP8 rows that `desc` already has are in the natural order.
    pub fn insert(order: Option<RowOrder>, desc: &mut GemmDesc, scratch: &mut Scratch) -> Option<Self> {
        let (source, order) = (desc.x, order.filter(|&order| desc.x_scales.is_none() || order != RowOrder::Natural)?);
        let (data, scales) = fp8_rows(scratch, order, source.rows, source.cols, desc.gather.is_some());
        let scales = desc.x_scales.unwrap_or(scales);
        (desc.x, desc.x_scales) = (data, Some(scales));
        Some(Self { order, source, data, scales })
    }

    pub fn source(&self) -> Source {
        match self.order {
            RowOrder::Natural => cast::cuda::source(self.source.dtype),
            RowOrder::Interleaved => InterleaveKernel.source(),
        }
    }

    /// # Safety
    /// The rows and the scratch must be memory of this GPU that stays valid until the stream has run the call.
    pub unsafe fn launch(&self, cuda: &Cuda) -> Result<()> {
        let Self { order, source, data, scales } = self;
        if *order == RowOrder::Natural {
            // SAFETY: the caller's promise.
            return unsafe { cast::cuda::cast_rows(cuda, source, data, scales) };
        }
        let (rows, inputs) = (source.rows as u32, source.cols as u32);
        let params =
            InterleaveParams { x: Array::from(source), out: data.into(), scales: Some(*scales).into(), rows, inputs };
        let threads = source.rows * source.cols.next_multiple_of(BLOCK) / THREAD_INPUTS;
        let blocks = threads.div_ceil(THREADS as usize).clamp(1, (BLOCKS_PER_SM * cuda.sms) as usize) as u32;
        // SAFETY: the caller's promise.
        unsafe { cuda.launch(InterleaveKernel, Grid { blocks, smem_bytes: 0 }, &params) }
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

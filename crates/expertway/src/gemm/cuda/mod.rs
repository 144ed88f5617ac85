//! The grouped matrix product on a GPU.

mod gate;
mod kernel;
mod plan;
mod schedule;

use expertway_jit::{GpuInfo, Source, TensorMap, TensorMapSpec};

pub(crate) use self::{
    gate::GateParams,
    kernel::GemmKernel,
    plan::Plan,
    schedule::{BandTable, ScheduleKernel, from_counts},
};
use self::{
    kernel::{GemmParams, Schedule},
    plan::{STEP_INPUTS, TILE_OUTPUTS},
};
use super::{Product, Projection};
use crate::{
    cuda::{Cuda, Grid, Scratch, kernel::Kernel, params::Array},
    device::Backend,
    error::{Result, require},
    operand::{Matrix, Weights},
    tensor::DType,
};

/// One launch of the grouped GEMM.
pub(crate) struct Gemm<'a> {
    pub plan: Plan,
    pub table: BandTable,
    pub projection: &'a Projection,
    pub x: &'a Matrix,
    /// For a projection with an activation, the address of each output row's row of `x`.
    pub token_of_row: u64,
    pub out: &'a Matrix,
}

impl Gemm<'_> {
    pub fn kernel(&self) -> GemmKernel {
        GemmKernel::new(self.plan, self.projection, self.out.dtype)
    }

    /// # Safety
    /// The operands must be memory of this GPU that stays valid until the stream has run the call, and the table and
    /// `token_of_row` must be filled by then.
    pub unsafe fn launch(&self, cuda: &Cuda) -> Result<()> {
        let Self { plan, table, projection, x, token_of_row, out } = *self;
        let (kernel, weights) = (self.kernel(), &projection.weights);
        let feature_tiles = (weights.outputs as u32).div_ceil(plan.output_span());
        let most_tiles = u64::from(table.entries) * u64::from(feature_tiles);
        require!(
            most_tiles < 1 << 31,
            "`x` makes {} rows of {} outputs, which is more than 2^31 tiles; split it",
            out.rows,
            weights.outputs
        );
        let mut params = GemmParams {
            weights: weights.address as u64,
            weight_stride: weights.stride as u64,
            group_stride: weights.group_stride as u64,
            x: x.address as u64,
            token_of_row,
            bias: projection.bias.as_ref().map(Array::from).unwrap_or_default(),
            out: out.into(),
            schedule: Schedule { table, rows: out.rows as u32, feature_tiles },
            gate: projection.activation.unwrap_or_default().into(),
            x_row_bytes: (x.row_stride * x.dtype.bytes()) as u32,
            inputs: weights.inputs as u32,
            outputs: weights.outputs as u32,
            width: projection.width() as u32,
            out_aligned: out.is_vector_aligned().into(),
            ..GemmParams::default()
        };
        if plan.backend == Backend::Hopper {
            params.weights_map = weights_map(cuda, weights)?;
            if !projection.gathers() {
                params.rows_map = rows_map(cuda, x, plan.box_rows)?;
            }
        }
        let blocks = plan.resident_blocks(cuda.info(), cuda.sms).min(most_tiles as u32 * plan.cluster_blocks());
        // SAFETY: the caller's promise.
        unsafe { cuda.launch(kernel, Grid { blocks, smem_bytes: plan.smem_bytes() }, &params) }
    }
}

fn weights_map(cuda: &Cuda, weights: &Weights) -> Result<TensorMap> {
    let Weights { inputs, outputs, groups, .. } = *weights;
    let dims = if weights.transposed { [outputs, inputs, groups] } else { [inputs, outputs, groups] };
    Ok(cuda.gpu().tensor_map(&TensorMapSpec {
        address: weights.address as u64,
        element_bytes: weights.dtype.bytes() as u32,
        dims: dims.map(|size| size as u64),
        stride_bytes: [weights.stride, weights.group_stride].map(|stride| (stride * weights.dtype.bytes()) as u64),
        box_dims: [STEP_INPUTS, TILE_OUTPUTS / 2, 1],
    })?)
}

fn rows_map(cuda: &Cuda, x: &Matrix, box_rows: u32) -> Result<TensorMap> {
    let row_bytes = (x.row_stride * x.dtype.bytes()) as u64;
    Ok(cuda.gpu().tensor_map(&TensorMapSpec {
        address: x.address as u64,
        element_bytes: x.dtype.bytes() as u32,
        dims: [x.cols as u64, x.rows as u64, 1],
        stride_bytes: [row_bytes, row_bytes * x.rows as u64],
        box_dims: [STEP_INPUTS, box_rows, 1],
    })?)
}

/// The kernels that `projection` needs at any number of rows.
pub(crate) fn projection_sources(gpu: &GpuInfo, projection: &Projection, out_dtype: DType) -> [Source; 2] {
    Plan::candidates(gpu).map(|plan| GemmKernel::new(plan, projection, out_dtype).source())
}

pub(super) fn warm_up(cuda: &Cuda, product: &Product) -> Result<()> {
    let for_dtype = |dtype| projection_sources(cuda.info(), &product.projection, dtype);
    let mut sources = [product.x.dtype, DType::F32].map(for_dtype).concat();
    sources.extend(product.counts.map(|_| ScheduleKernel.source()));
    cuda.load(&sources)
}

fn lay_out(cuda: &Cuda, product: &Product, scratch: &mut Scratch) -> (Plan, BandTable) {
    let (rows, groups) = (product.x.rows, product.projection.weights.groups);
    let plan = Plan::choose(cuda.info(), cuda.sms, rows, groups);
    let table = match product.counts {
        Some(_) => BandTable::reserve(scratch, plan.row_span(), rows, groups),
        None => BandTable::dense(plan.row_span(), rows),
    };
    (plan, table)
}

pub(super) fn scratch_bytes(cuda: &Cuda, product: &Product) -> usize {
    Scratch::measure(|scratch| lay_out(cuda, product, scratch))
}

/// # Safety
/// The operands, and [`scratch_bytes`] at `scratch`, must be memory of this GPU that stays valid until the stream has
/// run the call.
pub(super) unsafe fn run(cuda: &Cuda, product: &Product, out: &Matrix, scratch: usize) -> Result<()> {
    if out.rows == 0 {
        return Ok(());
    }
    let (plan, table) = lay_out(cuda, product, &mut Scratch::at(scratch));
    // SAFETY: the caller's promise. The table is filled first, on the same stream.
    unsafe {
        if let Some(counts) = &product.counts {
            from_counts(cuda, counts, out.rows, table, Some(out))?;
        }
        Gemm { plan, table, projection: &product.projection, x: &product.x, token_of_row: 0, out }.launch(cuda)
    }
}

//! Turns a GEMM into a launch of the GEMM.

use expertway_jit::{Source, TensorMap, TensorMapSpec};

use super::{
    GemmKernel, Plan, ReorderKernel, ReorderParams, SmallM, TileTable,
    kernel::{Epilogue, GemmParams, Schedule, Slots},
    plan::{LINE_BYTES, TILE_N},
};
use crate::{
    base::{
        error::{Result, require},
        matrix::{Array, Matrix},
    },
    gemm::{GemmDesc, Projection},
    numeric::dtype::DType,
    quant::{packed::layout::STRIP_OUTPUTS, weights::Weights},
    runtime::{
        cuda::{Cuda, Grid},
        device::Backend,
        kernel::Kernel,
    },
};

/// One launch of the grouped GEMM.
#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    pub plan: Plan,
    pub table: TileTable,
    /// Makes the GEMM's rows, if there is one.
    pub reorder: Option<ReorderParams>,
    /// Its counts are not read: the table stands for them.
    pub desc: GemmDesc,
    pub out: Matrix,
    /// What 16-bit values are rounded to.
    pub dtype: DType,
    /// Whether it follows another GEMM with the same table. That and the weights are then written before it starts.
    pub second: bool,
    /// Stand for the table and the gather, if there are any.
    pub slots: Slots,
    /// Unless 0, `u64[rows]`: where each result row goes in place of `out`, or 0. For Hopper's staged plans only.
    pub row_addresses: u64,
}

impl Gemm {
    pub fn new(plan: Plan, table: TileTable, desc: GemmDesc, (out, dtype): (Matrix, DType)) -> Self {
        Self { plan, table, reorder: None, desc, out, dtype, second: false, slots: Slots::default(), row_addresses: 0 }
    }

    pub fn kernel(&self) -> GemmKernel {
        GemmKernel::new(self.plan, &self.desc, self.out.dtype, self.dtype)
    }

    pub fn sources(&self) -> impl Iterator<Item = Source> + use<> {
        [self.kernel().source()].into_iter().chain(self.reorder.map(|_| ReorderKernel.source()))
    }

    /// # Safety
    /// The operands must be memory of this GPU that stays valid until the stream has run the call, and the table and
    /// the gather must be filled by then.
    pub unsafe fn launch(&self, cuda: &Cuda) -> Result<()> {
        let mut params = self.params();
        if self.plan.small_m {
            let (splits, outputs) = SmallM::of(&self.desc.projection, self.dtype, self.out.rows).split(cuda.info());
            (params.splits, params.schedule.n_tiles) = (splits, params.n.div_ceil(outputs));
        } else if self.plan.backend == Backend::Hopper {
            params.weights_map = weights_map(cuda, &self.desc.projection.weights)?;
            if self.desc.gather.is_none() {
                params.rows_map = rows_map(cuda, &self.desc.x, self.plan.box_rows)?;
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.reorder.map_or(Ok(()), |reorder| reorder.launch(cuda))?;
            launch(cuda, self.kernel(), &params)
        }
    }

    /// All but the tensor maps.
    pub(super) fn params(&self) -> GemmParams {
        let Self { plan, table, desc: GemmDesc { x, projection, .. }, out, dtype, .. } = self;
        let (desc, weights) = (&self.desc, &projection.weights);
        let n_tiles = (weights.outputs as u32).div_ceil(plan.cluster_n());
        GemmParams {
            weights: weights.address as u64,
            weight_stride: (weights.stride * weights.dtype.bytes()) as u64,
            group_stride: (weights.group_stride * weights.dtype.bytes()) as u64,
            x: x.address as u64,
            token_of_row: desc.gather.map_or(0, |gather| gather.address as u64),
            row_addresses: self.row_addresses,
            weight_scales: weights.scales().into(),
            row_scales: desc.x_scales.into(),
            out_scales: desc.cast.map(|(scales, _)| scales).into(),
            packed: weights.into(),
            bias: projection.bias.as_ref().map(Array::from).unwrap_or_default(),
            pre_activation: projection
                .activation
                .map_or(Some(out), |_| desc.pre_activation.as_ref())
                .map(Array::from)
                .unwrap_or_default(),
            out: out.into(),
            schedule: Schedule {
                table: *table,
                tile_counter: table.tile_counter(self.second),
                rows: out.rows as u32,
                n_tiles,
                dense_groups: 1,
            },
            gate: projection.activation.unwrap_or_default().into(),
            rule: desc.cast.map(|(_, rule)| rule).unwrap_or_default(),
            x_row_bytes: (x.row_stride * x.dtype.bytes()) as u32,
            k: weights.inputs as u32,
            n: weights.outputs as u32,
            width: projection.width() as u32,
            out_aligned: out.is_vector_aligned().into(),
            activates: projection.activation.is_some().into(),
            coarse_scales: has_coarse_scales(projection).into(),
            rounds_to_bf16: (*dtype == DType::BF16).into(),
            slots: self.slots,
            epilogue: Epilogue::of(desc, out.dtype) as u32,
            starts_early: self.second.into(),
            ..GemmParams::default()
        }
    }
}

/// Whether every block of a tile lies under one row of scales.
fn has_coarse_scales(projection: &Projection) -> bool {
    let (weights, is_whole) = (&projection.weights, |lines: usize| lines.is_multiple_of(TILE_N as usize / 2));
    let starts_whole = projection.interleaved || !projection.is_gated() || is_whole(projection.width());
    weights.scales().is_some_and(|scales| scales.strides[1] == 0 || (is_whole(scales.block_lines) && starts_whole))
}

/// # Safety
/// As for [`Gemm::launch`].
pub(super) unsafe fn launch(cuda: &Cuda, kernel: GemmKernel, params: &GemmParams) -> Result<()> {
    let (plan, Schedule { table, rows, n_tiles, dense_groups, .. }) = (kernel.plan, params.schedule);
    let row_tiles = match params.slots.count {
        0 => u64::from(table.entries) * u64::from(table.tile_rows / plan.cluster_m()),
        slots => slots.into(),
    };
    let most_tiles = row_tiles * u64::from(n_tiles) * u64::from(dense_groups);
    require!(
        most_tiles < 1 << 31,
        "the result has {rows} rows of {} outputs, which is more than 2^31 tiles; split it",
        params.n
    );
    let most_blocks = most_tiles as u32 * plan.cluster_blocks();
    let blocks = if plan.small_m { most_blocks } else { plan.resident_blocks(cuda.info(), cuda.sms).min(most_blocks) };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(kernel, Grid { blocks, smem_bytes: plan.smem_bytes() }, params) }
}

/// Boxes of `box_lines` lines.
pub(super) fn tensor_map(
    cuda: &Cuda,
    (address, dtype): (usize, DType),
    dims: [usize; 3],
    strides: [usize; 2],
    box_lines: u32,
) -> Result<TensorMap> {
    Ok(cuda.gpu().tensor_map(&TensorMapSpec {
        address: address as u64,
        element_bytes: dtype.bytes() as u32,
        dims: dims.map(|size| size as u64),
        stride_bytes: strides.map(|stride| (stride * dtype.bytes()) as u64),
        box_dims: [LINE_BYTES / dtype.bytes() as u32, box_lines, 1],
        swizzled: true,
    })?)
}

pub(super) fn weights_map(cuda: &Cuda, weights: &Weights) -> Result<TensorMap> {
    let Weights { address, dtype, inputs, outputs, groups, stride, group_stride, .. } = *weights;
    if let Some(layout) = weights.packing().map(|packing| packing.layout()) {
        // A box holds one step of eight strips.
        let (strip_bytes, strips) = (STRIP_OUTPUTS * layout.line_bytes, layout.padded_outputs / STRIP_OUTPUTS);
        return Ok(cuda.gpu().tensor_map(&TensorMapSpec {
            address: address as u64,
            element_bytes: 4,
            dims: [layout.steps * strip_bytes / 4, strips, groups].map(|size| size as u64),
            stride_bytes: [layout.steps * strip_bytes, group_stride].map(|stride| stride as u64),
            box_dims: [strip_bytes as u32 / 4, TILE_N / 2 / STRIP_OUTPUTS as u32, 1],
            swizzled: false,
        })?);
    }
    let dims = if weights.transposed { [outputs, inputs, groups] } else { [inputs, outputs, groups] };
    tensor_map(cuda, (address, dtype), dims, [stride, group_stride], TILE_N / 2)
}

pub(super) fn rows_map(cuda: &Cuda, x: &Matrix, box_rows: u32) -> Result<TensorMap> {
    tensor_map(cuda, (x.address, x.dtype), [x.cols, x.rows, 1], [x.row_stride, x.row_stride * x.rows], box_rows)
}

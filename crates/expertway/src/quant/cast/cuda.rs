//! The casts on a GPU.

use expertway_jit::GpuInfo;

use super::desc::{Casting, TILE};
use super::format::Format;
use super::operands::{Orientation, Stack};
use crate::base::{Matrix, Result, Scratch, VECTOR_BYTES};
use crate::groups::{ScheduleKernel, TileTable, from_counts};
use crate::numeric::{DType, SmallFloat, dtype_code};
use crate::params::{CastParams, CodedMatrices, Matrices, RestoreParams};
use crate::runtime::{Cuda, Entry, FLOATS, Grid, Kernel, kernel};

const THREADS: u32 = 256;
/// A block takes one tile, unless it has to find or to raise the whole tensor's magnitude. Then there are this many.
const LOOPING_BLOCKS_PER_SM: u32 = 8;
const RESTORE_BLOCKS_PER_SM: u32 = 64;
/// A gather reads each row of `x` several times, so it goes by slabs of columns that stay in L2 meanwhile.
const SLAB_BYTES: usize = 8 << 20;

impl Matrices {
    fn new(stack: &Stack, alignment: usize) -> Self {
        let Matrix { address, dtype, row_stride, .. } = stack.first;
        let places = [address, stack.stride * dtype.bytes(), row_stride * dtype.bytes()];
        let [data, matrix_bytes, row_bytes] = places.map(|bytes| bytes as u64);
        Self { data, matrix_bytes, row_bytes, aligned: places.iter().all(|n| n.is_multiple_of(alignment)).into() }
    }
}

impl CodedMatrices {
    fn new(copy: &Orientation, element: SmallFloat) -> Self {
        Self {
            // Eight codes take as many bytes as one has bits.
            codes: Matrices::new(&copy.data, element.bits as usize),
            scales: copy.scales.address as u64,
            scale_strides: copy.scales.strides.map(|stride| stride as u64),
            tensor_scale: copy.tensor_scale.unwrap_or(0) as u64,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CastKernel(DType);

impl Kernel for CastKernel {
    type Params = CastParams;

    fn all(_: &GpuInfo) -> Vec<Self> {
        FLOATS.iter().copied().map(Self).collect()
    }

    fn threads(&self) -> u32 {
        THREADS
    }

    fn least_blocks(&self) -> u32 {
        if self.0 == DType::F32 { 2 } else { 4 }
    }

    fn entry(&self) -> Entry {
        let Self(dtype) = self;
        Entry {
            name: format!("expertway_cast_tiles_{dtype:?}").to_lowercase(),
            file: "quant/cast/cast.cu",
            config: String::new(),
            function: format!("cast_tiles<DType::k{dtype:?}>"),
        }
    }
}

kernel!(RestoreKernel for RestoreParams => ("quant/cast/cast.cu", "restore_values", THREADS));

pub(super) fn warm_up(cuda: &Cuda, casting: &Casting) -> Result<()> {
    let schedule = casting.counts.map(|_| ScheduleKernel.source());
    cuda.load(&schedule.into_iter().chain([CastKernel(casting.x.first.dtype).source()]).collect::<Vec<_>>())
}

/// The table of row tiles, and the addresses of each block's greatest magnitude and of the multiplier that it tried.
fn lay_out(cuda: &Cuda, casting: &Casting, scratch: &mut Scratch) -> (TileTable, [u64; 2]) {
    let table = match casting.counts {
        Some(counts) => TileTable::reserve(scratch, TILE as u32, casting.rows, counts.cols),
        None => TileTable::dense(TILE as u32, casting.rows),
    };
    let blocks = (cuda.info().sms * LOOPING_BLOCKS_PER_SM) as usize;
    let needed = [casting.measures(), casting.history.is_some()];
    (table, needed.map(|needed| if needed { scratch.take(blocks * size_of::<f32>()) } else { 0 }))
}

pub(super) fn scratch_bytes(cuda: &Cuda, casting: &Casting) -> usize {
    Scratch::measure(|scratch| lay_out(cuda, casting, scratch))
}

/// All but the scratch memory of a cast that measures.
pub(super) fn params(casting: &Casting, table: TileTable) -> CastParams {
    let Casting { x, rows, element, .. } = *casting;
    let column_tiles = x.first.cols.div_ceil(TILE);
    let slabs = casting.gather.map_or(1, |_| {
        let tiles_in_l2 = SLAB_BYTES / (x.first.rows * TILE * x.first.dtype.bytes()).max(1);
        column_tiles.div_ceil(tiles_in_l2.max(1)).max(1)
    });
    let slab_tiles = column_tiles.div_ceil(slabs);
    let tiles = (slabs * slab_tiles * table.entries as usize * x.count) as u32;
    CastParams {
        x: Matrices::new(&x, VECTOR_BYTES),
        copies: casting.copies.map(|copy| copy.map(|copy| CodedMatrices::new(&copy, element)).unwrap_or_default()),
        gather: casting.gather.map_or(0, |gather| gather.address as u64),
        table,
        partial_magnitudes: 0,
        tried_multipliers: 0,
        history: casting.history.unwrap_or_default(),
        delayed_multiplier: casting.multiplier.unwrap_or(0) as u64,
        delayed_magnitude: casting.amax.unwrap_or(0) as u64,
        rule: casting.rule,
        element,
        inverse_of_largest: 1.0 / element.largest,
        blocking: casting.blocking as u32,
        measuring: 0,
        source_rows: x.first.rows as u32,
        rows: rows as u32,
        columns: x.first.cols as u32,
        slabs: slabs as u32,
        slab_tiles: slab_tiles as u32,
        tiles,
    }
}

/// # Safety
/// The operands and `scratch` must be memory of this GPU that stays valid until the stream has run the call.
pub(super) unsafe fn run(cuda: &Cuda, casting: &Casting, scratch: usize) -> Result<()> {
    let Casting { x, rows, .. } = *casting;
    let (table, [partial_magnitudes, tried_multipliers]) = lay_out(cuda, casting, &mut Scratch::at(scratch));
    let params @ CastParams { tiles, .. } =
        CastParams { partial_magnitudes, tried_multipliers, ..params(casting, table) };
    // Even an empty tensor gets its one scale.
    let loops = casting.measures() || casting.multiplier.is_some();
    let blocks = if loops { tiles.clamp(1, cuda.sms * LOOPING_BLOCKS_PER_SM) } else { tiles };
    if blocks == 0 {
        return Ok(());
    }
    let (kernel, grid) = (CastKernel(x.first.dtype), Grid { blocks, smem_bytes: 0 });
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(counts) = casting.counts.filter(|_| tiles > 0) {
            from_counts(cuda, &counts, rows, table, None)?;
        }
        if casting.measures() {
            cuda.launch(kernel, grid, &CastParams { measuring: 1, ..params })?;
        }
        cuda.launch(kernel, grid, &params)
    }
}

/// # Safety
/// The operands must be memory of this GPU, not empty, that stays valid until the stream has run the call.
pub(super) unsafe fn restore(cuda: &Cuda, copy: &Orientation, format: Format, out: &Stack) -> Result<()> {
    let params = RestoreParams {
        copy: CodedMatrices::new(copy, format.element()),
        out: Matrices::new(out, VECTOR_BYTES),
        element: format.element(),
        blocking: format.blocking() as u32,
        dtype: dtype_code(out.first.dtype),
        matrices: out.count as u32,
        rows: out.first.rows as u32,
        columns: out.first.cols as u32,
        block_rows: copy.scales.block_lines as u32,
    };
    let pieces = out.count * out.first.rows * out.first.cols.div_ceil(8);
    let blocks = pieces.div_ceil(THREADS as usize).min((cuda.sms * RESTORE_BLOCKS_PER_SM) as usize) as u32;
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(RestoreKernel, Grid { blocks, smem_bytes: 0 }, &params) }
}

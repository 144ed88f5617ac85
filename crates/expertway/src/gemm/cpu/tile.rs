//! One tile of a GEMM: stage its rows, add up their products in FP32, activate, round and store.

use std::{iter::repeat, marker::PhantomData, ops::Range, slice};

use super::block::{Block, COL_STEP, WORD_STEP};
use super::decode::{Decoder, Lines};
use super::isa::enter;
use super::many_rows::{Ahead, MicroKernel};
use super::tasks::Rows;
use super::{few_rows, many_rows};
use crate::base::Matrix;
use crate::gemm::desc::{Gating, LowRank, Projection};
use crate::quant::packed::layout::MIN_GROUP_SIZE;

/// The most rows in a tile: a multiple of every row step.
pub(super) const TILE_ROWS: usize = 192;
/// The most outputs in a tile of many rows.
pub(super) const MANY_ROWS_OUTPUTS: usize = 512;
/// The most outputs in a tile of few rows, which reads transposed weights in runs of that length.
pub(super) const FEW_ROWS_OUTPUTS: usize = 2048;

pub(super) const STAGED_WORDS: usize = TILE_ROWS * many_rows::ROW_STRIDE;
pub(super) const SUM_WORDS: usize = TILE_ROWS * (MANY_ROWS_OUTPUTS + WORD_STEP);

/// Some columns of the results of some of one group's rows.
pub(super) struct Tile<'a> {
    pub x: &'a Rows<'a>,
    pub projection: &'a Projection,
    pub out: &'a Matrix,
    pub group: usize,
    /// The input that the weights store at each position, unless they are in order.
    pub order: &'a [u32],
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    /// Whether it takes the loops for few rows, which add in another order.
    pub few: bool,
}

/// The inner loops for one way of storing weights.
///
/// The unsafe functions have the contract of [`Block`], and need a `panel` of [`many_rows::PANEL_WORDS`].
pub(super) trait Loops {
    type Decoder: Decoder;
    type MicroKernel: MicroKernel<Self::Decoder>;

    fn new(tile: &Tile<'_>) -> Self;
    /// Follows each staging of few rows.
    unsafe fn prepare_few(&self, _block: &Block, _panel: *mut f32) {}
    unsafe fn multiply_few(&self, block: &Block, panel: *mut f32);
    /// Also fetches the start of the `next` block.
    unsafe fn multiply_many(&self, block: &Block, panel: *mut f32, next: Option<&Block>);
}

/// The loops for weights that lie in [`Lines`].
pub(super) struct LineLoops<D, P>(PhantomData<(D, P)>);

impl<D: Decoder, P: MicroKernel<D>> Loops for LineLoops<D, P> {
    type Decoder = D;
    type MicroKernel = P;

    fn new(_tile: &Tile<'_>) -> Self {
        Self(PhantomData)
    }

    unsafe fn multiply_few(&self, block: &Block, _panel: *mut f32) {
        // SAFETY: by the trait's contract.
        unsafe { few_rows::multiply::<D>(block) }
    }

    unsafe fn multiply_many(&self, block: &Block, panel: *mut f32, next: Option<&Block>) {
        let after = next.map_or(Ahead::NOTHING, |next| Ahead::panel::<D>(next, 0));
        // SAFETY: by the trait's contract.
        unsafe { many_rows::multiply::<D, P>(block, panel, after) }
    }
}

/// A thread's working memory, about 640 KiB.
#[repr(C, align(64))]
pub(super) struct Buffers {
    pub staged: [f32; STAGED_WORDS],
    pub sums: [f32; SUM_WORDS],
    pub panel: [f32; many_rows::PANEL_WORDS],
    activated: [f32; FEW_ROWS_OUTPUTS],
}

/// The runs of a weight's outputs that a tile needs, and where their sums lie in a row of the buffer.
struct Runs {
    /// The first output and the first sum of each run.
    starts: [(usize, usize); 2],
    count: usize,
    len: usize,
    sums_stride: usize,
}

impl Runs {
    fn new(&Tile { projection, ref cols, .. }: &Tile<'_>) -> Self {
        let (first, len, count) = match projection.gating() {
            Gating::None => (cols.start, cols.len(), 1),
            Gating::Halves => (cols.start, cols.len(), 2),
            Gating::Interleaved => (2 * cols.start, 2 * cols.len(), 1),
        };
        let padded = len.next_multiple_of(COL_STEP);
        let starts = [(first, 0), (projection.width() + first, padded)];
        Self { starts, count, len, sums_stride: count * padded + WORD_STEP }
    }

    fn starts(&self) -> &[(usize, usize)] {
        &self.starts[..self.count]
    }
}

/// # Safety
/// As for `Kernel::run`.
pub(super) unsafe fn compute<D: Decoder, L: Loops<Decoder = D>>(tile: &Tile<'_>, buffers: &mut Buffers) {
    let (weights, rows, runs) = (&tile.projection.weights, tile.rows.len(), Runs::new(tile));
    let (few, loops) = (tile.few, L::new(tile));
    let row_stride = if few { few_rows::ROW_STRIDE } else { many_rows::ROW_STRIDE };
    let block_inputs = (row_stride - WORD_STEP) * D::WORD_INPUTS;
    let Buffers { staged: words, sums, panel, activated } = buffers;
    // SAFETY: by this function's contract; `Kernel::with_loops` has checked that such a tile fits the buffers.
    unsafe {
        start_sums(tile, &runs, sums);
        let (staged, sums_start, panel) = (words.as_mut_ptr(), sums.as_mut_ptr(), panel.as_mut_ptr());
        let block = |first_input: usize, &(first_output, first_sum): &(usize, usize)| Block {
            lines: Lines::new(weights, tile.group),
            transposed: weights.transposed,
            first_output,
            outputs: runs.len,
            first_input,
            inputs: block_inputs.min(weights.inputs - first_input),
            rows,
            staged,
            sums: sums_start.add(first_sum),
            sums_stride: runs.sums_stride,
        };
        let firsts = (0..weights.inputs).step_by(block_inputs);
        let mut blocks = firsts.flat_map(|first| runs.starts().iter().map(move |run| block(first, run))).peekable();
        while let Some(block) = blocks.next() {
            if block.sums == sums_start {
                enter!(D::Isa, stage::<D>(tile, &block, staged, row_stride));
                if few {
                    loops.prepare_few(&block, panel);
                }
            }
            if few {
                loops.multiply_few(&block, panel);
            } else {
                loops.multiply_many(&block, panel, blocks.peek());
            }
        }
        if let Some(low_rank) = &tile.projection.epilogue.low_rank {
            enter!(D::Isa, add_low_rank(tile, &runs, low_rank, sums, words));
        }
        enter!(D::Isa, finish(tile, &runs, sums, activated));
    }
}

/// Sets each row of sums to the bias.
unsafe fn start_sums(tile: &Tile<'_>, runs: &Runs, sums: &mut [f32]) {
    let sums = &mut sums[..tile.rows.len() * runs.sums_stride];
    let Some(bias) = tile.projection.epilogue.bias else { return sums.fill(0.0) };
    let (first, others) = sums.split_at_mut(runs.sums_stride);
    first.fill(0.0);
    for &(output, sum) in runs.starts() {
        // SAFETY: the bias has this group and these outputs.
        unsafe { bias.read_floats(tile.group, output, &mut first[sum..][..runs.len]) };
    }
    others.chunks_exact_mut(runs.sums_stride).for_each(|row| row.copy_from_slice(first));
}

/// Gathers the block's inputs of each row as words, with zeros up to a whole step and a whole low-bit group.
#[inline(always)]
unsafe fn stage<D: Decoder>(tile: &Tile<'_>, block: &Block, staged: *mut f32, row_stride: usize) {
    let (matrix, words) = (&tile.x.matrix, block.inputs / D::WORD_INPUTS);
    let padded = words.next_multiple_of(WORD_STEP.max(MIN_GROUP_SIZE / D::WORD_INPUTS));
    for (index, row) in tile.rows.clone().enumerate() {
        let row = tile.x.source(row);
        // SAFETY: the row has these inputs, and the buffer has room for them. Paired weights come with BF16 rows.
        unsafe {
            let staged = slice::from_raw_parts_mut(staged.add(index * row_stride), padded);
            if !tile.order.is_empty() {
                for (at, &input) in tile.order[block.first_input..][..block.inputs].iter().enumerate() {
                    match D::WORD_INPUTS {
                        1 => matrix.read_floats(row, input as usize, &mut staged[at..=at]),
                        _ => *staged.as_mut_ptr().cast::<u16>().add(at) = *matrix.at(row, input as usize),
                    }
                }
            } else if D::WORD_INPUTS == 1 {
                matrix.read_floats(row, block.first_input, &mut staged[..words]);
            } else {
                staged
                    .as_mut_ptr()
                    .cast::<u16>()
                    .copy_from_nonoverlapping(matrix.at(row, block.first_input), block.inputs);
            }
            staged[words..].fill(0.0);
        }
    }
}

/// `panel` gets the weights of some ranks at a time, with a line for each rank.
#[inline(always)]
unsafe fn add_low_rank(tile: &Tile<'_>, runs: &Runs, low_rank: &LowRank, sums: &mut [f32], panel: &mut [f32]) {
    const STEP: usize = LowRank::RANK_STEP;
    const { assert!(STEP * FEW_ROWS_OUTPUTS <= STAGED_WORDS) };
    let LowRank { rows, weights, group_stride } = *low_rank;
    let weights = Matrix { address: weights.address + tile.group * group_stride * weights.dtype.bytes(), ..weights };
    let mut values = [0.0; STEP];
    for (first, &(output, sum)) in (0..rows.cols).step_by(STEP).flat_map(|first| repeat(first).zip(runs.starts())) {
        for column in 0..runs.len {
            // SAFETY: the weights have this group, this output and these ranks.
            unsafe { weights.read_floats(output + column, first, &mut values) };
            values.iter().enumerate().for_each(|(rank, &value)| panel[rank * runs.len + column] = value);
        }
        for (row, sums) in tile.rows.clone().zip(sums.chunks_mut(runs.sums_stride)) {
            // SAFETY: the row is the tile's, and has these ranks.
            unsafe { rows.read_floats(row, first, &mut values) };
            for (value, line) in values.iter().zip(panel.chunks(runs.len)) {
                sums[sum..].iter_mut().zip(line).for_each(|(sum, weight)| *sum += value * weight);
            }
        }
    }
}

/// Activates, rounds and stores each row of sums.
#[inline(always)]
unsafe fn finish(tile: &Tile<'_>, runs: &Runs, sums: &[f32], activated: &mut [f32]) {
    let (epilogue, cols) = (&tile.projection.epilogue, tile.cols.len());
    let activated = &mut activated[..cols];
    for (row, sums) in tile.rows.clone().zip(sums.chunks(runs.sums_stride)) {
        if let Some(pre_activation) = &epilogue.pre_activation {
            for &(output, sum) in runs.starts() {
                // SAFETY: these elements are the tile's.
                unsafe { pre_activation.write_floats(row, output, &sums[sum..][..runs.len]) };
            }
        }
        let mut results = &sums[..cols];
        if let Some(activation) = &epilogue.activation {
            let ups = (!epilogue.interleaved).then_some(&sums[runs.starts[runs.count - 1].1..]);
            activation.apply(sums, ups, activated);
            results = activated;
        }
        // SAFETY: these elements are the tile's.
        unsafe { tile.out.write_floats(row, tile.cols.start, results) };
    }
}

//! One tile of a product: stage its rows, add up their products in FP32, activate, round and store.

use std::{cell::Cell, marker::PhantomData, ops::Range, slice};

use super::{
    COL_STEP, Rows,
    activate::activate,
    decode::{Decoder, Lines},
    few_rows,
    gradient::{self, Patch},
    isa::{MAX_LANES, Simd},
    many_rows::{self, Ahead, PanelProduct},
};
use crate::{base::matrix::Matrix, gemm::Projection, quant::packed::layout::SCALE_INPUTS};

/// The most rows in a tile: a multiple of every row step.
pub(super) const TILE_ROWS: usize = 192;
/// The most outputs in a tile of many rows.
pub(super) const MANY_ROWS_OUTPUTS: usize = 512;
/// The most outputs in a tile of few rows, which reads transposed weights in runs of that length.
const FEW_ROWS_OUTPUTS: usize = 2048;
/// Staged rows are padded with zeros to a multiple of this many words, and rows of both buffers lie this much further
/// apart than their length, so that they fall in different cache sets.
pub(super) const WORD_STEP: usize = MAX_LANES;

const STAGED_WORDS: usize = TILE_ROWS * many_rows::ROW_STRIDE;
const SUM_WORDS: usize = TILE_ROWS * (MANY_ROWS_OUTPUTS + WORD_STEP);

/// Some columns of the results of some of one group's rows.
pub(super) struct Tile<'a> {
    pub x: &'a Rows<'a>,
    pub projection: &'a Projection,
    pub out: &'a Matrix,
    pub kept: &'a Option<Matrix>,
    pub group: usize,
    /// The input that the weights store at each position, unless they are in order.
    pub order: &'a [u32],
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    /// Whether it takes the loops for few rows, which add in another order.
    pub few: bool,
}

/// The work of one pass of an inner loop: `sums += staged * weights[outputs, inputs]^T`.
///
/// A function that takes one needs its decoder's instruction set, those weights to be readable, and buffers laid out
/// as [`compute`] lays them out.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub lines: Lines,
    pub transposed: bool,
    pub first_output: usize,
    pub outputs: usize,
    pub first_input: usize,
    pub inputs: usize,
    pub rows: usize,
    /// The words of each row, at the stride of the loop that reads them.
    pub staged: *const f32,
    /// Each row has room for `outputs` rounded up to [`COL_STEP`].
    pub sums: *mut f32,
    pub sums_stride: usize,
}

/// The inner loops for one way of storing weights.
///
/// The unsafe functions have the contract of [`Block`], and need a `panel` of [`many_rows::PANEL_WORDS`].
pub(super) trait Loops {
    type Decoder: Decoder;
    type Product: PanelProduct<Self::Decoder>;

    fn new(tile: &Tile<'_>) -> Self;
    /// Follows each staging of few rows.
    unsafe fn prepare_few(&self, _block: &Block, _panel: *mut f32) {}
    unsafe fn multiply_few(&self, block: &Block, panel: *mut f32);
    /// Also fetches the start of the `next` block.
    unsafe fn multiply_many(&self, block: &Block, panel: *mut f32, next: Option<&Block>);
}

/// The loops for weights that lie in [`Lines`].
struct LineLoops<D, P>(PhantomData<(D, P)>);

impl<D: Decoder, P: PanelProduct<D>> Loops for LineLoops<D, P> {
    type Decoder = D;
    type Product = P;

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

thread_local! {
    static BUFFERS: Cell<Option<Box<Buffers>>> = const { Cell::new(None) };
}

/// Lends `work` this thread's buffers.
fn with_buffers(work: impl FnOnce(&mut Buffers)) {
    let mut buffers = BUFFERS.try_with(Cell::take).ok().flatten().unwrap_or_else(|| {
        let layout = std::alloc::Layout::new::<Buffers>();
        // SAFETY: the layout is not empty, and zeros are valid floats. The buffers are too large to pass through a
        // small stack.
        unsafe {
            let memory = std::alloc::alloc_zeroed(layout);
            if memory.is_null() { std::alloc::handle_alloc_error(layout) } else { Box::from_raw(memory.cast()) }
        }
    });
    work(&mut buffers);
    // This fails only in a thread that is exiting, which then frees the buffers.
    let _ = BUFFERS.try_with(|kept| kept.set(Some(buffers)));
}

/// The code for one instruction set and weight format, and the tiles it takes.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    compute: unsafe fn(&Tile<'_>, &mut Buffers),
    gradient: unsafe fn(&Patch<'_>, &mut Buffers),
    few_rows: usize,
    /// Rows that its inner loop takes at once.
    pub row_step: usize,
}

impl Kernel {
    pub fn new<D: Decoder, P: PanelProduct<D>>() -> Self {
        Self::with_loops::<LineLoops<D, P>>()
    }

    pub fn with_loops<L: Loops>() -> Self {
        const {
            let lanes = <L::Decoder as Decoder>::Isa::LANES;
            assert!(TILE_ROWS.is_multiple_of(L::Product::ROW_STEP) && COL_STEP.is_multiple_of(2 * lanes));
            assert!(L::Product::FEW_ROWS * few_rows::ROW_STRIDE <= STAGED_WORDS);
            assert!(L::Product::FEW_ROWS * (FEW_ROWS_OUTPUTS + WORD_STEP) <= SUM_WORDS);
        }
        Self {
            compute: compute::<L::Decoder, L>,
            gradient: gradient::compute::<L::Decoder, L::Product>,
            few_rows: L::Product::FEW_ROWS,
            row_step: L::Product::ROW_STEP,
        }
    }

    /// With the loops for many rows at every size, if `steady`.
    pub fn steady(self, steady: bool) -> Self {
        Self { few_rows: if steady { 0 } else { self.few_rows }, ..self }
    }

    pub fn are_few(&self, rows: usize) -> bool {
        rows <= self.few_rows
    }

    /// The most outputs (gates and ups together) in a tile of this many rows.
    pub fn tile_outputs(&self, rows: usize) -> usize {
        if self.are_few(rows) { FEW_ROWS_OUTPUTS } else { MANY_ROWS_OUTPUTS }
    }

    /// # Safety
    /// The processor must have the kernel's instruction set. The tile must lie within valid operands and within
    /// [`TILE_ROWS`] and [`tile_outputs`](Self::tile_outputs), be `few` only if its rows
    /// [are](Self::are_few), and nothing else may use its part of `out`.
    pub unsafe fn run(&self, tile: &Tile<'_>) {
        // SAFETY: by this function's contract.
        with_buffers(|buffers| unsafe { (self.compute)(tile, buffers) });
    }

    /// # Safety
    /// As for [`run`](Self::run), with up to [`TILE_ROWS`] lines of [`MANY_ROWS_OUTPUTS`] columns.
    pub unsafe fn run_patch(&self, patch: &Patch<'_>) {
        // SAFETY: by this function's contract.
        with_buffers(|buffers| unsafe { (self.gradient)(patch, buffers) });
    }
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
        let (first, len, count) = match (projection.is_gated(), projection.interleaved) {
            (false, _) => (cols.start, cols.len(), 1),
            (true, false) => (cols.start, cols.len(), 2),
            (true, true) => (2 * cols.start, 2 * cols.len(), 1),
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
/// As for [`Kernel::run`].
unsafe fn compute<D: Decoder, L: Loops<Decoder = D>>(tile: &Tile<'_>, buffers: &mut Buffers) {
    let (weights, rows, runs) = (&tile.projection.weights, tile.rows.len(), Runs::new(tile));
    let (few, loops) = (tile.few, L::new(tile));
    let row_stride = if few { few_rows::ROW_STRIDE } else { many_rows::ROW_STRIDE };
    let block_inputs = (row_stride - WORD_STEP) * D::WORD_INPUTS;
    let Buffers { staged, sums, panel, activated } = buffers;
    // SAFETY: by this function's contract; `Kernel::with_loops` has checked that such a tile fits the buffers.
    unsafe {
        start_sums(tile, &runs, sums);
        let (staged, sums_start, panel) = (staged.as_mut_ptr(), sums.as_mut_ptr(), panel.as_mut_ptr());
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
                D::Isa::enter(
                    #[inline(always)]
                    || stage::<D>(tile, &block, staged, row_stride),
                );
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
        D::Isa::enter(
            #[inline(always)]
            || finish(tile, &runs, sums, activated),
        );
    }
}

/// Sets each row of sums to the bias.
unsafe fn start_sums(tile: &Tile<'_>, runs: &Runs, sums: &mut [f32]) {
    let sums = &mut sums[..tile.rows.len() * runs.sums_stride];
    let Some(bias) = tile.projection.bias else { return sums.fill(0.0) };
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
    let padded = words.next_multiple_of(WORD_STEP.max(SCALE_INPUTS / D::WORD_INPUTS));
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

/// Activates, rounds and stores each row of sums.
#[inline(always)]
unsafe fn finish(tile: &Tile<'_>, runs: &Runs, sums: &[f32], activated: &mut [f32]) {
    let (projection, cols) = (tile.projection, tile.cols.len());
    let activated = &mut activated[..cols];
    for (row, sums) in tile.rows.clone().zip(sums.chunks(runs.sums_stride)) {
        if let Some(kept) = tile.kept {
            for &(output, sum) in runs.starts() {
                // SAFETY: these elements are the tile's.
                unsafe { kept.write_floats(row, output, &sums[sum..][..runs.len]) };
            }
        }
        let mut results = &sums[..cols];
        if let Some(activation) = &projection.activation {
            let ups = (!projection.interleaved).then_some(&sums[runs.starts[runs.count - 1].1..]);
            activate(activation, sums, ups, activated);
            results = activated;
        }
        // SAFETY: these elements are the tile's.
        unsafe { tile.out.write_floats(row, tile.cols.start, results) };
    }
}

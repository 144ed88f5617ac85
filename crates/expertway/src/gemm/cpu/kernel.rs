//! The code for one instruction set and weight format, and the memory that each thread runs it in.

use std::cell::Cell;

use super::block::{COL_STEP, WORD_STEP};
use super::decode::Decoder;
use super::isa::Simd;
use super::many_rows::MicroKernel;
use super::tile::{
    Buffers, FEW_ROWS_OUTPUTS, LineLoops, Loops, MANY_ROWS_OUTPUTS, STAGED_WORDS, SUM_WORDS, TILE_ROWS, Tile, compute,
};
use super::wgrad_tile::WgradTile;
use super::{few_rows, wgrad_tile};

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

/// That code, and the tiles it takes.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    compute: unsafe fn(&Tile<'_>, &mut Buffers),
    wgrad: unsafe fn(&WgradTile<'_>, &mut Buffers),
    few_rows: usize,
    /// Rows that its inner loop takes at once.
    pub row_step: usize,
}

impl Kernel {
    pub fn new<D: Decoder, P: MicroKernel<D>>() -> Self {
        Self::with_loops::<LineLoops<D, P>>()
    }

    pub fn with_loops<L: Loops>() -> Self {
        const {
            let lanes = <L::Decoder as Decoder>::Isa::LANES;
            assert!(TILE_ROWS.is_multiple_of(L::MicroKernel::ROW_STEP) && COL_STEP.is_multiple_of(2 * lanes));
            assert!(L::MicroKernel::FEW_ROWS * few_rows::ROW_STRIDE <= STAGED_WORDS);
            assert!(L::MicroKernel::FEW_ROWS * (FEW_ROWS_OUTPUTS + WORD_STEP) <= SUM_WORDS);
        }
        Self {
            compute: compute::<L::Decoder, L>,
            wgrad: wgrad_tile::compute::<L::Decoder, L::MicroKernel>,
            few_rows: L::MicroKernel::FEW_ROWS,
            row_step: L::MicroKernel::ROW_STEP,
        }
    }

    /// With the loops for many rows at every size, if `batch_invariant`.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { few_rows: if batch_invariant { 0 } else { self.few_rows }, ..self }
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
    pub unsafe fn run_wgrad(&self, tile: &WgradTile<'_>) {
        // SAFETY: by this function's contract.
        with_buffers(|buffers| unsafe { (self.wgrad)(tile, buffers) });
    }
}

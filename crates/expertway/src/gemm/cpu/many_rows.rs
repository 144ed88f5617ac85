//! The inner loops for many rows. They decode a panel of weights into the cache, and multiply every row by it.
//!
//! A panel is two vectors of outputs wide, and holds them word after word, whichever way the weights are stored.

use super::block::{Block, WORD_STEP};
use super::decode::Decoder;
use super::isa::{CACHE_LINE, MAX_LANES, Simd, enter, prefetch};

/// The most words of each row in a block.
pub(super) const DEPTH: usize = 256;
/// Words from one staged row to the next.
pub(super) const ROW_STRIDE: usize = DEPTH + WORD_STEP;
pub(super) const PANEL_WORDS: usize = DEPTH * 2 * MAX_LANES;

/// Some rows and a panel to multiply them by, both `steps` times [`WORD_STEP`] words deep.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    pub staged: *const f32,
    pub panel: *const f32,
    pub steps: usize,
    pub sums: *mut f32,
    pub sums_stride: usize,
}

impl Strip {
    #[inline(always)]
    pub fn skip(self, rows: usize) -> Self {
        let (staged, sums) =
            (self.staged.wrapping_add(rows * ROW_STRIDE), self.sums.wrapping_add(rows * self.sums_stride));
        Self { staged, sums, ..self }
    }
}

/// What multiplies rows by a panel.
pub(super) trait MicroKernel<D: Decoder> {
    /// The rows it takes at once.
    const ROW_STEP: usize;
    /// Up to this many rows are not worth a panel.
    const FEW_ROWS: usize;

    /// Adds the products of `rows` rows to their sums, and calls `ahead.fetch()` at each step of each
    /// [`ROW_STEP`](Self::ROW_STEP) rows.
    ///
    /// # Safety
    /// The processor must have the instructions, and the buffers room for `rows` rounded up to the step.
    unsafe fn multiply(strip: Strip, rows: usize, ahead: Ahead);
}

/// The weights of the next panel, fetched a little at a time while this one is multiplied.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    line: *const u8,
    stride_bytes: usize,
    line_bytes: usize,
    lines: usize,
    offset: usize,
    /// Cache lines at each call.
    pace: usize,
}

impl Ahead {
    pub const NOTHING: Self =
        Self { line: std::ptr::null(), stride_bytes: 0, line_bytes: 0, lines: 0, offset: 0, pace: 0 };

    /// The panel of `block` that starts at its output `output`.
    pub fn panel<D: Decoder>(block: &Block, output: usize) -> Self {
        let (first, outputs) = (block.first_output + output, (2 * D::Isa::LANES).min(block.outputs - output));
        let (line, lines, len) = match block.transposed {
            false => (block.lines.at::<D>(first, block.first_input), outputs, block.inputs),
            true => (block.lines.at::<D>(block.first_input, first), block.inputs, outputs),
        };
        Self::lines(line, block.lines.stride_bytes, D::bytes(len), lines)
    }

    /// `lines` runs of `bytes`, the first at `line`.
    pub fn lines(line: *const u8, stride_bytes: usize, bytes: usize, lines: usize) -> Self {
        Self { line, stride_bytes, line_bytes: bytes + line.addr() % CACHE_LINE, lines, ..Self::NOTHING }
    }

    pub fn spread_over(self, calls: usize) -> Self {
        Self { pace: (self.lines * self.line_bytes.div_ceil(CACHE_LINE)).div_ceil(calls), ..self }
    }

    #[inline(always)]
    pub fn fetch(&mut self) {
        for _ in 0..self.pace {
            if self.lines == 0 {
                return;
            }
            prefetch(self.line.wrapping_add(self.offset));
            self.offset += CACHE_LINE;
            if self.offset >= self.line_bytes {
                (self.line, self.lines, self.offset) = (self.line.wrapping_add(self.stride_bytes), self.lines - 1, 0);
            }
        }
    }
}

/// `after` is the first panel of the next block.
///
/// # Safety
/// See [`Block`]. `panel` must hold [`PANEL_WORDS`].
pub(super) unsafe fn multiply<D: Decoder, P: MicroKernel<D>>(block: &Block, panel: *mut f32, after: Ahead) {
    let &Block { staged, sums, sums_stride, rows, outputs, .. } = block;
    let (width, steps) = (2 * D::Isa::LANES, (block.inputs / D::WORD_INPUTS).div_ceil(WORD_STEP));
    for output in (0..outputs).step_by(width) {
        let ahead = if output + width < outputs { Ahead::panel::<D>(block, output + width) } else { after };
        // SAFETY: by this function's contract.
        unsafe {
            if block.transposed {
                enter!(D::Isa, pack_across::<D>(*block, output, steps * WORD_STEP, panel));
            } else {
                enter!(D::Isa, pack_along::<D>(*block, output, steps * WORD_STEP, panel));
            }
            let strip = Strip { staged, panel, steps, sums: sums.add(output), sums_stride };
            P::multiply(strip, rows, ahead.spread_over(steps * rows.div_ceil(P::ROW_STEP)));
        }
    }
}

/// Fills a panel `words` deep from lines that each hold an output, by transposing squares of words.
#[inline(always)]
unsafe fn pack_along<D: Decoder>(block: Block, first_output: usize, words: usize, panel: *mut f32) {
    let (Block { lines, first_input, inputs, .. }, lanes) = (block, D::Isa::LANES);
    for half in [0, lanes] {
        let first = first_output + half;
        let outputs = block.outputs.saturating_sub(first);
        let first = block.first_output + first;
        // SAFETY: see `Block`. Nothing is read past the block's outputs or inputs.
        unsafe {
            let whole = if outputs >= lanes { inputs / D::VECTOR_INPUTS * lanes } else { 0 };
            let mut scales = [lines.scales::<D>(first); MAX_LANES];
            for (output, scales) in scales[..lanes].iter_mut().enumerate() {
                *scales = lines.scales::<D>(first + output);
            }
            for word in (0..whole).step_by(lanes) {
                let (input, mut square) = (first_input + word * D::WORD_INPUTS, [D::Isa::splat(0.0); MAX_LANES]);
                for (output, vector) in square[..lanes].iter_mut().enumerate() {
                    *vector = D::decode(lines.at::<D>(first + output, input), scales[output].at(input));
                }
                D::Isa::store_transposed(&square, panel.add(word * 2 * lanes + half), 2 * lanes);
            }
            for word in (whole..words).step_by(lanes) {
                let (input, mut square) = (word * D::WORD_INPUTS, [D::Isa::splat(0.0); MAX_LANES]);
                if input < inputs {
                    for (output, vector) in square[..lanes.min(outputs)].iter_mut().enumerate() {
                        *vector = D::along(lines, first + output, first_input + input, inputs - input);
                    }
                }
                D::Isa::store_transposed(&square, panel.add(word * 2 * lanes + half), 2 * lanes);
            }
        }
    }
}

/// Fills a panel `words` deep from lines that each hold an input.
#[inline(always)]
unsafe fn pack_across<D: Decoder>(block: Block, first_output: usize, words: usize, panel: *mut f32) {
    let lanes = D::Isa::LANES;
    for word in 0..words {
        for half in [0, lanes] {
            let (input, output) = (word * D::WORD_INPUTS, first_output + half);
            // SAFETY: see `Block`. Nothing is read past the block's outputs or inputs.
            unsafe {
                let vector = if input < block.inputs && output < block.outputs {
                    D::across(
                        block.lines,
                        block.first_input + input,
                        block.first_output + output,
                        block.outputs - output,
                    )
                } else {
                    D::Isa::splat(0.0)
                };
                D::Isa::store(panel.add(word * 2 * lanes + half), vector);
            }
        }
    }
}

/// Multiplies in vector registers, three quarters of which hold sums.
pub(super) struct Registers;

impl<D: Decoder> MicroKernel<D> for Registers {
    const ROW_STEP: usize = D::Isa::REGISTERS * 3 / 8;
    const FEW_ROWS: usize = 10;

    unsafe fn multiply(strip: Strip, rows: usize, mut ahead: Ahead) {
        let mut row = 0;
        while row < rows {
            let (strip, ahead) = (strip.skip(row), &mut ahead);
            // SAFETY: by the trait's contract.
            row += unsafe {
                match rows - row {
                    12.. if const { D::Isa::REGISTERS >= 32 } => outer_products::<D, 12>(strip, ahead),
                    6.. => outer_products::<D, 6>(strip, ahead),
                    5 => outer_products::<D, 5>(strip, ahead),
                    4 => outer_products::<D, 4>(strip, ahead),
                    3 => outer_products::<D, 3>(strip, ahead),
                    2 => outer_products::<D, 2>(strip, ahead),
                    _ => outer_products::<D, 1>(strip, ahead),
                }
            };
        }
    }
}

/// Adds the products of `ROWS` rows to their sums, and returns `ROWS`.
unsafe fn outer_products<D: Decoder, const ROWS: usize>(strip: Strip, ahead: &mut Ahead) -> usize {
    // SAFETY: as for `MicroKernel::multiply`.
    unsafe {
        D::Isa::enter(
            #[inline(always)]
            move || {
                let (lanes, mut fetching) = (D::Isa::LANES, *ahead);
                let mut sums = [[D::Isa::splat(0.0); 2]; ROWS];
                for step in 0..strip.steps {
                    fetching.fetch();
                    let (staged, panel) =
                        (strip.staged.add(step * WORD_STEP), strip.panel.add(step * WORD_STEP * 2 * lanes));
                    for word in 0..WORD_STEP {
                        let weights = panel.add(word * 2 * lanes);
                        let (left, right) = (D::Isa::load(weights), D::Isa::load(weights.add(lanes)));
                        for (row, sums) in sums.iter_mut().enumerate() {
                            let x = D::Isa::splat(*staged.add(row * ROW_STRIDE + word));
                            *sums = [D::multiply_add(x, left, sums[0]), D::multiply_add(x, right, sums[1])];
                        }
                    }
                }
                for (row, [left, right]) in sums.into_iter().enumerate() {
                    D::Isa::add_to(strip.sums.add(row * strip.sums_stride), left);
                    D::Isa::add_to(strip.sums.add(row * strip.sums_stride + lanes), right);
                }
                *ahead = fetching;
            },
        );
    }
    ROWS
}

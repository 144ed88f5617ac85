//! The sort of slots by expert, and the weighted sum that undoes it, on the CPU.

use crate::base::{Matrix, Result, require};
use crate::runtime::{MAX_TOP_K, check_ids, valid_ids};

/// The row of a slot whose id names no expert.
pub(crate) const UNUSED: u32 = u32::MAX;
/// Elements that one task of the weighted sum reads.
const SUM_TASK_ELEMENTS: usize = 1 << 16;
/// Columns that are summed at a time, on the stack.
const SUM_COLS: usize = 512;

/// A slot's row, unless it is negative as an int32.
pub(crate) fn used_row(row: u32) -> Option<usize> {
    usize::try_from(row as i32).ok()
}

/// Sorts the used slots by expert, and returns how many each expert has.
///
/// # Safety
/// The ids and any map must be dense and readable, with a slot for each element of `row_of_slot`.
pub(crate) unsafe fn sort(
    ids: &Matrix,
    expert_map: Option<&Matrix>,
    experts: usize,
    token_of_row: &mut [u32],
    row_of_slot: &mut [u32],
) -> Result<Vec<usize>> {
    // SAFETY: the caller's promise.
    unsafe { check_ids(ids, expert_map.map_or(experts, |map| map.cols)) }?;
    let mut counts = vec![0; experts];
    for (slot, expert) in row_of_slot.iter_mut().enumerate() {
        // SAFETY: the ids are dense, so a slot is an index into their first row.
        let mut id = unsafe { ids.index(0, slot) };
        if let Some(map) = expert_map {
            let global = usize::try_from(id).ok().filter(|&id| id < map.cols);
            // SAFETY: that is an index into the map.
            let local = global.map_or(-1, |global| unsafe { map.index(0, global) });
            require!(local <= experts as i64, "`expert_map` has {local} for expert {id}, but {}", valid_ids(experts));
            id = local;
        }
        *expert = UNUSED;
        if let Some(count) = usize::try_from(id).ok().and_then(|id| counts.get_mut(id)) {
            *count += 1;
            *expert = id as u32;
        }
    }
    let (used, rows) = (counts.iter().sum::<usize>(), token_of_row.len());
    require!(used <= rows, "`most_rows` is {rows}, but must be at least the number of used slots, {used}");
    let mut next_row: Vec<usize> =
        counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
    for (token, slots) in row_of_slot.chunks_mut(ids.cols).enumerate() {
        for slot in slots.iter_mut().filter(|slot| **slot != UNUSED) {
            let row = &mut next_row[*slot as usize];
            (token_of_row[*row], *slot) = (token as u32, *row as u32);
            *row += 1;
        }
    }
    Ok(counts)
}

/// The sum of each token's rows times their weights, added in slot order, cut into tasks.
pub(crate) struct Sum<'a> {
    pub rows: Matrix,
    pub row_of_slot: &'a [u32],
    pub top_k: usize,
    /// Without them, every weight is 1.
    pub weights: Option<Matrix>,
    /// Multiplies each weight.
    pub scale: f32,
    pub out: Matrix,
}

impl Sum<'_> {
    fn task_tokens(&self) -> usize {
        SUM_TASK_ELEMENTS.div_ceil(self.top_k * self.out.cols)
    }

    pub fn tasks(&self) -> usize {
        self.out.rows.div_ceil(self.task_tokens())
    }

    /// # Safety
    /// The matrices must be valid, with the row of every used slot. No task may run twice at once.
    pub unsafe fn run(&self, task: usize) {
        for token in (task * self.task_tokens()..self.out.rows).take(self.task_tokens()) {
            // SAFETY: by this function's contract.
            unsafe { self.sum_token(token) };
        }
    }

    unsafe fn sum_token(&self, token: usize) {
        let &Self { rows, row_of_slot, top_k, out, .. } = self;
        let (mut weights, mut values) = ([1.0; MAX_TOP_K], [0.0; SUM_COLS]);
        // SAFETY: the token, its rows and the columns are in range.
        unsafe {
            if let Some(given) = self.weights {
                given.read_floats(token, 0, &mut weights[..top_k]);
            }
            weights[..top_k].iter_mut().for_each(|weight| *weight *= self.scale);
            for col in (0..out.cols).step_by(SUM_COLS) {
                let cols = SUM_COLS.min(out.cols - col);
                let mut sums = [0.0; SUM_COLS];
                for (&row, weight) in row_of_slot[token * top_k..][..top_k].iter().zip(weights) {
                    if let Some(row) = used_row(row) {
                        rows.read_floats(row, col, &mut values[..cols]);
                        sums.iter_mut().zip(&values[..cols]).for_each(|(sum, value)| *sum += weight * value);
                    }
                }
                out.write_floats(token, col, &sums[..cols]);
            }
        }
    }
}

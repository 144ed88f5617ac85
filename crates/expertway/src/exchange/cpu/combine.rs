//! A combine's two halves: pushing terms into their sources' buffers, and summing them there.
//!
//! A token has a place for each slot. A rank's term lies in that of the last slot that names one of its experts.

use super::{Job, copy_row, entry};
use crate::{
    exchange::{
        layout::{Kind, Slot},
        route::Origin,
    },
    operand::Matrix,
};

/// Columns that are summed at a time, on the stack.
const SUM_COLS: usize = 512;

/// A matrix, one of its rows, and that row's weight.
type Term<'m> = (&'m Matrix, usize, f32);

impl Job<'_> {
    /// # Safety
    /// As for [`work`](super::work).
    pub(super) unsafe fn push(&self) {
        let (step, tables) = (self.step, &self.step.tables);
        for source in self.unmasked() {
            // SAFETY: the caller's promise, and each token has its own places in its source's buffer.
            unsafe {
                let first = entry::<u32>(tables.first_of_rank, 0, step.team.ranks as usize + 1);
                let (first, end) = (first[source] as usize, first[source + 1] as usize);
                let origins = &entry::<Origin>(tables.origins, 0, end)[first..];
                let before = |token: usize| origins.partition_point(|origin| (origin.token as usize) < token);
                let in_round = before(step.first_token())..before(step.first_token() + step.parts.capacity as usize);
                let buffer = self.buffer_rows(source);
                self.for_each(in_round, |index| {
                    let place = origins[index].token as usize - step.first_token();
                    self.push_token(entry(tables.rows, first + index, self.top_k()), &buffer, place * self.top_k());
                });
            }
        }
    }

    /// # Safety
    /// The operands have `rows`, and no other thread has the token whose places start at `first_place`.
    unsafe fn push_token(&self, rows: &[i32], buffer: &Matrix, first_place: usize) {
        let (given, weights) = (&self.operands.rows, self.operands.weights.as_ref());
        let used = rows.iter().enumerate().filter_map(|(slot, &row)| Some((slot, usize::try_from(row).ok()?)));
        // SAFETY: the caller's promise.
        let (slots, terms): (Vec<usize>, Vec<Term<'_>>) =
            used.map(|(slot, row)| (slot, (given, row, unsafe { weight(weights, 0, row) }))).unzip();
        let together = if self.step.is(Kind::CombineSlots) { 1 } else { terms.len() };
        for (slots, terms) in slots.chunks(together).zip(terms.chunks(together)) {
            let place = first_place + slots[slots.len() - 1];
            // SAFETY: likewise.
            unsafe {
                if self.step.tables.alignment == 0 || (terms.len() == 1 && weights.is_none()) {
                    copy_row(given, terms[0].1, buffer, place);
                } else {
                    sum_rows(terms, buffer, place);
                }
            }
        }
    }

    /// # Safety
    /// As for [`work`](super::work).
    pub(super) unsafe fn sum(&self) {
        let (step, operands, top_k) = (self.step, self.operands, self.top_k());
        let buffer = self.buffer_rows(step.team.rank as usize);
        // SAFETY: the caller's promise, and each token has its own row.
        self.for_each(0..step.share(step.header.tokens), |place| unsafe {
            let token = step.first_token() + place;
            let ranks =
                entry::<Slot>(step.tables.slots, token, top_k).iter().map(|slot| step.team.rank_of(slot.expert));
            let ranks: Vec<_> = ranks.map(|rank| rank.filter(|&rank| self.masked[rank] == 0)).collect();
            let is_last = |slot: usize| !ranks[slot + 1..].contains(&ranks[slot]);
            let is_term = |&slot: &usize| ranks[slot].is_some() && (step.is(Kind::CombineSlots) || is_last(slot));
            let mut slots: Vec<usize> = (0..top_k).filter(is_term).collect();
            if operands.by_rank {
                slots.sort_by_key(|&slot| ranks[slot]);
            }
            let biases = operands.biases.iter().flatten().map(|bias| (bias, token, 1.0));
            let terms = slots
                .iter()
                .map(|&slot| (&buffer, place * top_k + slot, weight(operands.weights.as_ref(), token, slot)));
            sum_rows(&biases.chain(terms).collect::<Vec<_>>(), &operands.rows, token);
        });
    }
}

/// # Safety
/// The element is readable, if there are weights.
unsafe fn weight(weights: Option<&Matrix>, row: usize, col: usize) -> f32 {
    let mut weight = [1.0];
    // SAFETY: the caller's promise.
    weights.inspect(|weights| unsafe { weights.read_floats(row, col, &mut weight) });
    weight[0]
}

/// Writes the sum of `terms`, formed in order by fused multiply-adds, as a GPU forms it.
///
/// # Safety
/// The terms' rows are readable, and `row` of `out` is this thread's alone.
unsafe fn sum_rows(terms: &[Term<'_>], out: &Matrix, row: usize) {
    #[inline(always)]
    unsafe fn plain(terms: &[Term<'_>], out: &Matrix, row: usize) {
        let mut values = [0.0; SUM_COLS];
        for col in (0..out.cols).step_by(SUM_COLS) {
            let sums = &mut [0.0; SUM_COLS][..SUM_COLS.min(out.cols - col)];
            for &(matrix, row, weight) in terms {
                // SAFETY: the promise made to `sum_rows`.
                unsafe { matrix.read_floats(row, col, &mut values[..sums.len()]) };
                sums.iter_mut().zip(&values).for_each(|(sum, &value)| *sum = weight.mul_add(value, *sum));
            }
            // SAFETY: likewise.
            unsafe { out.write_floats(row, col, sums) };
        }
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        unsafe fn wide(terms: &[Term<'_>], out: &Matrix, row: usize) {
            // SAFETY: the promise made to `sum_rows`.
            unsafe { plain(terms, out, row) }
        }
        // SAFETY: the processor has both features.
        return unsafe { wide(terms, out, row) };
    }
    // SAFETY: the caller's promise.
    unsafe { plain(terms, out, row) }
}

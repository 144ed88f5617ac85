//! A combine's two halves: pushing terms into their sources' buffers, and summing them there.
//!
//! A token has a place for each slot, and a rank's term lies in that of the last slot that names one of its experts.
//! With fewer ranks than slots, it has a place for each rank instead.

use super::job::{Job, copy_row, entry, entry_mut};
use crate::{
    base::matrix::Matrix,
    exchange::layout::{Kind, Note, Operands, Origin, Slot, Step},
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
                    let rows = entry(tables.rows, first + index, self.top_k());
                    self.push_token(rows, &buffer, place * step.parts.terms as usize);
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
            let place = first_place + self.step.term_place(self.step.team.rank as usize, slots[slots.len() - 1]);
            // SAFETY: likewise.
            unsafe {
                if self.step.tables.alignment == 0 || (terms.len() == 1 && weights.is_none()) {
                    copy_row(given, terms[0].1, buffer, place);
                } else {
                    sum_rows(terms, buffer, place);
                }
                let Some(carried) = &self.operands.carried else { continue };
                for (slot, value) in carried_at(self.step, buffer, place).iter_mut().enumerate() {
                    *value = match self.step.tables.alignment {
                        0 => *carried.at(terms[0].1, slot),
                        _ => usize::try_from(rows[slot]).map_or(0.0, |row| *carried.at(0, row)),
                    };
                }
            }
        }
    }

    /// # Safety
    /// As for [`work`](super::work).
    pub(super) unsafe fn sum(&self) {
        let (step, buffer) = (self.step, self.buffer_rows(self.step.team.rank as usize));
        // SAFETY: the caller's promise, and each token has its own rows.
        self.for_each(0..step.share(step.header.tokens), |place| unsafe {
            let token = step.first_token() + place;
            let sent: Vec<i32> =
                entry::<Slot>(step.tables.slots, token, self.top_k()).iter().map(|slot| slot.expert).collect();
            let owner = |expert| step.team.rank_of(expert).filter(|&rank| self.masked[rank] == 0);
            let place_of = |rank, slot| place * step.parts.terms as usize + step.term_place(rank, slot);
            sum_token(step, self.operands, token, &buffer, &sent, owner, place_of);
        });
    }
}

/// The weights that follow a term's row.
///
/// # Safety
/// The place is this thread's alone.
unsafe fn carried_at<'m>(step: &Step, buffer: &Matrix, place: usize) -> &'m mut [f32] {
    // SAFETY: the caller's promise.
    unsafe { entry_mut(buffer.at::<u8>(place, buffer.cols) as u64, 0, step.header.carried as usize) }
}

/// Sums, or sends on, the terms of a token whose slots were dispatched to the experts `sent`. Slots share a term where
/// their experts have the same `owner`, and `place_of` finds it in `buffer` by that owner and its last slot.
///
/// # Safety
/// The operands and the terms are valid, and no other thread has this token.
pub(crate) unsafe fn sum_token(
    step: &Step,
    operands: &Operands,
    token: usize,
    buffer: &Matrix,
    sent: &[i32],
    owner: impl Fn(i32) -> Option<usize>,
    place_of: impl Fn(usize, usize) -> usize,
) {
    let top_k = sent.len();
    // SAFETY: the caller's promise.
    unsafe {
        let expert = |slot: usize| operands.ids.map_or(sent[slot], |ids| step.team.expert(ids.index(token, slot)));
        let owners: Vec<_> = (0..top_k).map(|slot| owner(expert(slot))).collect();
        // The slot that each one's term ends at, and that term's place, if it has been sent.
        let last = |slot: usize| match step.is(Kind::CombineSlots) {
            true => slot,
            false => owners.iter().rposition(|&owner| owner == owners[slot]).unwrap_or(slot),
        };
        let place_of = |slot: usize| {
            let found = [last(slot)].into_iter().chain(0..top_k).find(|&at| sent[at] == expert(last(slot)));
            Some(place_of(owners[slot]?, found?))
        };
        let mut slots: Vec<usize> = (0..top_k).filter(|&slot| owners[slot].is_some() && last(slot) == slot).collect();
        if operands.by_rank {
            slots.sort_by_key(|&slot| owners[slot]);
        }
        if let Some(grain) = (operands.style.forwards as usize).checked_sub(1) {
            let first = entry::<Note>(step.tables.notes, token, 1)[0].places[grain] as usize;
            for (index, place) in slots.into_iter().filter_map(place_of).enumerate() {
                copy_row(buffer, place, &operands.rows, first + index);
                carried_at(step, &operands.rows, first + index).copy_from_slice(carried_at(step, buffer, place));
            }
            return;
        }
        let biases = operands.biases.iter().flatten().map(|bias| (bias, token, 1.0));
        let terms = slots.iter().map(|&slot| match place_of(slot) {
            Some(place) => (buffer, place, weight(operands.weights.as_ref(), token, slot)),
            None => (buffer, 0, f32::NAN),
        });
        sum_rows(&biases.chain(terms).collect::<Vec<_>>(), &operands.rows, token);

        let Some(out) = &operands.carried else { return };
        for column in 0..out.cols {
            let of = |slot: usize| place_of(slot).map_or(0.0, |place| carried_at(step, buffer, place)[column]);
            *out.at(token, column) = match operands.style.selects {
                0 => slots.iter().fold(0.0, |sum, &slot| sum + of(slot)),
                _ => of(column),
            };
        }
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

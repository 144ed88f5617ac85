//! A combine's two phases: pushing partial sums into their source ranks' buffers, and adding them there.
//!
//! A token has a buffer row for each slot. A rank writes its partial sum to the row of the last slot that names one of
//! its experts. With fewer ranks than slots, the token has a row for each rank instead.

use super::job::{Job, copy_row, entry, entry_mut};
use crate::base::Matrix;
use crate::exchange::layout::{Kind, Metadata, Operands, Origin, Slot, Step};
use crate::numeric::DType;

/// Columns that are summed at a time, on the stack.
const SUM_COLS: usize = 512;

/// A matrix, one of its rows, and that row's weight.
type Partial<'m> = (&'m Matrix, usize, f32);

impl Job<'_> {
    /// # Safety
    /// As for [`work`](super::work).
    pub(super) unsafe fn push(&self) {
        let (step, tables) = (self.step, &self.step.tables);
        for source in self.unmasked() {
            // SAFETY: the caller's promise, and each token has its own rows in its source's buffer.
            unsafe {
                let first = entry::<u32>(tables.first_of_rank, 0, step.comm.ranks as usize + 1);
                let (first, end) = (first[source] as usize, first[source + 1] as usize);
                let origins = &entry::<Origin>(tables.origins, 0, end)[first..];
                let before = |token: usize| origins.partition_point(|origin| (origin.token as usize) < token);
                let in_round = before(step.first_token())..before(step.first_token() + step.layout.capacity as usize);
                let buffer = self.buffer_rows(source);
                self.for_each(in_round, |index| {
                    let position = origins[index].token as usize - step.first_token();
                    let rows = entry(tables.rows, first + index, self.top_k());
                    self.push_token(rows, &buffer, position * step.layout.partials as usize);
                });
            }
        }
    }

    /// # Safety
    /// The operands have `rows`, and no other thread has the token whose buffer rows start at `first_position`.
    unsafe fn push_token(&self, rows: &[i32], buffer: &Matrix, first_position: usize) {
        let (given, weights) = (&self.operands.rows, self.operands.weights.as_ref());
        let used = rows.iter().enumerate().filter_map(|(slot, &row)| Some((slot, usize::try_from(row).ok()?)));
        // SAFETY: the caller's promise.
        let (slots, partials): (Vec<usize>, Vec<Partial<'_>>) =
            used.map(|(slot, row)| (slot, (given, row, unsafe { weight(weights, 0, row) }))).unzip();
        let together = if self.step.is(Kind::CombineSlots) { 1 } else { partials.len() };
        for (slots, partials) in slots.chunks(together).zip(partials.chunks(together)) {
            let position =
                first_position + self.step.partial_position(self.step.comm.rank as usize, slots[slots.len() - 1]);
            // SAFETY: likewise.
            unsafe {
                if self.step.tables.alignment == 0 || (partials.len() == 1 && weights.is_none()) {
                    copy_row(given, partials[0].1, buffer, position);
                } else {
                    sum_rows(partials, buffer, position);
                }
                let Some(carried) = &self.operands.carried else { continue };
                for (slot, value) in carried_at(self.step, buffer, position).iter_mut().enumerate() {
                    *value = match self.step.tables.alignment {
                        0 => *carried.at(partials[0].1, slot),
                        _ => usize::try_from(rows[slot]).map_or(0.0, |row| *carried.at(0, row)),
                    };
                }
            }
        }
    }

    /// # Safety
    /// As for [`work`](super::work).
    pub(super) unsafe fn sum(&self) {
        let (step, buffer) = (self.step, self.buffer_rows(self.step.comm.rank as usize));
        // SAFETY: the caller's promise, and each token has its own rows.
        self.for_each(0..step.share(step.header.tokens), |position| unsafe {
            let token = step.first_token() + position;
            let sent: Vec<i32> =
                entry::<Slot>(step.tables.slots, token, self.top_k()).iter().map(|slot| slot.expert).collect();
            let owner = |expert| step.comm.rank_of(expert).filter(|&rank| self.masked[rank] == 0);
            let position_of = |rank, slot| position * step.layout.partials as usize + step.partial_position(rank, slot);
            sum_token(step, self.operands, token, &buffer, &sent, (owner, None), position_of);
        });
    }
}

/// The weights that follow a partial sum's row.
///
/// # Safety
/// No other thread is using that row.
unsafe fn carried_at<'m>(step: &Step, buffer: &Matrix, position: usize) -> &'m mut [f32] {
    // SAFETY: the caller's promise.
    unsafe { entry_mut(buffer.at::<u8>(position, buffer.cols) as u64, 0, step.header.carried as usize) }
}

/// Adds or forwards the partial sums of a token whose slots were dispatched to the experts `sent`. Slots whose experts
/// have the same `owner` share a partial sum. `position_of` gives its row in `buffer`, from that owner and its last
/// slot. With `group_of`, the partial sums of each group of owners are added first, in FP32, group by group.
///
/// # Safety
/// The operands and the partial sums are valid, and no other thread has this token.
pub(crate) unsafe fn sum_token(
    step: &Step,
    operands: &Operands,
    token: usize,
    buffer: &Matrix,
    sent: &[i32],
    (owner, group_of): (impl Fn(i32) -> Option<usize>, Option<&dyn Fn(usize) -> usize>),
    position_of: impl Fn(usize, usize) -> usize,
) {
    let top_k = sent.len();
    // SAFETY: the caller's promise.
    unsafe {
        let expert = |slot: usize| operands.ids.map_or(sent[slot], |ids| step.comm.expert(ids.index(token, slot)));
        let owners: Vec<_> = (0..top_k).map(|slot| owner(expert(slot))).collect();
        // For a slot: the last slot of its partial sum, and that sum's row in `buffer`, if it has been sent.
        let last = |slot: usize| match step.is(Kind::CombineSlots) {
            true => slot,
            false => owners.iter().rposition(|&owner| owner == owners[slot]).unwrap_or(slot),
        };
        let position_of = |slot: usize| {
            let found = [last(slot)].into_iter().chain(0..top_k).find(|&at| sent[at] == expert(last(slot)));
            Some(position_of(owners[slot]?, found?))
        };
        let mut slots: Vec<usize> = (0..top_k).filter(|&slot| owners[slot].is_some() && last(slot) == slot).collect();
        if operands.by_rank {
            slots.sort_by_key(|&slot| owners[slot]);
        }
        let group = |&slot: &usize| group_of.zip(owners[slot]).map(|(group_of, owner)| group_of(owner));
        slots.sort_by_key(group);
        if let Some(granularity) = (operands.output.forwards as usize).checked_sub(1) {
            let first = entry::<Metadata>(step.tables.metadata, token, 1)[0].offsets[granularity] as usize;
            for (index, position) in slots.into_iter().filter_map(position_of).enumerate() {
                copy_row(buffer, position, &operands.rows, first + index);
                carried_at(step, &operands.rows, first + index).copy_from_slice(carried_at(step, buffer, position));
            }
            return;
        }
        let biases = operands.biases.iter().flatten().map(|bias| (bias, token, 1.0));
        let partial = |&slot: &usize| match position_of(slot) {
            Some(position) => (buffer, position, weight(operands.weights.as_ref(), token, slot)),
            None => (buffer, 0, f32::NAN),
        };
        let groups: Vec<_> = slots.chunk_by(|a, b| group(a) == group(b)).filter(|_| group_of.is_some()).collect();
        let mut memory = vec![0f32; groups.len() * buffer.cols];
        let sums = Matrix::dense(memory.as_mut_ptr().expose_provenance(), DType::F32, groups.len(), buffer.cols);
        let mut terms: Vec<_> = biases.collect();
        for (row, slots) in groups.iter().enumerate() {
            sum_rows(&slots.iter().map(partial).collect::<Vec<_>>(), &sums, row);
            terms.push((&sums, row, 1.0));
        }
        terms.extend(slots.iter().filter(|_| group_of.is_none()).map(partial));
        sum_rows(&terms, &operands.rows, token);

        let Some(out) = &operands.carried else { return };
        for column in 0..out.cols {
            let of = |slot: usize| position_of(slot).map_or(0.0, |position| carried_at(step, buffer, position)[column]);
            *out.at(token, column) = match operands.output.selects {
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

/// Writes the sum of `partials`, formed in order by fused multiply-adds, as a GPU forms it.
///
/// # Safety
/// The partial sums' rows are readable, and `row` of `out` is this thread's alone.
unsafe fn sum_rows(partials: &[Partial<'_>], out: &Matrix, row: usize) {
    #[inline(always)]
    unsafe fn plain(partials: &[Partial<'_>], out: &Matrix, row: usize) {
        let mut values = [0.0; SUM_COLS];
        for col in (0..out.cols).step_by(SUM_COLS) {
            let sums = &mut [0.0; SUM_COLS][..SUM_COLS.min(out.cols - col)];
            for &(matrix, row, weight) in partials {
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
        unsafe fn wide(partials: &[Partial<'_>], out: &Matrix, row: usize) {
            // SAFETY: the promise made to `sum_rows`.
            unsafe { plain(partials, out, row) }
        }
        // SAFETY: the processor has both features.
        return unsafe { wide(partials, out, row) };
    }
    // SAFETY: the caller's promise.
    unsafe { plain(partials, out, row) }
}

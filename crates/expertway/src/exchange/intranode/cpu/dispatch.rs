//! A dispatch's two phases: staging tokens in the sender's buffer, and pulling them from there.

use std::{ops::Range, ptr};

use super::job::{Job, copy_row, entry, entry_mut, fill_rows};
use crate::base::Matrix;
use crate::exchange::layout::{DEPTH, Header, Kind, Metadata, Operands, Origin, ScaleFormat, Slot};
use crate::numeric::{BLOCK, DType, cast_block, dtype_code};
use crate::runtime::MAX_TOP_K;

/// Copies or casts a token's row and scales into `position` of `rows` and `scales`.
///
/// # Safety
/// The operands have the token, and no other thread is using that position.
pub(crate) unsafe fn put_row(
    header: &Header,
    operands: &Operands,
    token: usize,
    rows: &Matrix,
    scales: Option<&Matrix>,
    position: usize,
) {
    let x = &operands.rows;
    // SAFETY: the caller's promise.
    unsafe {
        let Some(scales) = scales.filter(|_| header.dtype != dtype_code(x.dtype)) else {
            operands.scales.zip(scales).inspect(|(given, scales)| copy_row(given, token, scales, position));
            return copy_row(x, token, rows, position);
        };
        let is = |format: ScaleFormat| header.scale_format == format as u32;
        fill_rows(scales, position..position + 1, 0);
        for (block, cast) in entry_mut(rows.at::<u8>(position, 0) as u64, 0, x.cols).chunks_mut(BLOCK).enumerate() {
            let values = &mut [0.0; BLOCK][..cast.len()];
            x.read_floats(token, block * BLOCK, values);
            let scale = cast_block(values, cast, !is(ScaleFormat::Plain));
            if is(ScaleFormat::Packed) {
                *scales.at::<u8>(position, 0).add(block) = (scale.to_bits() >> 23) as u8;
            } else {
                *scales.at(position, block) = scale;
            }
        }
    }
}

impl Job<'_> {
    fn buffer_scales(&self, rank: usize) -> Matrix {
        let (address, cols) = (self.part(rank, self.step.layout.scales) as usize, self.step.header.scales as usize);
        Matrix { address, dtype: DType::F32, rows: self.step.layout.capacity as usize, cols, row_stride: cols }
    }

    /// # Safety
    /// As for [`work`](super::work).
    pub(super) unsafe fn stage(&self) {
        let (step, operands, own, top_k) = (self.step, self.operands, self.step.comm.rank as usize, self.top_k());
        let (rows, scales) = (self.buffer_rows(own), self.buffer_scales(own));
        // SAFETY: the caller's promise, and each token has its own position in the buffer.
        self.for_each(0..step.share(step.header.tokens), |position| unsafe {
            let (token, mut weights) = (step.first_token() + position, [0.0; MAX_TOP_K]);
            let weights = &mut weights[..step.header.id_columns()];
            operands.weights.inspect(|given| given.read_floats(token, 0, weights));
            let staged = entry_mut::<Slot>(self.part(own, step.layout.slots), position, step.staged_slots());
            let (staged, meta) = staged.split_at_mut(top_k + step.header.carried as usize);
            if !meta.is_empty() {
                meta.copy_from_slice(entry(step.tables.metadata, token, meta.len()));
            }
            staged[..top_k].copy_from_slice(entry(step.tables.slots, token, top_k));
            for (index, carried) in staged[top_k..].iter_mut().enumerate() {
                carried.expert = step.comm.expert(operands.ids.map_or(-1, |ids| ids.index(token, index)));
            }
            staged.iter_mut().rev().zip(weights.iter().rev()).for_each(|(slot, &weight)| slot.weight = weight);
            if staged[..top_k].iter().any(|slot| slot.expert >= 0) {
                put_row(&step.header, operands, token, &rows, Some(&scales), position);
            }
        });
        if let Some(totals) = operands.relay_counts.filter(|_| step.starts_route()) {
            // SAFETY: the caller's promise, and a buffer has room for the counts of the most source ranks.
            unsafe {
                let totals = entry::<u32>(totals.address as u64, 0, totals.rows * totals.cols);
                entry_mut(step.comm.relay_counts(own, self.number), 0, totals.len()).copy_from_slice(totals);
            }
        }
    }

    /// # Safety
    /// As for [`work`](super::work).
    pub(super) unsafe fn pull(&self) {
        let comm = &self.step.comm;
        // SAFETY: the caller's promise, and the tokens of all sources have rows of their own.
        unsafe {
            for source in self.unmasked() {
                let tokens = (*comm.control(comm.rank as usize)).headers[self.number as usize % DEPTH][source].tokens;
                self.for_each(0..self.step.share(tokens), |position| self.pull_token(source, position));
            }
            if self.step.header.round == 0 {
                self.fill_the_rest();
            }
            self.clear_masked();
        }
    }

    /// # Safety
    /// As for [`work`](super::work), and no other thread has this token.
    unsafe fn pull_token(&self, source: usize, position: usize) {
        let (step, out, top_k) = (self.step, self.operands, self.top_k());
        let (comm, tables, experts) = (&step.comm, &step.tables, step.comm.local_experts as usize);
        // SAFETY: the caller's promise.
        unsafe {
            let staged = entry::<Slot>(self.part(source, step.layout.slots), position, step.staged_slots());
            let (staged, meta) = staged.split_at(top_k + step.header.carried as usize);
            let slots = &staged[..top_k];
            let Some(first) = slots.iter().position(|slot| comm.local(slot.expert).is_some()) else { return };
            let recv_index = entry::<u32>(tables.first_of_rank, source, 1)[0] + slots[first].token_offset;
            let from = Origin { rank: source as u32, token: (step.first_token() + position) as u32 };
            // The tables order tokens by relay rank, and the results order them by source rank.
            let (origin, token, earlier) = match meta.first().map(|meta| ptr::from_ref(meta).cast::<Metadata>().read())
            {
                Some(Metadata { rank, token, .. }) => {
                    let shifts = entry::<u32>(tables.shifts, rank as usize, 1 + experts);
                    (Origin { rank, token }, recv_index.wrapping_add(shifts[0]) as usize, &shifts[1..])
                }
                None => (from, recv_index as usize, entry(tables.earlier_rows, source, experts)),
            };
            if step.is(Kind::Dispatch) {
                entry_mut(tables.origins, recv_index as usize, 1)[0] = from;
            }
            for (index, slot) in slots.iter().enumerate() {
                let local = comm.local(slot.expert);
                let row = local.map(|expert| match tables.alignment {
                    0 => token,
                    _ => {
                        let first: u32 = entry(tables.first_of_expert, expert, 1)[0];
                        earlier[expert].wrapping_add(first + slot.expert_offset) as usize
                    }
                });
                if step.is(Kind::Dispatch) {
                    entry_mut(tables.rows, recv_index as usize, top_k)[index] = row.map_or(-1, |row| row as i32);
                }
                if let Some((weights, row)) = out.weights.zip(row).filter(|_| tables.alignment != 0) {
                    *weights.at(0, row) = slot.weight;
                }
                if let Some(row) = row.filter(|_| tables.alignment != 0 || index == first) {
                    copy_row(&self.buffer_rows(source), position, &out.rows, row);
                    let scales = self.buffer_scales(source);
                    self.write_scales(row, |column| *scales.at(position, column));
                }
            }
            let shown = &staged[staged.len() - step.header.id_columns()..];
            for (index, slot) in shown.iter().enumerate().filter(|_| tables.alignment == 0) {
                let local = comm.local(slot.expert);
                let weight = if local.is_some() || out.output.all_weights != 0 { slot.weight } else { 0.0 };
                out.ids.inspect(|ids| ids.set_index(token, index, local.map_or(-1, |expert| expert as i32)));
                out.weights.inspect(|weights| *weights.at(token, index) = weight);
            }
            if step.is(Kind::Dispatch) {
                self.record_token(token, origin, entry(tables.rows, recv_index as usize, top_k));
            }
        }
    }

    /// # Safety
    /// The outputs have this row, and no other thread is writing it.
    unsafe fn write_scales(&self, row: usize, bits: impl Fn(usize) -> u32) {
        let Some(scales) = self.operands.scales else { return };
        let block = self.operands.output.scale_block.max(1) as usize;
        for column in 0..scales.cols {
            // SAFETY: the caller's promise, and the scales fill whole blocks.
            unsafe { *scales.at(row / block * block, column * block + row % block) = bits(column) };
        }
    }

    /// Writes the counts, the offsets and the padding, and marks the remaining rows as unused.
    ///
    /// # Safety
    /// As for [`work`](super::work).
    unsafe fn fill_the_rest(&self) {
        let (comm, tables, out) = (&self.step.comm, &self.step.tables, self.operands);
        // SAFETY: the caller's promise.
        unsafe {
            let counts = entry::<u32>(tables.counts, 0, comm.local_experts as usize);
            let offsets = match tables.alignment {
                0 => &(0..=comm.world_ranks as usize).map(|source| self.tokens_before(source)).collect::<Vec<_>>(),
                _ => entry::<u32>(tables.first_of_expert, 0, counts.len() + 1),
            };
            for (matrix, values) in [(out.counts, counts), (out.offsets, offsets)] {
                let Some(matrix) = matrix else { continue };
                values.iter().enumerate().for_each(|(index, &value)| matrix.set_index(0, index, value as i32));
            }
            self.record_route();
            let pads = tables.alignment != 0 && out.output.leaves_gaps == 0;
            for (expert, count) in counts.iter().enumerate().filter(|_| pads) {
                self.clear((offsets[expert] + count) as usize..offsets[expert + 1] as usize, true);
            }
            self.clear(offsets[offsets.len() - 1] as usize..out.rows.rows, out.output.clears_spare != 0);
        }
    }

    /// Clears the rows of a route whose sources have been masked since it was made.
    ///
    /// # Safety
    /// As for [`work`](super::work).
    unsafe fn clear_masked(&self) {
        let (tables, ranks) = (&self.step.tables, self.step.comm.ranks as usize);
        // SAFETY: the caller's promise.
        unsafe {
            let first = entry::<u32>(tables.first_of_rank, 0, ranks + 1);
            let tokens =
                (0..ranks).filter(|&rank| self.masked[rank] != 0).flat_map(|rank| first[rank]..first[rank + 1]);
            for &row in tokens.flat_map(|token| entry::<i32>(tables.rows, token as usize, self.top_k())) {
                if let Ok(row) = usize::try_from(row) {
                    self.clear(row..row + 1, true);
                }
            }
        }
    }

    /// Sets the rows' ids to -1 and their weights to 0. With `values`, also zeroes the rows and their scales.
    ///
    /// # Safety
    /// The outputs have these rows.
    unsafe fn clear(&self, rows: Range<usize>, values: bool) {
        let out = self.operands;
        let as_column = |weights: Matrix| Matrix { cols: 1, row_stride: 1, ..weights };
        let weights = if self.step.tables.alignment == 0 { out.weights } else { out.weights.map(as_column) };
        let zeroed = [weights, Some(out.rows).filter(|_| values)];
        // SAFETY: the caller's promise.
        unsafe {
            out.ids.inspect(|ids| fill_rows(ids, rows.clone(), 0xff));
            zeroed.iter().flatten().for_each(|matrix| fill_rows(matrix, rows.clone(), 0));
            rows.filter(|_| values).for_each(|row| self.write_scales(row, |_| 0));
        }
    }
}

//! Describes a new route to its caller, in the forms that `ReceivedExtras` lists.

use super::job::{Job, entry, entry_mut};
use crate::exchange::layout::Origin;

impl Job<'_> {
    /// The tokens from all sources below `source`.
    ///
    /// # Safety
    /// As for [`work`](super::work).
    pub(super) unsafe fn tokens_before(&self, source: usize) -> u32 {
        let (comm, tables) = (&self.step.comm, &self.step.tables);
        let (table, columns) =
            if comm.spans_nodes() { (tables.starts, 1 + comm.local_experts) } else { (tables.first_of_rank, 1) };
        // SAFETY: the caller's promise.
        unsafe { entry(table, source, columns as usize)[0] }
    }

    /// # Safety
    /// As for [`work`](super::work), and no other thread has this token.
    pub(super) unsafe fn record_token(&self, token: usize, origin: Origin, rows: &[i32]) {
        let (records, top_k) = (&self.operands.records, self.top_k());
        // SAFETY: the caller's promise.
        unsafe {
            for &row in rows.iter().filter(|&&row| row >= 0 && records.source_tokens != 0) {
                entry_mut(records.source_tokens, row as usize, 1)[0] = origin.token;
            }
            if records.sources != 0 {
                let last = rows.iter().rposition(|&row| row >= 0).unwrap_or(0);
                let (names, slots) = entry_mut::<i32>(records.sources, token, 2 + top_k).split_at_mut(2);
                names[0] = origin.rank.wrapping_mul(records.batch_stride).wrapping_add(origin.token) as i32;
                names[1] = (origin.rank as usize * top_k + last) as i32;
                slots.copy_from_slice(rows);
            }
        }
    }

    /// # Safety
    /// As for [`work`](super::work).
    pub(super) unsafe fn record_route(&self) {
        let (comm, tables, records) = (&self.step.comm, &self.step.tables, &self.operands.records);
        let (ranks, experts) = (comm.world_ranks as usize, comm.local_experts as usize);
        // SAFETY: the caller's promise.
        unsafe {
            let output = |address, len| if address == 0 { &mut [][..] } else { entry_mut::<u32>(address, 0, len) };
            let (counts, first) =
                (entry::<u32>(tables.counts, 0, experts), entry(tables.first_of_expert, 0, experts + 1));
            for (tally, &count) in output(records.tally, experts).iter_mut().zip(counts) {
                *tally = tally.wrapping_add(count);
            }
            for (rank, end) in output(records.rank_ends, ranks).iter_mut().enumerate() {
                *end = self.tokens_before(rank + 1);
            }
            for (expert, end) in output(records.expert_ends, experts).iter_mut().enumerate() {
                *end = if tables.alignment == 0 { first[expert + 1] } else { first[expert] + counts[expert] };
            }
            let earlier = |rank, expert: usize| match comm.spans_nodes() {
                true => entry(tables.starts, rank, 1 + experts)[1 + expert],
                false => (if rank < ranks { entry(tables.earlier_rows, rank, experts) } else { counts })[expert],
            };
            for index in (0..experts * ranks).filter(|_| records.spans != 0) {
                let [begin, end]: [u32; 2] = [0, 1].map(|next| earlier(index % ranks + next, index / ranks));
                entry_mut(records.spans, index, 1)[0] = u64::from(begin) << 32 | u64::from(end.wrapping_sub(begin));
            }
        }
    }
}

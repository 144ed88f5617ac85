//! What comes before a phase moves rows: the wait, the comparison of headers, and working out a route.

use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Duration;

use super::job::{entry, entry_mut};
use crate::exchange::fault::{Cause, Excess};
use crate::exchange::intranode::notifier::FailureNotifier;
use crate::exchange::layout::{Comm, DEPTH, Fault, GRACE, Header, Operands, Slot, Step, Totals};
use crate::exchange::protocol::{Phase, Rank, Word, World};
use crate::exchange::waiter::Waiter;
use crate::runtime::MAX_TOP_K;

pub(crate) struct Windows<'a> {
    comm: &'a Comm,
    notifier: &'a FailureNotifier,
    waiter: Waiter,
}

impl Windows<'_> {
    fn word(&self, word: Word) -> &AtomicU64 {
        let control = |rank| self.comm.control(rank);
        // SAFETY: by the contract of `rank` the windows are mapped, and these words are only accessed atomically.
        unsafe {
            AtomicU64::from_ptr(match word {
                Word::Ready { at, of } => &raw mut (*control(at)).ready[of],
                Word::Done { at, of } => &raw mut (*control(at)).done[of],
                Word::Busy(rank) => &raw mut (*control(rank)).busy,
                Word::MaskedBy { at, of } => &raw mut (*control(at)).masked_by[of],
            })
        }
    }
}

impl World for Windows<'_> {
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.notifier.status.gone(rank).load(Ordering::Acquire) != 0
    }

    fn timeout(&self) -> Duration {
        self.notifier.status.timeout() + if self.comm.spans_nodes() { GRACE } else { Duration::ZERO }
    }

    fn pause(&mut self, waited: Duration) -> Result<Duration, Box<Fault>> {
        let waited = self.waiter.pause(waited).filter(|_| !self.is_gone(self.comm.rank as usize));
        waited.ok_or_else(|| Fault::new(Cause::Interrupted, []))
    }
}

/// # Safety
/// The windows and the mask table of `comm` are valid, and no other thread is acting as this rank.
pub(crate) unsafe fn rank<'a>(comm: &'a Comm, notifier: &'a FailureNotifier) -> Rank<'a, Windows<'a>> {
    let (rank, ranks) = (comm.rank as usize, comm.ranks as usize);
    // SAFETY: the caller's promise, and other ranks never touch this part of a window.
    let progress = unsafe { &mut (*comm.control(rank)).progress };
    // SAFETY: the caller's promise.
    let table = (comm.mask_table != 0).then(|| unsafe { entry_mut(comm.mask_table, 0, ranks) });
    let world = Windows { comm, notifier, waiter: Waiter::new() };
    Rank { world, progress, rank, ranks, masks: comm.masks != 0, table }
}

type Passed = Result<(), Box<Fault>>;

/// Waits until a phase may use its buffers.
///
/// # Safety
/// As for [`rank`], and the step's tables and the operands are valid host memory.
pub(crate) unsafe fn open(step: &Step, phase: Phase, operands: &Operands, notifier: &FailureNotifier) -> Passed {
    let (comm, own) = (&step.comm, step.comm.rank as usize);
    // SAFETY: the caller's promise. Once the phase is open, this rank may use its buffer and its headers.
    unsafe {
        let mut me = rank(comm, notifier);
        let waited = me.progress.wait_ns;
        let number = me.open(phase, step.may_mask())?;
        let header_of = |of: usize, at: usize| &raw mut (*comm.control(at)).headers[number as usize % DEPTH][of];
        if phase == Phase::Send {
            let follows = !step.starts_route() && !step.is_barrier();
            let route: u32 = if follows { entry(step.tables.id, 0, 1)[0] } else { 0 };
            let (age, rejoined) = (((number + 1) as u32).wrapping_sub(route), me.progress.rejoined);
            if follows && rejoined != 0 && u64::from(age) > number + 1 - rejoined {
                return Err(Fault::new(Cause::Stale, []));
            }
            let header = Header { route, number: number as u32, ..step.header };
            me.unmasked().chain([own]).for_each(|peer| *header_of(own, peer) = header);
            if step.starts_route() {
                let counts = entry_mut(comm.buffer(own, number) as u64, 0, (comm.experts + comm.ranks) as usize);
                place_slots(step, operands, counts)?;
            }
            return Ok(());
        }
        for peer in (0..me.ranks).filter(|_| step.waits != 0) {
            let total = &mut entry_mut::<u64>(step.waits, comm.members[peer].into(), 1)[0];
            *total = total.wrapping_add((me.progress.wait_ns[peer] - waited[peer]) * u64::from(comm.local_experts));
        }
        for peer in me.unmasked() {
            if let Some((field, mine, theirs)) = (*header_of(own, own)).disagreement(&*header_of(peer, own)) {
                return Err(Fault::disagreement(peer, field, mine, theirs));
            }
        }
        if step.starts_route() {
            let most_tokens = me.unmasked().map(|peer| (*header_of(peer, own)).tokens).max().unwrap_or(0);
            entry_mut(step.tables.id, 0, 2).copy_from_slice(&[(number as u32).wrapping_add(1), most_tokens]);
            let totals = Totals { most_tokens, ..lay_out_rows(step, number, &me.progress.masked) };
            let counts = entry(step.tables.counts, 0, comm.local_experts as usize);
            (*notifier.status.block()).totals = totals;
            (&mut (*notifier.status.block()).counts)[..counts.len()].copy_from_slice(counts);
            check_capacity(step, totals, counts)?;
        }
    }
    Ok(())
}

fn check_capacity(step: &Step, totals: Totals, counts: &[u32]) -> Passed {
    let fullest = counts.iter().copied().max().filter(|_| step.tables.expert_rows != 0).unwrap_or(0);
    let bounds = [
        (Excess::Tokens, step.token_capacity, totals.tokens),
        (Excess::Rows, step.row_capacity, totals.rows),
        (Excess::ExpertRows, step.tables.expert_rows, fullest),
        (Excess::Batch, step.most_tokens, totals.most_tokens),
    ];
    let exceeded = bounds.into_iter().find(|&(_, capacity, needed)| needed > capacity);
    exceeded.map_or(Ok(()), |(excess, capacity, needed)| Err(Fault::overflow(excess, capacity, needed)))
}

/// The ids that route a token.
///
/// # Safety
/// The operands are valid.
unsafe fn routing_ids(step: &Step, operands: &Operands, token: usize, ids: &mut [i64]) -> Passed {
    let (ranks, each) = (step.comm.ranks as usize, step.comm.rank_experts as usize);
    if let Some(destinations) = operands.destinations {
        // SAFETY: the caller's promise.
        let mut wanted = (0..ranks).filter(|&rank| unsafe { *destinations.at::<u8>(token, rank) } != 0);
        ids.fill_with(|| wanted.next().map_or(-1, |rank| (rank * each) as i64));
        return wanted.next().map_or(Ok(()), |_| Err(Fault::overflow(Excess::Destinations, ids.len() as u32, 0)));
    }
    for (index, id) in ids.iter_mut().enumerate() {
        // SAFETY: likewise.
        *id = operands.ids.map_or(-1, |given| unsafe { given.index(token, index) });
    }
    Ok(())
}

/// Gives each slot of the batch its offsets, and counts the slots of each expert and then the tokens of each rank.
///
/// # Safety
/// The operands and the step's tables are valid.
unsafe fn place_slots(step: &Step, operands: &Operands, counts: &mut [u32]) -> Passed {
    let (comm, ids) = (&step.comm, &mut [0; MAX_TOP_K][..step.header.top_k as usize]);
    counts.fill(0);
    let (of_expert, of_rank) = counts.split_at_mut(comm.experts as usize);
    for token in 0..step.header.tokens as usize {
        let mut visited = 0u128;
        // SAFETY: the caller's promise.
        unsafe { routing_ids(step, operands, token, ids) }?;
        // SAFETY: likewise.
        for (slot, &id) in unsafe { entry_mut::<Slot>(step.tables.slots, token, ids.len()) }.iter_mut().zip(&*ids) {
            *slot = Slot { expert: comm.expert(id), ..Slot::default() };
            let Some(rank) = comm.rank_of(slot.expert) else { continue };
            of_rank[rank] += u32::from(visited >> rank & 1 == 0);
            visited |= 1 << rank;
            (slot.token_offset, slot.expert_offset) = (of_rank[rank] - 1, of_expert[id as usize]);
            of_expert[id as usize] += 1;
        }
    }
    if let Some(given) = operands.counts {
        // SAFETY: likewise.
        of_expert.iter_mut().enumerate().for_each(|(expert, count)| *count = unsafe { given.index(0, expert) } as u32);
    }
    Ok(())
}

/// Fills the tables that say where each source's rows go. Counts that a caller has given may be anything.
///
/// # Safety
/// The step's tables are valid, and every rank that is not masked has sent this step.
unsafe fn lay_out_rows(step: &Step, number: u64, masked: &[u32]) -> Totals {
    let (comm, tables) = (&step.comm, &step.tables);
    let [own, ranks, experts, first] =
        [comm.rank, comm.ranks, comm.local_experts, comm.first_expert].map(|n| n as usize);
    // SAFETY: the caller's promise.
    unsafe {
        let (first_of_rank, counts) =
            (entry_mut(tables.first_of_rank, 0, ranks + 1), entry_mut(tables.counts, 0, experts));
        first_of_rank[0] = 0;
        counts.fill(0u32);
        for source in 0..ranks {
            entry_mut(tables.earlier_rows, source, experts).copy_from_slice(counts);
            first_of_rank[source + 1] = first_of_rank[source];
            if masked[source] == 0 {
                let theirs = entry::<u32>(comm.buffer(source, number) as u64, 0, comm.experts as usize + ranks);
                first_of_rank[source + 1] += theirs[comm.experts as usize + own];
                counts.iter_mut().zip(&theirs[first..]).for_each(|(count, &more)| *count = count.wrapping_add(more));
            }
        }
        let first_of_expert = entry_mut(tables.first_of_expert, 0, experts + 1);
        first_of_expert[0] = 0;
        for (expert, &count) in counts.iter().enumerate() {
            let rows = count.div_ceil(tables.rounding).wrapping_mul(tables.rounding);
            let rows = if tables.expert_rows != 0 { tables.expert_rows } else { rows };
            first_of_expert[expert + 1] = rows.wrapping_add(first_of_expert[expert]);
            (*comm.control(own)).expert_load[expert] += u64::from(count);
        }
        let tokens = first_of_rank[ranks];
        let rows = if tables.alignment == 0 { tokens } else { first_of_expert[experts] };
        Totals { tokens, slots: counts.iter().copied().fold(0, u32::wrapping_add), rows, most_tokens: 0 }
    }
}

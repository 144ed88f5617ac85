//! What comes before a half moves rows: the wait, the comparison of headers, and working out a route.

use std::{
    sync::atomic::{AtomicU64, Ordering, fence},
    time::Duration,
};

use super::{entry, entry_mut};
use crate::{
    error::Result,
    exchange::{
        fault::Cause,
        layout::{DEPTH, Fault, Header, Slot, Step, Team, Totals},
        notices::Notices,
        operands::Operands,
        protocol::{Half, Rank, Word, World},
        wait::Waiter,
    },
    operand::Matrix,
};

pub(super) struct Windows<'a> {
    team: &'a Team,
    notices: &'a Notices,
    waiter: Waiter,
}

impl Windows<'_> {
    fn word(&self, word: Word) -> &AtomicU64 {
        let control = |rank| self.team.control(rank);
        // SAFETY: by the contract of `rank` the windows are mapped, and these words are only accessed atomically.
        unsafe {
            AtomicU64::from_ptr(match word {
                Word::Ready { at, of } => &raw mut (*control(at)).ready[of],
                Word::Done { at, of } => &raw mut (*control(at)).done[of],
                Word::Busy(rank) => &raw mut (*control(rank)).busy,
                Word::EvictedBy(rank) => &raw mut (*control(rank)).evicted_by,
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
        self.notices.panel.gone(rank).load(Ordering::Acquire) != 0
    }

    fn timeout(&self) -> Duration {
        self.notices.panel.timeout()
    }

    fn pause(&mut self, waited: Duration) -> std::result::Result<Duration, Box<Fault>> {
        let waited = self.waiter.pause(waited).filter(|_| !self.is_gone(self.team.rank as usize));
        waited.ok_or_else(|| Fault::new(Cause::Interrupted, []))
    }
}

/// # Safety
/// The team's windows are mapped, and no other thread is acting as this rank.
pub(super) unsafe fn rank<'a>(step: &'a Step, notices: &'a Notices) -> Rank<'a, Windows<'a>> {
    let (team, rank) = (&step.team, step.team.rank as usize);
    // SAFETY: the caller's promise, and other ranks never touch this part of a window.
    let progress = unsafe { &mut (*team.control(rank)).progress };
    let world = Windows { team, notices, waiter: Waiter::new() };
    Rank { world, progress, rank, ranks: team.ranks as usize, masks: team.masks != 0 }
}

/// Waits until a half may use its buffers.
///
/// # Safety
/// As for [`rank`], and the step's tables and the operands are valid host memory.
pub(in crate::exchange) unsafe fn open(step: &Step, half: Half, operands: &Operands, notices: &Notices) -> Result<()> {
    // SAFETY: the caller's promise.
    if let Err(fault) = unsafe { pass(step, half, operands, notices) } {
        notices.fail(&fault);
        return notices.check();
    }
    Ok(())
}

/// # Safety
/// As for [`open`].
unsafe fn pass(step: &Step, half: Half, operands: &Operands, notices: &Notices) -> std::result::Result<(), Box<Fault>> {
    let (team, own) = (&step.team, step.team.rank as usize);
    // SAFETY: the caller's promise. Once the half is open, so are its buffer and its place for headers.
    unsafe {
        let mut me = rank(step, notices);
        let number = me.open(half, step.may_mask())?;
        let header_of = |of: usize, at: usize| &raw mut (*team.control(at)).headers[number as usize % DEPTH][of];
        if half == Half::Send {
            let route = if step.starts_route() { 0 } else { entry(step.tables.id, 0, 1)[0] };
            me.unmasked().for_each(|peer| *header_of(own, peer) = Header { route, ..step.header });
            if let Some(ids) = operands.ids.filter(|_| step.starts_route()) {
                let counts = entry_mut(team.buffer(own, number) as u64, 0, (team.experts + team.ranks) as usize);
                place_slots(step, &ids, counts);
            }
            return Ok(());
        }
        let mine = (*header_of(own, own)).agreed();
        for peer in me.unmasked() {
            let theirs = (*header_of(peer, own)).agreed();
            if let Some(field) = (0..mine.len()).find(|&field| mine[field] != theirs[field]) {
                let fault = Fault::new(Cause::Disagreement, [peer]);
                return Err(Box::new(Fault {
                    field: field as u32,
                    mine: mine[field],
                    theirs: theirs[field],
                    ..*fault
                }));
            }
        }
        if step.starts_route() {
            let most_tokens = me.unmasked().map(|peer| (*header_of(peer, own)).tokens).max().unwrap_or(0);
            *notices.panel.totals() = Totals { most_tokens, ..lay_out_rows(step, number, &me.progress.masked) };
        }
    }
    Ok(())
}

/// Gives each slot of the whole batch its places, and counts slots for each expert and then tokens for each rank.
///
/// # Safety
/// The ids and the step's tables are valid.
unsafe fn place_slots(step: &Step, ids: &Matrix, counts: &mut [u32]) {
    let team = &step.team;
    counts.fill(0);
    let (of_expert, of_rank) = counts.split_at_mut(team.experts as usize);
    for token in 0..ids.rows {
        let mut visited = 0u128;
        // SAFETY: the caller's promise.
        for (index, slot) in unsafe { entry_mut::<Slot>(step.tables.slots, token, ids.cols) }.iter_mut().enumerate() {
            // SAFETY: likewise.
            let id = unsafe { ids.index(token, index) };
            *slot = Slot {
                expert: if (0..i64::from(team.experts)).contains(&id) { id as i32 } else { -1 },
                ..Slot::default()
            };
            let Some(rank) = team.rank_of(slot.expert) else { continue };
            of_rank[rank] += u32::from(visited >> rank & 1 == 0);
            visited |= 1 << rank;
            (slot.token_place, slot.expert_place) = (of_rank[rank] - 1, of_expert[id as usize]);
            of_expert[id as usize] += 1;
        }
    }
}

/// Fills the tables that say where each source's rows go.
///
/// # Safety
/// The step's tables are valid, and every rank that is not masked has sent this step.
unsafe fn lay_out_rows(step: &Step, number: u64, masked: &[u32]) -> Totals {
    let (team, tables) = (&step.team, &step.tables);
    let [own, ranks, experts, first] =
        [team.rank, team.ranks, team.local_experts, team.first_expert].map(|n| n as usize);
    // SAFETY: the caller's promise.
    unsafe {
        let (first_of_rank, counts) =
            (entry_mut(tables.first_of_rank, 0, ranks + 1), entry_mut(tables.counts, 0, experts));
        entry_mut(tables.id, 0, 1)[0] = (number as u32).wrapping_add(1);
        first_of_rank[0] = 0;
        counts.fill(0u32);
        for source in 0..ranks {
            entry_mut(tables.earlier_rows, source, experts).copy_from_slice(counts);
            first_of_rank[source + 1] = first_of_rank[source];
            if masked[source] == 0 {
                let theirs = entry::<u32>(team.buffer(source, number) as u64, 0, team.experts as usize + ranks);
                first_of_rank[source + 1] += theirs[team.experts as usize + own];
                counts.iter_mut().zip(&theirs[first..]).for_each(|(count, more)| *count += more);
            }
        }
        let first_of_expert = entry_mut(tables.first_of_expert, 0, experts + 1);
        first_of_expert[0] = 0;
        for (expert, &count) in counts.iter().enumerate() {
            first_of_expert[expert + 1] = first_of_expert[expert] + count.next_multiple_of(tables.alignment.max(1));
            (*team.control(own)).expert_load[expert] += u64::from(count);
        }
        let tokens = first_of_rank[ranks];
        let rows = if tables.alignment == 0 { tokens } else { first_of_expert[experts] };
        Totals { tokens, slots: counts.iter().sum(), rows, most_tokens: 0 }
    }
}

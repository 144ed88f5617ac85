//! What comes before a half moves rows: the wait, the comparison of headers, and working out a route.

use std::{
    sync::atomic::{AtomicU64, Ordering, fence},
    time::Duration,
};

use super::job::{entry, entry_mut};
use crate::{
    base::error::Result,
    exchange::{
        fault::{Cause, Excess},
        intranode::notifier::Notices,
        layout::{DEPTH, Fault, GRACE, Header, Operands, Slot, Step, Team, Totals},
        protocol::{Half, Rank, Word, World},
        waiter::Waiter,
    },
    runtime::argument::MAX_TOP_K,
};

pub(crate) struct Windows<'a> {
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
                Word::Shut { at, of } => &raw mut (*control(at)).shut_by[of],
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
        self.notices.panel.timeout() + if self.team.has_guests() { GRACE } else { Duration::ZERO }
    }

    fn pause(&mut self, waited: Duration) -> std::result::Result<Duration, Box<Fault>> {
        let waited = self.waiter.pause(waited).filter(|_| !self.is_gone(self.team.rank as usize));
        waited.ok_or_else(|| Fault::new(Cause::Interrupted, []))
    }
}

/// # Safety
/// The team's windows and its table of masks are valid, and no other thread is acting as this rank.
pub(crate) unsafe fn rank<'a>(team: &'a Team, notices: &'a Notices) -> Rank<'a, Windows<'a>> {
    let (rank, ranks) = (team.rank as usize, team.ranks as usize);
    // SAFETY: the caller's promise, and other ranks never touch this part of a window.
    let progress = unsafe { &mut (*team.control(rank)).progress };
    // SAFETY: the caller's promise.
    let table = (team.mask_table != 0).then(|| unsafe { entry_mut(team.mask_table, 0, ranks) });
    let world = Windows { team, notices, waiter: Waiter::new() };
    Rank { world, progress, rank, ranks, masks: team.masks != 0, table }
}

/// Waits until a half may use its buffers.
///
/// # Safety
/// As for [`rank`], and the step's tables and the operands are valid host memory.
pub(crate) unsafe fn open(step: &Step, half: Half, operands: &Operands, notices: &Notices) -> Result<()> {
    // SAFETY: the caller's promise.
    if let Err(fault) = unsafe { pass(step, half, operands, notices) } {
        notices.fail(&fault);
        return notices.check();
    }
    Ok(())
}

type Passed = std::result::Result<(), Box<Fault>>;

/// # Safety
/// As for [`open`].
unsafe fn pass(step: &Step, half: Half, operands: &Operands, notices: &Notices) -> Passed {
    let (team, own) = (&step.team, step.team.rank as usize);
    // SAFETY: the caller's promise. Once the half is open, so are its buffer and its place for headers.
    unsafe {
        let mut me = rank(team, notices);
        let waited = me.progress.wait_ns;
        let number = me.open(half, step.may_mask())?;
        let header_of = |of: usize, at: usize| &raw mut (*team.control(at)).headers[number as usize % DEPTH][of];
        if half == Half::Send {
            let follows = !step.starts_route() && !step.signals();
            let route: u32 = if follows { entry(step.tables.id, 0, 1)[0] } else { 0 };
            let (age, rejoined) = (((number + 1) as u32).wrapping_sub(route), me.progress.rejoined);
            if follows && rejoined != 0 && u64::from(age) > number + 1 - rejoined {
                return Err(Fault::new(Cause::Stale, []));
            }
            let header = Header { route, number: number as u32, ..step.header };
            me.unmasked().chain([own]).for_each(|peer| *header_of(own, peer) = header);
            if step.starts_route() {
                let counts = entry_mut(team.buffer(own, number) as u64, 0, (team.experts + team.ranks) as usize);
                place_slots(step, operands, counts)?;
            }
            return Ok(());
        }
        for peer in (0..me.ranks).filter(|_| step.waits != 0) {
            let total = &mut entry_mut::<u64>(step.waits, team.members[peer].into(), 1)[0];
            *total = total.wrapping_add((me.progress.wait_ns[peer] - waited[peer]) * u64::from(team.local_experts));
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
            let counts = entry(step.tables.counts, 0, team.local_experts as usize);
            *notices.panel.totals() = totals;
            notices.panel.counts().copy_from(counts.as_ptr(), counts.len());
            check_room(step, totals, counts)?;
        }
    }
    Ok(())
}

fn check_room(step: &Step, totals: Totals, counts: &[u32]) -> Passed {
    let fullest = counts.iter().copied().max().filter(|_| step.tables.expert_rows != 0).unwrap_or(0);
    let bounds = [
        (Excess::Tokens, step.room_tokens, totals.tokens),
        (Excess::Rows, step.room_rows, totals.rows),
        (Excess::ExpertRows, step.tables.expert_rows, fullest),
        (Excess::Batch, step.most_tokens, totals.most_tokens),
    ];
    let exceeded = bounds.into_iter().find(|&(_, room, needed)| needed > room);
    exceeded.map_or(Ok(()), |(excess, room, needed)| Err(Fault::overflow(excess, room, needed)))
}

/// The ids that route a token.
///
/// # Safety
/// The operands are valid.
unsafe fn routing_ids(step: &Step, operands: &Operands, token: usize, ids: &mut [i64]) -> Passed {
    let (ranks, each) = (step.team.ranks as usize, step.team.rank_experts as usize);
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

/// Gives each slot of the whole batch its places, and counts slots for each expert and then tokens for each rank.
///
/// # Safety
/// The operands and the step's tables are valid.
unsafe fn place_slots(step: &Step, operands: &Operands, counts: &mut [u32]) -> Passed {
    let (team, ids) = (&step.team, &mut [0; MAX_TOP_K][..step.header.top_k as usize]);
    counts.fill(0);
    let (of_expert, of_rank) = counts.split_at_mut(team.experts as usize);
    for token in 0..step.header.tokens as usize {
        let mut visited = 0u128;
        // SAFETY: the caller's promise.
        unsafe { routing_ids(step, operands, token, ids) }?;
        // SAFETY: likewise.
        for (slot, &id) in unsafe { entry_mut::<Slot>(step.tables.slots, token, ids.len()) }.iter_mut().zip(&*ids) {
            *slot = Slot { expert: team.expert(id), ..Slot::default() };
            let Some(rank) = team.rank_of(slot.expert) else { continue };
            of_rank[rank] += u32::from(visited >> rank & 1 == 0);
            visited |= 1 << rank;
            (slot.token_place, slot.expert_place) = (of_rank[rank] - 1, of_expert[id as usize]);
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
    let (team, tables) = (&step.team, &step.tables);
    let [own, ranks, experts, first] =
        [team.rank, team.ranks, team.local_experts, team.first_expert].map(|n| n as usize);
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
                let theirs = entry::<u32>(team.buffer(source, number) as u64, 0, team.experts as usize + ranks);
                first_of_rank[source + 1] += theirs[team.experts as usize + own];
                counts.iter_mut().zip(&theirs[first..]).for_each(|(count, &more)| *count = count.wrapping_add(more));
            }
        }
        let first_of_expert = entry_mut(tables.first_of_expert, 0, experts + 1);
        first_of_expert[0] = 0;
        for (expert, &count) in counts.iter().enumerate() {
            let rows = count.div_ceil(tables.rounding).wrapping_mul(tables.rounding);
            let rows = if tables.expert_rows != 0 { tables.expert_rows } else { rows };
            first_of_expert[expert + 1] = rows.wrapping_add(first_of_expert[expert]);
            (*team.control(own)).expert_load[expert] += u64::from(count);
        }
        let tokens = first_of_rank[ranks];
        let rows = if tables.alignment == 0 { tokens } else { first_of_expert[experts] };
        Totals { tokens, slots: counts.iter().copied().fold(0, u32::wrapping_add), rows, most_tokens: 0 }
    }
}

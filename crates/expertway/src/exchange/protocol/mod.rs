//! Who may touch a buffer when. The CPU back end runs this code, and `protocol.cuh` follows it line by line.
//!
//! Ranks go through the same numbered steps, and each step has two phases:
//!
//! - **Send** waits until every rank has received the step that last used this buffer, writes, and raises `ready`.
//! - **Receive** waits until every rank has sent this step, reads, and raises `done`.
//!
//! A rank that is masked is no longer waited for, so it must be kept out of everyone's buffers. It sets `busy` and then
//! looks at `masked_by`; whoever masks it raises `masked_by` and then looks at `busy`. One of them sees the other.
//!
//! With a mask table, a masked rank can rejoin. Each rank tells the other how far it has come before it unmasks it, and
//! all go on from the furthest step.

#[cfg(test)]
pub(crate) mod model;

use std::sync::atomic::Ordering;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::fault::Cause;
use super::layout::{DEPTH, Fault, MAX_NODE_RANKS, Progress};

/// How long a rank's last writes may still arrive after its failure notification.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Send,
    Receive,
}

/// A word of some rank's control block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Word {
    Ready { at: usize, of: usize },
    Done { at: usize, of: usize },
    Busy(usize),
    MaskedBy { at: usize, of: usize },
}

/// The memory and the clock that the protocol runs on.
pub(crate) trait World {
    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    /// A sequentially consistent fence.
    fn fence(&self);
    /// Whether `rank` will send nothing more. All that it did send is visible once this is true.
    fn is_gone(&self, rank: usize) -> bool;
    fn timeout(&self) -> Duration;
    /// Lets others run. Given how long the wait had lasted, returns how long it has lasted now.
    fn pause(&mut self, waited: Duration) -> Result<Duration, Box<Fault>>;
}

/// One rank's side of the protocol.
pub(crate) struct Rank<'p, W> {
    pub world: W,
    pub progress: &'p mut Progress,
    pub rank: usize,
    pub ranks: usize,
    /// Whether ranks of this group mask one another.
    pub masks: bool,
    /// Not 0 for each rank that is to be masked. Without it, a rank that finds itself masked fails.
    pub table: Option<&'p mut [i32]>,
}

impl<W: World> Rank<'_, W> {
    /// Waits until this phase of the next step may use its buffers, and returns the step's number.
    pub fn open(&mut self, phase: Phase, may_mask: bool) -> Result<u64, Box<Fault>> {
        if self.table.is_some() {
            self.follow_table(phase)?;
        }
        let (step, needed) = match phase {
            Phase::Send => (self.progress.sent, (self.progress.sent + 1).saturating_sub(DEPTH as u64)),
            Phase::Receive => (self.progress.received, self.progress.received + 1),
        };
        let at = self.rank;
        let flag = |of| if phase == Phase::Send { Word::Done { at, of } } else { Word::Ready { at, of } };
        self.wait_for(self.unmasked().collect(), may_mask, |me, peer| {
            me.world.load(flag(peer), Acquire) >= needed || (me.masks && me.is_masked_by(peer))
        })?;
        while self.masks {
            self.world.store(Word::Busy(at), 1, Relaxed);
            self.world.fence();
            let matters = |&peer: &usize| self.table.is_none() || self.progress.masked[peer] == 0;
            let Some(peer) = (0..self.ranks).filter(matters).find(|&peer| self.is_masked_by(peer)) else { break };
            self.world.store(Word::Busy(at), 0, Release);
            if self.table.is_none() || !may_mask {
                return Err(Fault::new(Cause::Evicted, [peer]));
            }
            self.evict(peer)?;
        }
        Ok(step)
    }

    /// Waits until each of `missing` has arrived or, if that is allowed, has been masked.
    pub fn wait_for(
        &mut self,
        mut missing: Vec<usize>,
        may_mask: bool,
        mut arrived: impl FnMut(&Self, usize) -> bool,
    ) -> Result<(), Box<Fault>> {
        let mut waited = Duration::ZERO;
        loop {
            let mut gone = [false; MAX_NODE_RANKS];
            missing.retain(|&peer| {
                gone[peer] = self.world.is_gone(peer);
                let arrived = arrived(self, peer);
                self.progress.wait_ns[peer] += if arrived { waited.as_nanos() as u64 } else { 0 };
                !arrived
            });
            if missing.is_empty() {
                return Ok(());
            }
            let any_gone = missing.iter().any(|&peer| gone[peer]);
            if any_gone || waited >= self.world.timeout() {
                let lost: Vec<usize> = missing.extract_if(.., |peer| gone[*peer] || !any_gone).collect();
                if !may_mask {
                    return Err(Fault::new(if any_gone { Cause::Gone } else { Cause::Late }, lost));
                }
                for peer in lost {
                    self.progress.wait_ns[peer] += waited.as_nanos() as u64;
                    self.evict(peer)?;
                }
            }
            waited = self.world.pause(waited)?;
        }
    }

    /// Tells every rank that this phase is over.
    pub fn close(&mut self, phase: Phase) {
        let count = if phase == Phase::Send { &mut self.progress.sent } else { &mut self.progress.received };
        *count += 1;
        let (count, of) = (*count, self.rank);
        for at in self.unmasked() {
            let flag = if phase == Phase::Send { Word::Ready { at, of } } else { Word::Done { at, of } };
            self.world.store(flag, count, Release);
        }
        if self.masks {
            self.world.store(Word::Busy(of), 0, Release);
        }
    }

    pub fn unmasked(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks).filter(|&peer| self.progress.masked[peer] == 0)
    }

    fn is_masked_by(&self, peer: usize) -> bool {
        self.world.load(Word::MaskedBy { at: self.rank, of: peer }, Relaxed) != self.progress.admitted[peer]
    }

    /// Tells `peer` that this rank masks it, or no longer does.
    fn toggle_mask(&self, peer: usize) {
        let word = Word::MaskedBy { at: peer, of: self.rank };
        self.world.store(word, self.world.load(word, Relaxed) + 1, Release);
    }

    fn linger(&self) -> Duration {
        LINGER.min(self.world.timeout() / 4)
    }

    /// Masks `peer` once it is sure to touch no buffer again.
    fn evict(&mut self, peer: usize) -> Result<(), Box<Fault>> {
        self.toggle_mask(peer);
        self.world.fence();
        let mut waited = Duration::ZERO;
        while self.world.load(Word::Busy(peer), Acquire) != 0 {
            if self.world.is_gone(peer) && waited >= self.linger() {
                break;
            }
            if waited >= self.world.timeout() {
                return Err(Fault::new(Cause::Late, [peer]));
            }
            waited = self.world.pause(waited)?;
        }
        self.progress.masked[peer] = 1;
        self.table.iter_mut().for_each(|table| table[peer] = 1);
        Ok(())
    }

    /// Masks the ranks that the table names. With nothing in flight, also lets the others back in.
    fn follow_table(&mut self, phase: Phase) -> Result<(), Box<Fault>> {
        let (at, received) = (self.rank, self.progress.received);
        let idle = phase == Phase::Send && self.progress.sent == received;
        let done = |me: &Self, of| me.world.load(Word::Done { at, of }, Acquire);
        let mut rejoined = false;
        for peer in 0..self.ranks {
            let wanted = self.table.as_ref().is_some_and(|table| table[peer] != 0);
            if wanted && self.progress.masked[peer] == 0 {
                // A rank that is still working gets a moment to receive what it has been sent.
                let mut waited = Duration::ZERO;
                while done(self, peer) < received && !self.world.is_gone(peer) && waited < self.linger() {
                    waited = self.world.pause(waited)?;
                }
                self.evict(peer)?;
            } else if !wanted && self.progress.masked[peer] != 0 && idle {
                (self.progress.masked[peer], rejoined) = (0, true);
                self.world.store(Word::Done { at: peer, of: at }, received, Release);
                self.toggle_mask(peer);
            }
        }
        if !idle {
            return Ok(());
        }
        let mut mask_count = [0; MAX_NODE_RANKS];
        self.wait_for(self.unmasked().collect(), true, |me, of| {
            mask_count[of] = me.world.load(Word::MaskedBy { at, of }, Acquire);
            mask_count[of] % 2 == 0
        })?;
        for peer in self.unmasked().collect::<Vec<_>>() {
            rejoined |= std::mem::replace(&mut self.progress.admitted[peer], mask_count[peer]) != mask_count[peer];
        }
        if rejoined {
            let furthest = self.unmasked().map(|peer| done(self, peer)).fold(received, u64::max);
            (self.progress.sent, self.progress.received, self.progress.rejoined) = (furthest, furthest, furthest + 1);
            self.unmasked().for_each(|peer| self.world.store(Word::Done { at: peer, of: at }, furthest, Release));
        }
        Ok(())
    }
}

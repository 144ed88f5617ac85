//! Who may touch a buffer when. The CPU back end runs this code, and `cuda/protocol.cuh` follows it line by line.
//!
//! Ranks go through the same numbered steps, and each step has two halves:
//!
//! - **Send** waits until every rank has received the step that last used this buffer, writes, and raises `ready`.
//! - **Receive** waits until every rank has sent this step, reads, and raises `done`.
//!
//! A rank that is masked is no longer waited for, so it must be kept out of everyone's buffers. It sets `busy` and then
//! looks at `evicted_by`; whoever masks it sets `evicted_by` and then looks at `busy`. One of them sees the other.

#[cfg(test)]
mod model;

use std::{
    sync::atomic::Ordering::{self, Acquire, Relaxed, Release},
    time::Duration,
};

use super::{
    fault::Cause,
    layout::{DEPTH, Fault, MAX_RANKS, Progress},
};

/// The longest that a rank's last writes may outlast the news of its end.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Half {
    Send,
    Receive,
}

/// A word of some rank's control block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Word {
    Ready { at: usize, of: usize },
    Done { at: usize, of: usize },
    Busy(usize),
    EvictedBy(usize),
}

/// The memory and the clock that the protocol runs on.
pub(super) trait World {
    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    /// A sequentially consistent fence.
    fn fence(&self);
    /// Whether `rank` will send nothing more. All that it did send is visible once this is true.
    fn is_gone(&self, rank: usize) -> bool;
    fn timeout(&self) -> Duration;
    /// Lets others run, and returns the time since the wait began, which is `waited` ago.
    fn pause(&mut self, waited: Duration) -> Result<Duration, Box<Fault>>;
}

/// One rank's side of the protocol.
pub(super) struct Rank<'p, W> {
    pub world: W,
    pub progress: &'p mut Progress,
    pub rank: usize,
    pub ranks: usize,
    /// Whether ranks of this group mask one another.
    pub masks: bool,
}

impl<W: World> Rank<'_, W> {
    /// Waits until this half of the next step may use its buffers, and returns the step's number.
    pub fn open(&mut self, half: Half, may_mask: bool) -> Result<u64, Box<Fault>> {
        let (step, needed) = match half {
            Half::Send => (self.progress.sent, (self.progress.sent + 1).saturating_sub(DEPTH as u64)),
            Half::Receive => (self.progress.received, self.progress.received + 1),
        };
        let at = self.rank;
        let flag = |of| if half == Half::Send { Word::Done { at, of } } else { Word::Ready { at, of } };
        let mut missing: Vec<usize> = self.unmasked().collect();
        let mut waited = Duration::ZERO;
        loop {
            let mut gone = [false; MAX_RANKS];
            missing.retain(|&peer| {
                gone[peer] = self.world.is_gone(peer);
                let arrived = self.world.load(flag(peer), Acquire) >= needed;
                self.progress.wait_ns[peer] += if arrived { waited.as_nanos() as u64 } else { 0 };
                !arrived
            });
            if missing.is_empty() {
                break;
            }
            self.refuse_if_evicted()?;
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
        if self.masks {
            self.world.store(Word::Busy(at), 1, Relaxed);
            self.world.fence();
            self.refuse_if_evicted().inspect_err(|_| self.world.store(Word::Busy(at), 0, Release))?;
        }
        Ok(step)
    }

    /// Tells every rank that this half is over.
    pub fn close(&mut self, half: Half) {
        let count = if half == Half::Send { &mut self.progress.sent } else { &mut self.progress.received };
        *count += 1;
        let (count, of) = (*count, self.rank);
        for at in self.unmasked() {
            let flag = if half == Half::Send { Word::Ready { at, of } } else { Word::Done { at, of } };
            self.world.store(flag, count, Release);
        }
        if self.masks {
            self.world.store(Word::Busy(of), 0, Release);
        }
    }

    pub fn unmasked(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks).filter(|&peer| self.progress.masked[peer] == 0)
    }

    fn refuse_if_evicted(&self) -> Result<(), Box<Fault>> {
        match self.world.load(Word::EvictedBy(self.rank), Relaxed) {
            0 => Ok(()),
            by => Err(Fault::new(Cause::Evicted, [by as usize - 1])),
        }
    }

    /// Masks `peer` once it is sure to touch no buffer again.
    fn evict(&mut self, peer: usize) -> Result<(), Box<Fault>> {
        self.world.store(Word::EvictedBy(peer), self.rank as u64 + 1, Relaxed);
        self.world.fence();
        let mut waited = Duration::ZERO;
        while self.world.load(Word::Busy(peer), Acquire) != 0 {
            if self.world.is_gone(peer) && waited >= LINGER.min(self.world.timeout() / 4) {
                break;
            }
            if waited >= self.world.timeout() {
                return Err(Fault::new(Cause::Late, [peer]));
            }
            waited = self.world.pause(waited)?;
        }
        self.progress.masked[peer] = 1;
        Ok(())
    }
}

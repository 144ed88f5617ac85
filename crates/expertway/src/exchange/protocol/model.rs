//! Runs the protocol under every interleaving and every outcome that the memory model allows.
//!
//! Buffers are cells that report any two accesses, one of them a write, that the protocol fails to order.

use std::panic::{UnwindSafe, catch_unwind};
use std::{collections::HashMap, sync::Arc};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use super::*;

/// An ordering that the model leaves out.
#[derive(Clone, Copy)]
enum Flaw {
    None,
    RelaxedStore(fn(Word) -> bool),
    RelaxedLoad(fn(Word) -> bool),
    NoFence,
}

struct Windows {
    words: HashMap<Word, AtomicU64>,
    /// By rank and then by buffer, with a cell for each rank that pushes there.
    buffers: Vec<[Vec<UnsafeCell<u64>>; DEPTH]>,
    flaw: Flaw,
}

// SAFETY: loom runs one thread at a time, and panics at accesses to a cell that are not ordered.
unsafe impl Sync for Windows {}

struct Model {
    windows: Arc<Windows>,
    /// Whether every wait but the shortest runs out of time.
    impatient: bool,
}

impl World for Model {
    fn load(&self, word: Word, order: Ordering) -> u64 {
        let weak = matches!(self.windows.flaw, Flaw::RelaxedLoad(applies) if applies(word));
        self.windows.words[&word].load(if weak { Relaxed } else { order })
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        let weak = matches!(self.windows.flaw, Flaw::RelaxedStore(applies) if applies(word));
        self.windows.words[&word].store(value, if weak { Relaxed } else { order });
    }

    fn fence(&self) {
        if !matches!(self.windows.flaw, Flaw::NoFence) {
            fence(Ordering::SeqCst);
        }
    }

    fn is_gone(&self, _: usize) -> bool {
        false
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn pause(&mut self, waited: Duration) -> Result<Duration, Box<Fault>> {
        if self.impatient {
            return Ok(waited + self.timeout());
        }
        thread::yield_now();
        Ok(waited)
    }
}

/// Runs `script` as one rank, until its end or a fault. `D` and `C` send a dispatch and a combine; `d` and `c` receive.
///
/// A script with a `|` has a part for each of two ranks, and a table. There `+` and `-` mask and unmask the other rank,
/// and `.` waits to be masked by it.
fn act(windows: Arc<Windows>, rank: usize, script: &str, masks: bool) {
    let (ranks, mut progress, mut table) = (windows.buffers.len(), Progress::default(), [0; 2]);
    let by_hand = script.contains('|');
    let world = Model { windows: windows.clone(), impatient: masks && rank == 0 && !by_hand };
    let mut me = Rank { world, progress: &mut progress, rank, ranks, masks, table: by_hand.then_some(&mut table[..]) };
    for action in script.split('|').cycle().nth(rank).unwrap().chars() {
        while action == '.' && !me.is_masked_by(1 - rank) {
            thread::yield_now();
        }
        if let ('+' | '-', Some(table)) = (action, &mut me.table) {
            table[1 - rank] = (action == '+').into();
        }
        if !action.is_alphabetic() {
            continue;
        }
        let phase = if action.is_uppercase() { Phase::Send } else { Phase::Receive };
        let Ok(step) = me.open(phase, masks) else { return assert!(masks && !by_hand, "a fault with no rank late") };
        let buffer = |rank: usize| &windows.buffers[rank][step as usize % DEPTH];
        // SAFETY: loom checks each access.
        let write = |cell: &UnsafeCell<u64>| cell.with_mut(|value| unsafe { *value = step + 1 });
        // SAFETY: likewise.
        let read = |cell: &UnsafeCell<u64>| assert_eq!(cell.with(|value| unsafe { *value }), step + 1);
        match action {
            'D' => buffer(rank).iter().for_each(write),
            'd' => me.unmasked().flat_map(buffer).for_each(read),
            'C' => me.unmasked().for_each(|peer| write(&buffer(peer)[rank])),
            _ => me.unmasked().for_each(|peer| read(&buffer(rank)[peer])),
        }
        me.close(phase);
    }
    assert!(!by_hand || me.unmasked().count() == ranks, "a rank has stayed masked");
}

/// Whether no execution with at most `preemptions` has a race.
fn is_sound(ranks: usize, script: &'static str, masks: bool, preemptions: usize, flaw: Flaw) -> bool {
    has_no_race(preemptions, move || {
        let pairs = (0..ranks).flat_map(|at| (0..ranks).map(move |of| (at, of)));
        let flags =
            pairs.flat_map(|(at, of)| [Word::Ready { at, of }, Word::Done { at, of }, Word::MaskedBy { at, of }]);
        let words = flags.chain((0..ranks).map(Word::Busy));
        let cells = || (0..ranks).map(|_| UnsafeCell::new(0)).collect();
        let windows = Arc::new(Windows {
            words: words.map(|word| (word, AtomicU64::new(0))).collect(),
            buffers: (0..ranks).map(|_| [(); DEPTH].map(|()| cells())).collect(),
            flaw,
        });
        let spawn = |rank| {
            let windows = windows.clone();
            thread::spawn(move || act(windows, rank, script, masks))
        };
        let others: Vec<_> = (1..ranks).map(spawn).collect();
        act(windows.clone(), 0, script, masks);
        others.into_iter().for_each(|other| other.join().unwrap());
    })
}

/// Whether `model` passes in every execution with at most `preemptions`.
pub(crate) fn has_no_race(preemptions: usize, model: impl Fn() + Send + Sync + UnwindSafe + 'static) -> bool {
    let explore = move || {
        let mut builder = loom::model::Builder::new();
        (builder.preemption_bound, builder.max_branches) = (Some(preemptions), 100_000);
        builder.check(model);
    };
    let Err(panic) = catch_unwind(explore) else { return true };
    let message = panic.downcast_ref::<String>().map_or("", String::as_str);
    assert!(message.contains("Causality violation"), "the model failed for another reason: {message}");
    false
}

/// Each buffer is reused by the other kind of step, with two steps in flight.
const OVERLAPPED: &str = "DCdCcDcd";

#[test]
fn no_rank_touches_a_buffer_out_of_turn() {
    assert!(is_sound(2, "DdCcDdCc", false, 2, Flaw::None));
    assert!(is_sound(2, OVERLAPPED, false, 2, Flaw::None));
}

#[test]
fn each_release_and_acquire_is_needed() {
    let flags: [fn(Word) -> bool; 2] =
        [|word| matches!(word, Word::Ready { .. }), |word| matches!(word, Word::Done { .. })];
    for flaw in flags.into_iter().flat_map(|flag| [Flaw::RelaxedStore(flag), Flaw::RelaxedLoad(flag)]) {
        assert!(!is_sound(2, OVERLAPPED, false, 2, flaw));
    }
}

#[test]
fn a_masked_rank_is_kept_out_of_the_buffers() {
    for script in ["DdDdDd", "CcDdDd"] {
        assert!(is_sound(2, script, true, 2, Flaw::None));
    }
}

#[test]
fn ranks_that_have_parted_meet_again() {
    for script in ["Dd+CcDdCc-DdCc|Dd.DdCc", "+Dd.-CcDd|.+CcDd-CcDd"] {
        assert!(is_sound(2, script, true, 2, Flaw::None));
    }
}

#[test]
fn masking_needs_its_fences_and_its_lease() {
    let busy = |word| matches!(word, Word::Busy(_));
    for flaw in [Flaw::NoFence, Flaw::RelaxedStore(busy)] {
        assert!(!is_sound(2, "CcDdDd", true, 2, flaw));
    }
}

//! Runs the protocol under every interleaving and every outcome that the memory model allows.
//!
//! Each put is a thread of its own, which reads the outbox and writes the inbox whenever it gets to run. Boxes are cells
//! that report any two accesses, one of them a write, that the protocol fails to order.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use super::flaws::{Flaw, Flawed};
use super::*;
use crate::exchange::protocol::model::has_no_race;

const MOST_PAUSES: usize = 1;

/// A piece is one byte.
struct Region {
    signals: HashMap<u64, AtomicU64>,
    boxes: HashMap<u64, UnsafeCell<u8>>,
}

// SAFETY: loom runs one thread at a time, and panics at accesses to a cell that are not ordered.
unsafe impl Sync for Region {}

impl Region {
    fn new(layout: &MailboxLayout) -> Self {
        let signals = (0..=layout.counts).step_by(WORD as usize).map(|offset| (offset, AtomicU64::new(0)));
        let boxes = (layout.inboxes..layout.region_bytes() as u64).map(|offset| (offset, UnsafeCell::new(0)));
        Self { signals: signals.collect(), boxes: boxes.collect() }
    }

    fn get(&self, offset: u64) -> u8 {
        // SAFETY: loom checks each access.
        self.boxes[&offset].with(|byte| unsafe { *byte })
    }

    fn set(&self, offset: u64, value: u8) {
        // SAFETY: likewise.
        self.boxes[&offset].with_mut(|byte| unsafe { *byte = value });
    }
}

struct Model {
    regions: Arc<[Region; 2]>,
    pe: usize,
    puts: Vec<thread::JoinHandle<()>>,
    /// False for a plain load of a signal, in place of NVSHMEM's test.
    acquires: bool,
    /// Since a signal was last found to be ready.
    pauses: usize,
}

impl Shmem for Model {
    fn write(&mut self, target: u64, bytes: &[u8]) {
        self.regions[self.pe].set(target, bytes[0]);
    }

    fn read(&mut self, source: u64, bytes: &mut [u8]) {
        bytes[0] = self.regions[self.pe].get(source);
    }

    fn put_signal(&mut self, target: u64, source: u64, _: usize, (signal, value): (u64, u64), pe: u32) {
        let (regions, own) = (self.regions.clone(), self.pe);
        self.puts.push(thread::spawn(move || {
            regions[pe as usize].set(target, regions[own].get(source));
            regions[pe as usize].signals[&signal].store(value, Release);
        }));
    }

    fn signal(&mut self, (signal, value): (u64, u64), pe: u32) {
        self.regions[pe as usize].signals[&signal].store(value, Relaxed);
    }

    fn test(&mut self, (signal, value): (u64, u64)) -> bool {
        let order = if self.acquires { Acquire } else { Relaxed };
        let is_ready = self.regions[self.pe].signals[&signal].load(order) >= value;
        self.pauses = if is_ready { 0 } else { self.pauses };
        is_ready
    }

    fn fence(&mut self) {
        fence(Release);
    }

    fn quiet(&mut self) {
        self.puts.drain(..).for_each(|put| put.join().unwrap());
    }

    /// Two ranks could take turns at waiting for ever, while a put does not run. A longer wait shows nothing new.
    fn pause(&mut self, _: usize) -> bool {
        thread::yield_now();
        self.pauses += 1;
        self.pauses <= MOST_PAUSES
    }
}

#[derive(Clone, Copy)]
struct Case {
    lanes: usize,
    /// What rank 0 sends to rank 1, batch by batch.
    batches: &'static [&'static [u8]],
    /// Whether an earlier group, which has failed, has left a put under way in the same regions.
    follows_failure: bool,
    acquires: bool,
}

const ONE_LANE: Case = Case { lanes: 1, batches: &[&[1, 2], &[3]], follows_failure: false, acquires: true };
const TWO_LANES: Case = Case { lanes: 2, batches: &[&[1], &[2, 3]], ..ONE_LANE };
const REUSED: Case = Case { batches: &[&[1, 2]], follows_failure: true, ..ONE_LANE };

fn pass(mailboxes: &mut Mailboxes<Flawed<Model>>, bytes: &mut [u8], sends: bool) -> bool {
    let chunk =
        Chunk { peer: 0, sends, address: bytes.as_mut_ptr().expose_provenance(), bytes: bytes.len(), used: None };
    // SAFETY: the bytes are borrowed.
    unsafe { mailboxes.deliver(&[chunk]) }
}

fn is_sound(case: Case, flaw: Flaw) -> bool {
    let has_finished = Arc::new(AtomicBool::new(false));
    let finished = has_finished.clone();
    let is_sound = has_no_race(2, move || {
        let layout = MailboxLayout::new(1, case.lanes, 1);
        let regions = Arc::new([(); 2].map(|()| Region::new(&layout)));
        let start = |pe: usize| {
            let model = Model { regions: regions.clone(), pe, puts: Vec::new(), acquires: case.acquires, pauses: 0 };
            Mailboxes::new(Flawed(model, flaw, layout), layout, vec![MailboxPeer { pe: 1 - pe as u32, index: 0 }])
        };
        if case.follows_failure {
            let mut failed = start(0);
            assert!(pass(&mut failed, &mut [9], true));
            for step in first_steps(true) {
                match step {
                    MailboxTask::Quiet => failed.shmem.quiet(),
                    MailboxTask::Clear => regions[1].signals.values().for_each(|signal| signal.store(0, Relaxed)),
                    _ => unreachable!("the model has no such step"),
                }
            }
        }
        let (mut sender, mut receiver) = (start(0), start(1));
        let receiving = thread::spawn(move || {
            case.batches.iter().all(|&sent| {
                let mut bytes = vec![0; sent.len()];
                let arrived = pass(&mut receiver, &mut bytes, false);
                assert!(!arrived || bytes == sent, "Causality violation: {bytes:?} have arrived in place of {sent:?}");
                arrived
            })
        });
        let sent = case.batches.iter().all(|sent| pass(&mut sender, &mut sent.to_vec(), true)) && sender.drain();
        finished.fetch_or(receiving.join().unwrap() && sent, Relaxed);
    });
    assert!(!is_sound || has_finished.load(Relaxed), "no run has delivered every batch");
    is_sound
}

#[test]
fn no_box_is_touched_out_of_turn() {
    assert!([ONE_LANE, TWO_LANES, REUSED].into_iter().all(|case| is_sound(case, Flaw::None)));
}

#[test]
fn each_fence_wait_and_quiet_is_needed() {
    for flaw in [Flaw::NoFenceAfterPut, Flaw::NoFenceAfterRead, Flaw::NoWaitForEmptied] {
        assert!(!is_sound(ONE_LANE, flaw), "{flaw:?}");
    }
    assert!(!is_sound(REUSED, Flaw::NoQuiet));
    assert!(!is_sound(Case { acquires: false, ..ONE_LANE }, Flaw::None));
}

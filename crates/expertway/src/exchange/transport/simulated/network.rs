//! A stand-in for NVSHMEM and a network, which takes every liberty that NVSHMEM's manual allows.
//!
//! Operations wait in their sender's queue, and take effect after any delay and in any order. A put reads its source
//! only as it lands, a part at a time. What a rank has not completed when it ends is lost.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::time::{Duration, Instant};
use std::{io, process, thread};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::exchange::transport::mailbox::Shmem;

const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// A rank's symmetric memory, all zeros at first.
pub(crate) struct Region(File);

impl Region {
    pub fn new(bytes: usize) -> io::Result<Self> {
        let file = File::from(memfd_create("expertway-region", MemfdFlags::CLOEXEC)?);
        file.set_len(bytes as u64).map(|()| Self(file))
    }

    /// Where the ranks of this machine find it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }
}

/// What other threads see of a rank's side of the network.
#[derive(Default)]
pub(super) struct Gauges {
    /// The bytes of its puts, and eight for each signal.
    pub sent_bytes: AtomicU64,
    pub awaited: AtomicUsize,
    pub stop: AtomicBool,
}

struct Operation {
    target: u64,
    source: u64,
    /// What has yet to land.
    bytes: usize,
    signal: (u64, u64),
    pe: u32,
}

pub(super) struct Network {
    /// This rank's region is PE 0, and its peers' regions follow.
    regions: Vec<MmapRaw>,
    under_way: Vec<Operation>,
    random: u64,
    idle_since: Instant,
    pub gauges: Arc<Gauges>,
    /// When pauses start to fail.
    pub deadline: Option<Instant>,
}

impl Network {
    pub fn open<'p>(paths: impl IntoIterator<Item = &'p String>, seed: u64) -> io::Result<Self> {
        let map = |path| MmapOptions::new().map_raw(&File::options().read(true).write(true).open(path)?);
        let (regions, random) = (paths.into_iter().map(map).collect::<io::Result<_>>()?, 2 * seed + 1);
        let (under_way, gauges) = Default::default();
        Ok(Self { regions, under_way, random, idle_since: Instant::now(), gauges, deadline: None })
    }

    fn below(&mut self, end: usize) -> usize {
        self.random = self.random.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
        (self.random >> 32) as usize % end
    }

    fn at(&self, pe: u32, offset: u64, bytes: usize) -> *mut u8 {
        let region = &self.regions[pe as usize];
        assert!(offset as usize + bytes <= region.len());
        region.as_mut_ptr().wrapping_add(offset as usize)
    }

    fn word(&self, pe: u32, offset: u64) -> &AtomicU64 {
        // SAFETY: signals are aligned, and are only ever accessed atomically.
        unsafe { AtomicU64::from_ptr(self.at(pe, offset, size_of::<u64>()).cast()) }
    }

    /// Takes one step of one operation: it lands the end of a put's data, or the signal once no data is left.
    fn step(&mut self) {
        let index = self.below(self.under_way.len());
        let Operation { target, source, bytes, signal: (signal, value), pe } = self.under_way[index];
        if bytes == 0 {
            self.word(pe, signal).store(value, Release);
            self.under_way.swap_remove(index);
            return;
        }
        let left = self.below(2) * self.below(bytes);
        let [from, to] =
            [(0, source), (pe, target)].map(|(pe, offset)| self.at(pe, offset + left as u64, bytes - left));
        // SAFETY: both ranges lie in their regions, and the protocol keeps others away from them.
        unsafe { to.copy_from_nonoverlapping(from, bytes - left) };
        self.under_way[index].bytes = left;
    }

    /// Lets some time pass. Returns whether anything is still under way.
    pub fn tick(&mut self) -> bool {
        for _ in 0..self.below(self.under_way.len() + 1) {
            self.step();
        }
        !self.under_way.is_empty()
    }
}

impl Shmem for Network {
    fn write(&mut self, target: u64, bytes: &[u8]) {
        // SAFETY: the range lies in the region, and the protocol keeps others away from it.
        unsafe { self.at(0, target, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    fn read(&mut self, source: u64, bytes: &mut [u8]) {
        // SAFETY: likewise.
        unsafe { self.at(0, source, bytes.len()).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    fn put_signal(&mut self, target: u64, source: u64, bytes: usize, signal: (u64, u64), pe: u32) {
        self.gauges.sent_bytes.fetch_add((bytes + size_of::<u64>()) as u64, Relaxed);
        self.under_way.push(Operation { target, source, bytes, signal, pe });
        self.idle_since = Instant::now();
    }

    fn signal(&mut self, signal: (u64, u64), pe: u32) {
        self.put_signal(0, 0, 0, signal, pe);
    }

    fn test(&mut self, (signal, value): (u64, u64)) -> bool {
        self.word(0, signal).load(Acquire) >= value
    }

    fn fence(&mut self) {
        fence(Release);
    }

    fn quiet(&mut self) {
        while self.tick() {}
    }

    fn pause(&mut self, peer: usize) -> bool {
        self.gauges.awaited.store(peer, Relaxed);
        match self.tick() {
            true => thread::yield_now(),
            false => thread::sleep(LONGEST_SLEEP.min(self.idle_since.elapsed() / 4)),
        }
        self.deadline.map_or(!self.gauges.stop.load(Relaxed), |deadline| Instant::now() < deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exchange::transport::Chunk;
    use crate::exchange::transport::mailbox::flaws::{Flaw, Flawed};
    use crate::exchange::transport::mailbox::{MailboxLayout, MailboxPeer, Mailboxes};

    /// Whether two ranks that swap these chunks get the right bytes, and both drain in time.
    fn swap_arrives(sizes: &[usize], flaw: Flaw, seed: u64) -> bool {
        let layout = MailboxLayout::new(1, 3, 16);
        let regions = [(); 2].map(|()| Region::new(layout.region_bytes()).unwrap());
        let bytes_of = |rank: usize, size: usize| (0..size).map(|at| (at * 7 + size + rank) as u8).collect::<Vec<_>>();
        let run = |rank: usize| {
            let mut network = Network::open(&[rank, 1 - rank].map(|rank| regions[rank].path()), seed).unwrap();
            network.deadline = Some(Instant::now() + Duration::from_secs(if flaw == Flaw::None { 60 } else { 1 }));
            let peers = vec![MailboxPeer { pe: 1, index: 0 }];
            let mut mailboxes = Mailboxes::new(Flawed(network, flaw, layout), layout, peers);
            let arrives = |&size: &usize| {
                let mut ends = [bytes_of(rank, size), vec![0; size]];
                let chunks = [true, false].map(|sends| {
                    let address = ends[usize::from(!sends)].as_mut_ptr().expose_provenance();
                    Chunk { peer: 0, sends, address, bytes: size, used: None }
                });
                // SAFETY: both vectors outlive the call.
                (unsafe { mailboxes.deliver(&chunks) }) && ends[1] == bytes_of(1 - rank, size)
            };
            sizes.iter().all(arrives) && mailboxes.drain()
        };
        thread::scope(|scope| {
            [0, 1].map(|rank| scope.spawn(move || run(rank))).map(|rank| rank.join().unwrap()) == [true; 2]
        })
    }

    const SIZES: &[usize] = &[4, 0, 16, 1000, 20, 48, 300];

    #[test]
    fn chunks_of_any_size_arrive_whole() {
        assert!((0..50).all(|seed| swap_arrives(SIZES, Flaw::None, seed)));
    }

    /// The fence after a read orders only a processor's own accesses, and is left to the model check.
    #[test]
    fn it_notices_a_missing_fence_wait_or_quiet() {
        for flaw in [Flaw::NoFenceAfterPut, Flaw::NoWaitForEmptied, Flaw::NoQuiet] {
            assert!((0..1000).any(|seed| !swap_arrives(SIZES, flaw, seed)), "{flaw:?}");
        }
    }
}

//! The one-sided protocol for CPU ranks of one machine, over a simulated network. It is there for tests.

mod network;

use std::ptr::with_exposed_provenance;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use self::network::{Gauges, Network};
use super::chunk::Chunk;
use super::host::HostTransport;
use super::mailbox::{DRAIN_TIME, MailboxLayout, MailboxPeer, Mailboxes};
use crate::base::{Error, Result};

pub(crate) use self::network::Region;

/// Few and small mailboxes take many turns.
const LANES: usize = 3;
const PIECE_BYTES: usize = 4000;
const WAIT_TIME: Duration = Duration::from_millis(20);

/// How many batches have ended.
type Ended = Arc<(Mutex<u64>, Condvar)>;
type Worker = (Sender<Vec<Chunk>>, thread::JoinHandle<()>);

/// A thread runs the batches one after another, as a GPU's stream does.
pub(crate) struct SimulatedTransport {
    peers: Vec<usize>,
    gauges: Arc<Gauges>,
    ended: Ended,
    worker: Mutex<Option<Worker>>,
}

impl SimulatedTransport {
    pub fn layout(most_peers: usize) -> MailboxLayout {
        MailboxLayout::new(most_peers, LANES, PIECE_BYTES)
    }

    /// `paths` has every rank's region, and `peers` each peer's rank and this rank's index among its peers.
    pub fn open(layout: MailboxLayout, paths: &[String], rank: usize, peers: &[(usize, usize)]) -> io::Result<Self> {
        let (peers, indices): (Vec<_>, Vec<_>) = peers.iter().copied().unzip();
        let network = Network::open([rank].iter().chain(&peers).map(|&rank| &paths[rank]), rank as u64)?;
        let (gauges, ended, (sender, batches)) = (network.gauges.clone(), Ended::default(), channel());
        let boxes = (1..).zip(indices).map(|(pe, index)| MailboxPeer { pe, index: index as u32 }).collect();
        let (mailboxes, count) = (Mailboxes::new(network, layout, boxes), ended.clone());
        let worker = thread::Builder::new().name("expertway-net".into());
        let worker = worker.spawn(move || serve(mailboxes, &batches, &count))?;
        Ok(Self { peers, gauges, ended, worker: Mutex::new(Some((sender, worker))) })
    }
}

fn serve(mut mailboxes: Mailboxes<Network>, batches: &Receiver<Vec<Chunk>>, (count, changed): &(Mutex<u64>, Condvar)) {
    loop {
        let batch = match batches.try_recv() {
            Err(TryRecvError::Empty) if mailboxes.shmem.tick() => continue,
            Err(TryRecvError::Empty) => batches.recv().ok(),
            batch => batch.ok(),
        };
        let Some(batch) = batch else { break };
        // SAFETY: the promise of `HostTransport::start`.
        if !unsafe { mailboxes.deliver(&batch) } {
            return;
        }
        *count.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        changed.notify_all();
    }
    mailboxes.shmem.deadline = Some(Instant::now() + DRAIN_TIME);
    mailboxes.drain();
}

impl HostTransport for SimulatedTransport {
    fn start(&self, chunks: &[Chunk]) -> Result<()> {
        let in_use = |&chunk: &Chunk| {
            // SAFETY: on the CPU, a count is known before its chunk starts.
            let used = |(count, each)| unsafe { *with_exposed_provenance::<u32>(count as usize) } as usize * each;
            let bytes = chunk.used.map_or(chunk.bytes, used).min(chunk.bytes);
            Chunk { peer: self.peers.partition_point(|&peer| peer < chunk.peer), bytes, ..chunk }
        };
        let worker = self.worker.lock().unwrap_or_else(PoisonError::into_inner);
        let sent = worker.as_ref().and_then(|(batches, _)| batches.send(chunks.iter().map(in_use).collect()).ok());
        sent.ok_or_else(|| Error::Group("the network has been closed".into()))
    }

    fn wait(&self, batches: u64) -> Result<Option<(usize, bool)>> {
        let (count, changed) = &*self.ended;
        let count = count.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = changed.wait_timeout_while(count, WAIT_TIME, |count| *count < batches);
        let is_late = waited.unwrap_or_else(PoisonError::into_inner).1.timed_out();
        Ok(is_late.then(|| (self.peers[self.gauges.awaited.load(Relaxed)], false)))
    }

    fn close(&self) {
        self.gauges.stop.store(true, Relaxed);
        if let Some((batches, worker)) = self.worker.lock().unwrap_or_else(PoisonError::into_inner).take() {
            drop(batches);
            let _ = worker.join();
        }
    }

    fn real_bytes(&self) -> Option<u64> {
        Some(self.gauges.sent_bytes.load(Relaxed))
    }
}

impl Drop for SimulatedTransport {
    fn drop(&mut self) {
        self.close();
    }
}

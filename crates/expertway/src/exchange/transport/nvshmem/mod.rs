//! NVSHMEM as a transport: a kernel puts the chunks itself, and leaves out their padding.

mod job;

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError};

use expertway_jit::{DeviceBuffer, Launch, OwnedStream, PinnedBuffer, Stream};

use self::job::{REGION_BYTES, THREADS};
use super::chunk::{Chunk, swaps};
use super::gpu::GpuTransport;
use super::mailbox::{DRAIN_TIME, MailboxLayout};
use crate::base::{Error, Result, require};
use crate::params::{MailboxChunk, MailboxParams, MailboxStatus, MailboxTask};

pub(crate) use self::job::{Job, Lease, MailboxKernel, REGIONS, choose_region};

/// A piece is long enough to use a link well, and short enough that many warps share a small batch.
const PIECE_BYTES: usize = 16 << 10;
/// With these, 4 MiB can be under way to one peer.
const MOST_LANES: usize = 256;
const MOST_BLOCKS: u32 = 16;
/// More than a batch has for one peer, in both directions.
const MOST_PEER_CHUNKS: usize = 8;

pub(crate) struct NvshmemTransport {
    stream: Arc<OwnedStream>,
    peers: Vec<usize>,
    /// With no task and no chunks.
    params: MailboxParams,
    _tables: DeviceBuffer,
    _status: PinnedBuffer,
    /// `None` once the transport has ended. It is held during each launch.
    lease: Mutex<Option<Lease>>,
}

/// As many lanes as fit. With very many peers, each has one lane of shorter pieces.
fn layout(most_peers: usize) -> MailboxLayout {
    let room = (REGION_BYTES - (128 << 10)) / 2 / most_peers;
    MailboxLayout::new(most_peers, (room / PIECE_BYTES).clamp(1, MOST_LANES), PIECE_BYTES.min(room / 256 * 256))
}

impl NvshmemTransport {
    /// `peers` has each one's rank, its PE, and this rank's index among its peers.
    pub fn new(lease: Lease, stream: Arc<OwnedStream>, peers: &[[usize; 3]], most_peers: usize) -> Result<Self> {
        let gpu = &lease.job.gpu;
        let words = peers.iter().flat_map(|peer| &peer[1..]).flat_map(|&word| (word as u32).to_ne_bytes());
        let (words, stored_bytes) = (Vec::from_iter(words), MOST_PEER_CHUNKS * peers.len() * size_of::<MailboxChunk>());
        let tables = DeviceBuffer::alloc(gpu, stored_bytes + words.len())?;
        tables.upload(stored_bytes, &words, &stream)?;
        let status = PinnedBuffer::zeroed(gpu, size_of::<MailboxStatus>() + peers.len() * size_of::<u64>())?;
        let params = MailboxParams {
            layout: layout(most_peers),
            region: lease.address(),
            peers: tables.address() + stored_bytes as u64,
            status: status.address() as u64,
            stored: tables.address(),
            patience_ns: DRAIN_TIME.as_nanos() as u64,
            peer_count: peers.len() as u32,
            ..MailboxParams::default()
        };
        let (peers, lease) = (peers.iter().map(|peer| peer[0]).collect(), Mutex::new(Some(lease)));
        Ok(Self { stream, peers, params, _tables: tables, _status: status, lease })
    }

    /// # Safety
    /// The chunks of `params` are valid until the stream has run the kernel.
    unsafe fn launch(&self, params: &MailboxParams, blocks: u32) -> Result<()> {
        let lease = self.lease.lock().unwrap_or_else(PoisonError::into_inner);
        let job = lease.as_ref().ok_or_else(|| Error::Group("NVSHMEM has been stopped".into()))?.job;
        let launch = Launch { blocks, threads: THREADS, smem_bytes: 0, cluster: 1, overlap: false };
        let _current = job.gpu.enter()?;
        // SAFETY: the caller's promise, and the rest of the memory is the transport's.
        Ok(unsafe { job.kernel.launch(&launch, self.stream.stream(), params) }?)
    }

    /// Runs a task that has no chunks, and waits for it.
    pub fn run(&self, task: MailboxTask) -> Result<()> {
        // SAFETY: there are no chunks.
        unsafe { self.launch(&MailboxParams { task: task as u32, ..self.params }, 1) }?;
        Ok(self.stream.synchronize()?)
    }

    /// Swaps a value with every peer, and checks what arrives. Every rank calls this at once.
    pub fn prove(&self, memory: &PinnedBuffer, rank: usize, name: u64) -> Result<()> {
        let at = |peer: usize, sends: bool| memory.address() + size_of::<u64>() * (2 * peer + usize::from(sends));
        let word = |peer, sends| with_exposed_provenance_mut::<u64>(at(peer, sends));
        let value = |from: usize, to: usize| name ^ (from << 32 | to) as u64;
        // SAFETY: the memory has two words for each rank, and outlives the wait.
        unsafe {
            self.peers.iter().for_each(|&peer| word(peer, true).write_volatile(value(rank, peer)));
            self.deliver(&swaps(self.peers.iter().copied(), size_of::<u64>(), at), self.stream.stream())?;
            self.stream.synchronize()?;
            let wrong = self.peers.iter().find(|&&peer| word(peer, false).read_volatile() != value(peer, rank));
            wrong.map_or(Ok(()), |peer| {
                Err(Error::Group(format!("NVSHMEM has not brought what rank {peer} sent").into()))
            })
        }
    }

    /// Ends every batch, now and later.
    pub fn stop(&self) {
        // SAFETY: the status is live, and the host accesses this field only atomically.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.status()).stop) }.store(1, SeqCst);
    }

    fn status(&self) -> *mut MailboxStatus {
        with_exposed_provenance_mut(self.params.status as usize)
    }
}

impl GpuTransport for NvshmemTransport {
    unsafe fn deliver(&self, chunks: &[Chunk], _: Stream) -> Result<()> {
        let (most, layout) = (MOST_PEER_CHUNKS * self.peers.len(), self.params.layout);
        require!(chunks.len() <= most, "a batch has {} chunks, but may have at most {most}", chunks.len());
        let describe = |&Chunk { peer, sends, address, bytes, used }: &Chunk| {
            let (used, record_bytes) = used.map_or((0, 0), |(count, each)| (count, each as u32));
            let channel = 2 * self.peers.partition_point(|&other| other < peer) as u32 + u32::from(sends);
            MailboxChunk { address: address as u64, bytes: bytes as u64, used, record_bytes, channel }
        };
        let mut chunks: Vec<_> = chunks.iter().map(describe).collect();
        chunks.sort_by_key(|chunk| chunk.channel);
        // A thread for each cursor, and if there are blocks enough a warp for each piece.
        let pieces: u64 = chunks.iter().map(|chunk| chunk.bytes.div_ceil(layout.piece_bytes.into())).sum();
        let blocks = pieces.div_ceil(u64::from(THREADS / 32)).min(MOST_BLOCKS.into()) as u32;
        let blocks = blocks.max((2 * self.params.peer_count * layout.lanes).div_ceil(THREADS));
        let mut params = self.params;
        for part in chunks.chunks(params.chunks.len()) {
            (params.first, params.count) = (params.first + params.count, part.len() as u32);
            params.chunks[..part.len()].copy_from_slice(part);
            let is_last = (params.first + params.count) as usize == chunks.len();
            params.task = (if is_last { MailboxTask::Deliver } else { MailboxTask::Store }) as u32;
            // SAFETY: the caller's promise.
            unsafe { self.launch(&params, if is_last { blocks } else { 1 }) }?;
        }
        Ok(())
    }

    fn real_bytes(&self) -> Option<u64> {
        // SAFETY: the status is live, and a count for each peer follows it, which is written whole.
        Some(
            (0..self.peers.len())
                .map(|peer| unsafe { self.status().add(1).cast::<u64>().add(peer).read_volatile() })
                .sum(),
        )
    }

    fn end(&self, orderly: bool) {
        self.stop();
        let has_failed = Job::current().is_some_and(|job| job.has_failed.fetch_or(!orderly, SeqCst));
        let task = if has_failed { MailboxTask::Drain } else { MailboxTask::DrainAndQuiet };
        // An error means that the context is lost, and with it every kernel.
        let _ = orderly.then(|| self.run(task));
        let lease = self.lease.lock().unwrap_or_else(PoisonError::into_inner).take();
        let _ = lease.as_ref().map(|_| self.stream.synchronize());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_peers_fits_in_a_region() {
        for peers in 1..2048 {
            let layout = layout(peers);
            assert!(layout.region_bytes() <= REGION_BYTES && layout.piece_bytes >= 2048, "{peers}: {layout:?}");
            assert!(2 * peers as u32 * layout.lanes <= MOST_BLOCKS * THREADS);
        }
    }
}

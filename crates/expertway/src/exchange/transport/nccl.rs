//! NCCL's sends and receives as a transport.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use expertway_jit::{Communicator, DeviceBuffer, Gpu, Nccl, NcclId, OwnedStream, Stream, Transfer};

use super::chunk::{Chunk, swaps};
use super::gpu::{GpuTransport, connect_in_time};
use crate::base::{Error, Result};
use crate::exchange::layout::GRACE;

const RETRY_PERIOD: Duration = Duration::from_millis(10);

pub(crate) struct NcclTransport {
    communicator: Communicator,
    /// Held during each batch.
    has_ended: Mutex<bool>,
}

fn transfers(chunks: &[Chunk]) -> Vec<Transfer> {
    chunks.iter().map(|&Chunk { peer, sends, address, bytes, .. }| Transfer { peer, sends, address, bytes }).collect()
}

impl NcclTransport {
    /// Every rank calls this at once. It connects to each peer, which NCCL would otherwise do in the first exchange.
    pub fn open(
        (gpu, stream): (&Arc<Gpu>, &Arc<OwnedStream>),
        id: NcclId,
        (rank, ranks): (usize, usize),
        peers: Vec<usize>,
        timeout: Duration,
    ) -> Result<Self> {
        let (gpu, stream) = (gpu.clone(), stream.clone());
        connect_in_time("NCCL", timeout, move || {
            let bytes = DeviceBuffer::alloc(&gpu, 32)?;
            let chunks = swaps(peers, 16, |_, sends| bytes.address() as usize + 16 * usize::from(sends));
            let communicator = Nccl::get()?.connect(&gpu, id, rank, ranks)?;
            // SAFETY: the communicator is new, and the buffer outlives the wait.
            unsafe { communicator.transfer(&transfers(&chunks), stream.stream()) }?;
            stream.synchronize()?;
            Ok(Self { communicator, has_ended: Mutex::new(false) })
        })
    }
}

impl GpuTransport for NcclTransport {
    unsafe fn deliver(&self, chunks: &[Chunk], stream: Stream) -> Result<()> {
        let has_ended = self.has_ended.lock().unwrap_or_else(PoisonError::into_inner);
        if *has_ended {
            return Err(Error::Group("NCCL has been stopped".into()));
        }
        // SAFETY: the caller's promise, and the lock keeps the communicator from ending.
        Ok(unsafe { self.communicator.transfer(&transfers(chunks), stream) }?)
    }

    fn is_broken(&self) -> bool {
        // SAFETY: only the watchdog calls this, and it ends the communicator afterwards.
        unsafe { self.communicator.check() }.is_err()
    }

    fn end(&self, orderly: bool) {
        // A call that holds the lock for this long is blocked in NCCL, and only an abort releases it.
        let start = Instant::now();
        while self.has_ended.try_lock().map(|mut has_ended| *has_ended = true).is_err() && start.elapsed() < GRACE {
            thread::sleep(RETRY_PERIOD);
        }
        // SAFETY: no batch starts once the rank has left.
        unsafe { self.communicator.clone().end(!orderly) }
    }
}

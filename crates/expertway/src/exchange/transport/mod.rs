//! What carries bytes between nodes. A transport delivers batches of chunks, and knows nothing of tokens.

mod chunk;
mod gpu;
mod host;
pub(crate) mod mailbox;
mod nccl;
pub(crate) mod nvshmem;
pub(crate) mod simulated;

use expertway_jit::Event;

pub use self::chunk::Chunk;
pub(crate) use self::chunk::swaps;
pub(crate) use self::gpu::{GpuTransport, SideStream, connect_in_time};
pub use self::host::{HostTransport, MakeTransport};
pub(crate) use self::nccl::NcclTransport;

pub(crate) enum AnyTransport {
    Gpu(SideStream),
    Host(Box<dyn HostTransport>),
}

impl AnyTransport {
    /// The bytes that it has sent, if it leaves out padding.
    pub fn real_bytes(&self) -> Option<u64> {
        match self {
            Self::Gpu(side) => side.transport.real_bytes(),
            Self::Host(host) => host.real_bytes(),
        }
    }
}

/// The signal that a batch has ended here: its chunks from other ranks have arrived, and its own may be overwritten.
pub(crate) enum Mark {
    Event(Event),
    Batches(u64),
}

//! What carries bytes between nodes. A transport delivers batches of chunks, and knows nothing of tokens.

mod chunk;
mod gpu;
mod host;
mod nccl;

use expertway_jit::Event;

pub use self::chunk::Chunk;
pub(crate) use self::chunk::swaps;
pub(crate) use self::gpu::{GpuTransport, SideStream};
pub use self::host::{HostTransport, MakeTransport};
pub(crate) use self::nccl::NcclTransport;

pub(crate) enum Transport {
    Gpu(SideStream),
    Host(Box<dyn HostTransport>),
}

/// The signal that a batch has ended here: its chunks from other ranks have arrived, and its own may be overwritten.
pub(crate) enum Mark {
    Event(Event),
    Batches(u64),
}

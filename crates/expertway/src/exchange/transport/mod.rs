//! What carries bytes between nodes. A transport runs batches of sends and receives, and knows nothing of tokens.

mod host;
mod nccl;
mod swap;

use expertway_jit::Event;

pub use self::host::{HostTransport, MakeTransport};
pub(crate) use self::nccl::NcclTransport;
pub(crate) use self::swap::swaps;

pub(crate) enum Transport {
    Nccl(NcclTransport),
    Host(Box<dyn HostTransport>),
}

/// The end of some transfers.
pub(crate) enum Mark {
    Event(Event),
    Batches(u64),
}

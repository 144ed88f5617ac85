//! What carries bytes between nodes. A transport runs batches of sends and receives, and knows nothing of tokens.

mod host;
mod nccl;
mod swap;

use expertway_jit::Event;

pub use self::host::{Connect, Wire};
pub(crate) use self::{nccl::NcclLine, swap::swaps};

pub(crate) enum Line {
    Nccl(NcclLine),
    Wire(Box<dyn Wire>),
}

/// The end of some transfers.
pub(crate) enum Mark {
    Event(Event),
    Batches(u64),
}

//! A transport that the host drives, for CPU ranks. The Python front implements it over Gloo.

use super::chunk::Chunk;
use crate::base::Result;

/// Carries bytes between CPU ranks of different nodes. Those of one pair of ranks arrive in order.
pub trait HostTransport: Send + Sync {
    /// Starts a batch of chunks, whose memory stays valid until it has ended or the transport has been closed.
    fn start(&self, chunks: &[Chunk]) -> Result<()>;
    /// Waits a moment for the first `batches`. Unless they have ended, returns a peer that holds them up, and whether
    /// its connection has broken.
    fn wait(&self, batches: u64) -> Result<Option<(usize, bool)>>;
    /// Ends all transfers.
    fn close(&self);
    /// The bytes that it has sent, if it leaves out padding.
    fn real_bytes(&self) -> Option<u64> {
        None
    }
}

/// Makes a CPU group's transport, given the group's unique name and its number of ranks. Every rank calls it at once.
pub type MakeTransport<'a> = Option<&'a mut dyn FnMut(u64, usize) -> Result<Box<dyn HostTransport>>>;

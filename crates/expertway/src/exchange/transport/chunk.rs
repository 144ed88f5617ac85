//! The unit that a transport delivers.

/// Bytes that go to another rank, or come from it. The chunks of one pair of ranks are matched in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// The other rank.
    pub peer: usize,
    /// Whether they go.
    pub sends: bool,
    /// Where they lie here.
    pub address: usize,
    /// Their number, which must be the same at both ends.
    pub bytes: usize,
    /// If the chunk ends in padding: the address of a `u32` on the device that counts the records before it, and the
    /// bytes of a record. The count is the same at both ends. A transport may leave the padding out.
    pub used: Option<(u64, usize)>,
}

/// A send of `bytes` to each peer, and a receive from it. `address` is given the peer, and whether it is the send.
pub(crate) fn swaps(
    peers: impl IntoIterator<Item = usize>,
    bytes: usize,
    address: impl Fn(usize, bool) -> usize,
) -> Vec<Chunk> {
    let one = |peer, sends| Chunk { peer, sends, address: address(peer, sends), bytes, used: None };
    peers.into_iter().flat_map(|peer| [one(peer, true), one(peer, false)]).collect()
}

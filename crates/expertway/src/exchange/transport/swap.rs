//! The batch of transfers in which a rank swaps one message with each of its peers.

use expertway_jit::Transfer;

/// A send of `bytes` to each peer, and a receive from it. `address` is given the peer, and whether it is the send.
pub(crate) fn swaps(
    peers: impl IntoIterator<Item = usize>,
    bytes: usize,
    address: impl Fn(usize, bool) -> usize,
) -> Vec<Transfer> {
    let one = |peer, sends| Transfer { peer, sends, address: address(peer, sends), bytes };
    peers.into_iter().flat_map(|peer| [one(peer, true), one(peer, false)]).collect()
}

//! What crosses the network. `layout.cuh` has the twins of these structs.
//!
//! A send buffer starts with a summary: its sizes, and a count for each of the node's experts and ranks. For each token
//! it has metadata, with the token's ids and any destinations within the node, and a payload: row, scales and weights.

use expertway_jit::params;

use crate::base::Matrix;
use crate::exchange::layout::{Header, Operands, Step};
use crate::numeric::{DTYPE_CODES, DType};

/// The [`Header::batch`] of send buffers that have their exact sizes.
pub(super) const EXACT: u32 = u32::MAX;
/// A summary's counts start after this many words.
pub(super) const SUMMARY_SIZES: usize = 4;

/// Whether a combine sends back a partial sum for each node, rank or slot. A send buffer has a size in each unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Granularity {
    Node,
    Rank,
    Slot,
}

/// The sizes of a send buffer that is padded to the header's batch, for a node of `ranks`.
pub(super) fn padded_sizes(header: &Header, ranks: usize) -> [u32; 3] {
    [1, header.top_k.min(ranks as u32), header.top_k].map(|each| each * header.batch)
}

/// The same field, from `address` on, of records that lie `pitch` bytes apart.
pub(super) fn field_at(address: usize, pitch: usize, dtype: DType, [rows, cols]: [usize; 2]) -> Matrix {
    Matrix { address, dtype, rows, cols, row_stride: pitch / dtype.bytes() }
}

pub(super) fn payload_pitch(step: &Step) -> usize {
    let weights = if step.header.weighted != 0 { step.header.id_columns() } else { 0 };
    step.layout.pitch as usize + (4 * (step.header.scales as usize + weights)).next_multiple_of(16)
}

/// The rows, scales and weights of that many tokens' payload.
pub(super) fn payload_at(address: u64, outer: &Step, rows: usize) -> Operands {
    let (header, pitch) = (&outer.header, payload_pitch(outer));
    let part = |offset: usize, dtype, cols| field_at(address as usize + offset, pitch, dtype, [rows, cols]);
    let (scales_at, scales) = (outer.layout.pitch as usize, header.scales as usize);
    Operands {
        scales: (scales > 0).then(|| part(scales_at, DType::F32, scales)),
        weights: (header.weighted != 0).then(|| part(scales_at + 4 * scales, DType::F32, header.id_columns())),
        ..Operands::new(part(0, DTYPE_CODES[header.dtype as usize], header.width as usize))
    }
}

/// The values of [`NetworkStatus::state`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NetworkState {
    Idle,
    Handshake,
    Transferring,
    Completing,
}

params! {
    /// One of a token's slots, as its source rank keeps it across nodes, in place of a `Slot`.
    pub(super) struct NetworkSlot {
        // -1 if the slot is unused.
        pub expert: i32,
        // For each `Granularity`, where the slot's partial sum lies in the send buffer of its node.
        pub offsets: [u32; 3],
    }
}

params! {
    /// What peers tell each other before the transfers, and again after them as the completion. Its size is fixed, so
    /// that ranks which disagree can always find out.
    pub(super) struct Handshake {
        pub header: Header,
        pub granularity: u32,
        pub failed: u32,
        // The sizes of the send buffer for the peer's node, when a route is new.
        pub sizes: [u32; 3],
    }
    nests Header
}

params! {
    /// The network's status block: host memory in which the watchdog sees progress. The handshakes to each peer follow
    /// it, and then those from each peer.
    pub(super) struct NetworkStatus {
        pub sent_bytes: u64,
        // The number of the last handshake.
        pub number: u32,
        pub state: u32,
        // 1 more than the rank of a peer that has reported a failure, or 0.
        pub broken: u32,
    }
}

params! {
    /// What the inter-node kernels need besides a step and its operands.
    pub(crate) struct NetworkContext {
        // The plan: u32[ranks][3] locations, the ranks node by node, u32[nodes + 1] offsets into those, and the peers.
        pub locations: u64,
        pub members: u64,
        pub first_member: u64,
        pub peers: u64,
        pub status: u64,
        // Words that are not 0 once this rank has failed on the device, and once it has left.
        pub failed: u64,
        pub gone: u64,
        // These three point to this rank's send buffers while it sends, and then to those that it relays.
        pub summaries: u64,
        pub metadata: u64,
        pub payload: u64,
        // What a completion adds to the bytes sent.
        pub bytes: u64,
        pub nodes: u32,
        pub peer_count: u32,
        pub summary_words: u32,
        pub metadata_bytes: u32,
        // The tokens whose metadata fits in each of this rank's send buffers.
        pub metadata_capacity: u32,
        // The bytes from one token's payload, or from one partial sum, to the next.
        pub pitch: u32,
        pub granularity: u32,
        // The `NetworkState` during this handshake, and the state after it.
        pub state: u32,
        pub next_state: u32,
    }
}

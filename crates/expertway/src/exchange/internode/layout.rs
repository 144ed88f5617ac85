//! What crosses the network. `network.cuh` has the twins of these structs.
//!
//! A stream has a *head*, with its sizes and a count for each of the node's experts and ranks. For each token it has a
//! *note*, followed by the token's ids within the node and any destinations there, and its *cargo*: row, scales, weights.

use expertway_jit::params;

use crate::{
    base::matrix::Matrix,
    exchange::layout::{Header, Operands, Step},
    numeric::dtype::{DTYPE_CODES, DType},
};

/// The [`Header::batch`] of streams that have their exact sizes.
pub(super) const EXACT: u32 = u32::MAX;
/// A head's counts start after this many words.
pub(super) const HEAD_SIZES: usize = 4;

/// What a combine sends back a term for. A stream has a size in each of these units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grain {
    Node,
    Rank,
    Slot,
}

/// The sizes of a stream that is padded to the header's batch, for a node of `ranks`.
pub(super) fn padded_sizes(header: &Header, ranks: usize) -> [u32; 3] {
    [1, header.top_k.min(ranks as u32), header.top_k].map(|each| each * header.batch)
}

/// The same field, from `address` on, of records that lie `pitch` bytes apart.
pub(super) fn field_at(address: usize, pitch: usize, dtype: DType, [rows, cols]: [usize; 2]) -> Matrix {
    Matrix { address, dtype, rows, cols, row_stride: pitch / dtype.bytes() }
}

pub(super) fn cargo_pitch(step: &Step) -> usize {
    let weights = if step.header.weighted != 0 { step.header.shown_slots() } else { 0 };
    step.parts.pitch as usize + (4 * (step.header.scales as usize + weights)).next_multiple_of(16)
}

/// The rows, scales and weights of that many tokens' cargo.
pub(super) fn cargo_at(address: u64, outer: &Step, rows: usize) -> Operands {
    let (header, pitch) = (&outer.header, cargo_pitch(outer));
    let part = |offset: usize, dtype, cols| field_at(address as usize + offset, pitch, dtype, [rows, cols]);
    let (scales_at, scales) = (outer.parts.pitch as usize, header.scales as usize);
    Operands {
        scales: (scales > 0).then(|| part(scales_at, DType::F32, scales)),
        weights: (header.weighted != 0).then(|| part(scales_at + 4 * scales, DType::F32, header.shown_slots())),
        ..Operands::new(part(0, DTYPE_CODES[header.dtype as usize], header.width as usize))
    }
}

/// The values of [`Board::phase`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Idle,
    Greeting,
    Moving,
    Sealing,
}

params! {
    /// One of a token's slots, as its source keeps it in place of a `Slot`.
    pub(super) struct Leg {
        // -1 if the slot is unused.
        pub expert: i32,
        // For each `Grain`, where the slot's term lies in the stream of its node.
        pub places: [u32; 3],
    }
}

params! {
    /// What peers tell each other before an exchange, and again as its seal. Its size never varies, so that ranks which
    /// disagree can always find out.
    pub(super) struct Greeting {
        pub header: Header,
        pub grain: u32,
        pub failed: u32,
        // Of the stream for the peer's node, when a route is new.
        pub sizes: [u32; 3],
    }
    nests Header
}

params! {
    /// Host memory in which the watchdog sees how far the network has come. A greeting to each peer follows it, and then
    /// one from each.
    pub(super) struct Board {
        pub sent_bytes: u64,
        // Of the last greeting.
        pub number: u32,
        pub phase: u32,
        // 1 more than a peer which says that it has failed, or 0.
        pub broken: u32,
    }
}

params! {
    /// What the network's kernels need besides a step and its operands.
    pub(crate) struct Relay {
        // The plan: u32[ranks][3] seats, the ranks node by node, u32[nodes + 1] starts of nodes among those, and the peers.
        pub seats: u64,
        pub members: u64,
        pub first_member: u64,
        pub peers: u64,
        pub board: u64,
        // Words that are not 0 once this rank has failed on the device, and once it has left.
        pub failed: u64,
        pub gone: u64,
        // Those of this rank's streams while it sends, and then those of its guests.
        pub heads: u64,
        pub notes: u64,
        pub cargo: u64,
        // What a seal adds to the bytes sent.
        pub bytes: u64,
        pub nodes: u32,
        pub peer_count: u32,
        pub head_words: u32,
        pub note_bytes: u32,
        // The room for each of this rank's own streams of notes.
        pub stream_notes: u32,
        // Of the cargo, or of a combine's terms.
        pub pitch: u32,
        pub grain: u32,
        // The `Phase` that a greeting is in, and the one that follows it.
        pub phase: u32,
        pub next_phase: u32,
    }
}

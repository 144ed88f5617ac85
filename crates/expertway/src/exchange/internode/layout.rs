//! What crosses the network. `layout.cuh` has the twins of these structs.
//!
//! A send buffer starts with a summary: its sizes, and a count for each of the node's experts and ranks. For each token
//! it has metadata, with the token's ids and any destinations within the node, and a payload: row, scales and weights.

use crate::base::Matrix;
use crate::exchange::layout::{Header, Operands, Step};
use crate::numeric::{DTYPE_CODES, DType};
pub(crate) use crate::params::{Handshake, NetworkContext, NetworkSlot, NetworkState, NetworkStatus};

/// The [`Header::batch`] of send buffers that have their exact sizes.
pub(super) const EXACT: u32 = u32::MAX;
/// A summary's counts start after this many words.
pub(super) const SUMMARY_SIZES: usize = 4;
/// The word of a summary that counts the tokens which are not padding.
pub(super) const USED_TOKENS: usize = 3;

/// Whether a combine sends back a partial sum for each node, rank or slot. A send buffer has a size in each unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Granularity {
    Node,
    Rank,
    Slot,
}

impl NetworkContext {
    /// The granularity and `float_sums`, as ranks compare them.
    pub(super) fn format(&self) -> u32 {
        if self.float_sums != 0 { Granularity::Slot as u32 + 1 } else { self.granularity }
    }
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

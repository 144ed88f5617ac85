//! The caller's tensors for one phase of a step, once checked.

use expertway_jit::params;

use crate::base::{Matrix, Memory, Result, require};
use crate::numeric::DType;
use crate::runtime::{Argument, Device, MAX_FEATURES};

/// Inputs when sending and outputs when receiving, except for a combine's weights and biases.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Operands {
    pub rows: Matrix,
    pub scales: Option<Matrix>,
    pub ids: Option<Matrix>,
    /// One for each slot of a token, or of a received token with `slot_rows`. With rows sorted by expert, one a row.
    pub weights: Option<Matrix>,
    pub counts: Option<Matrix>,
    pub offsets: Option<Matrix>,
    pub biases: [Option<Matrix>; 2],
    /// Whether partial sums are added in the order of ranks, and not of slots.
    pub by_rank: bool,
    /// Bytes, `[tokens, ranks]`: where tokens go, if not to the ranks of their ids.
    pub destinations: Option<Matrix>,
    /// The weights that go with a combine's rows.
    pub carried: Option<Matrix>,
    /// `[source ranks + 1, experts + ranks]`: running totals of the counts that a relay rank has received.
    pub relay_counts: Option<Matrix>,
    /// `[received tokens, top_k]`, int32: the rows whose weighted sum is a token's partial sum. Only a GPU takes these.
    pub slot_rows: Option<Matrix>,
    /// For a direct combine, `u64[rows]`: gets the address in a window of each row that `slot_rows` names. Otherwise 0.
    pub row_addresses: u64,
    pub records: Records,
    pub output: OutputOptions,
}

params! {
    /// The addresses of what `ReceivedExtras` asks for, or 0.
    pub(crate) struct Records {
        pub tally: u64,
        pub rank_ends: u64,
        pub expert_ends: u64,
        pub spans: u64,
        pub source_tokens: u64,
        pub sources: u64,
        pub batch_stride: u32,
    }
}

params! {
    /// How a receive phase departs from the usual way to write its outputs.
    pub(crate) struct OutputOptions {
        // Unless 0, scales lie column by column within each block of this many rows.
        pub scale_block: u32,
        // Whether the weights of other ranks' slots arrive too.
        pub all_weights: u32,
        // Whether the rows between experts are left as they are.
        pub leaves_gaps: u32,
        // Whether the rows past those in use become zeros.
        pub clears_spare: u32,
        // Whether each slot gets the carried weight of its own partial sum, and not the total of all.
        pub selects: u32,
        // Unless 0, a relay rank forwards partial sums of this `Granularity` to their source ranks, without adding
        // them.
        pub forwards: u32,
    }
}

impl Operands {
    pub fn new(rows: Matrix) -> Self {
        Self { rows, ..Self::default() }
    }

    pub fn row_bytes(&self) -> usize {
        self.rows.cols * self.rows.dtype.bytes()
    }
}

/// Rows that `device` can move in whole words.
pub(crate) fn movable_rows(name: &str, argument: Argument<'_>, device: &Device) -> Result<Matrix> {
    let [_, width] = argument.dims(["rows", "hidden"])?;
    require!(
        (8..=MAX_FEATURES).contains(&width) && width.is_multiple_of(8),
        "`{name}` has rows of {width} elements, but must have a multiple of 8, from 8 to {MAX_FEATURES}"
    );
    let rows = argument.distinct_rows()?;
    if rows.dtype != DType::F8E4M3 {
        return argument.vector_rows();
    }
    require!(
        device.memory() == Memory::Host || rows.rows == 0 || (rows.address | rows.row_stride).is_multiple_of(8),
        "`{name}` starts at {:#x} with rows {} bytes apart, but on a GPU both must be multiples of 8; pass a \
         contiguous copy",
        rows.address,
        rows.row_stride
    );
    Ok(rows)
}

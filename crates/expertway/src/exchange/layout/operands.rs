//! The caller's tensors for one phase of a step, once checked.

use crate::base::{Matrix, Memory, Result, require};
use crate::numeric::DType;
pub(crate) use crate::params::{OutputOptions, Records, RowProgress};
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
    pub overlap: RowProgress,
    pub records: Records,
    pub output: OutputOptions,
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

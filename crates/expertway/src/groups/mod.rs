//! Rows in groups, one for each expert: their counts, and the table of their tiles.

pub(crate) mod counts;
pub(crate) mod schedule;

pub(crate) use self::counts::{most_tiles, read_counts};
pub(crate) use self::schedule::{
    EXTENT_BYTES, ScheduleKernel, ScheduleParams, TileTable, UsedRows, extents_from_counts, from_counts,
};

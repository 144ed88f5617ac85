//! Rows in groups, one for each expert: their counts, and the table of their tiles.

pub(crate) mod counts;
pub(crate) mod schedule;

//! How many rows each group has.

use crate::base::{Matrix, Result, require};

/// Of `rows` in all, and with a `capacity` at most so many each.
///
/// # Safety
/// `counts` must be a readable row of indices.
pub(crate) unsafe fn read_counts(counts: &Matrix, rows: usize, capacity: Option<usize>) -> Result<Vec<usize>> {
    // SAFETY: by this function's contract.
    let counts: Vec<i64> = (0..counts.cols).map(|group| unsafe { counts.index(0, group) }).collect();
    for (group, &count) in counts.iter().enumerate() {
        require!(count >= 0, "`counts` is {count} for expert {group}, but must not be negative");
        if let Some(capacity) = capacity {
            require!(
                count as usize <= capacity,
                "`counts` is {count} for expert {group}, but must be at most the capacity, {capacity}"
            );
        }
    }
    let sum: i128 = counts.iter().copied().map(i128::from).sum();
    require!(sum <= rows as i128, "`counts` sums to {sum}, but must sum to at most the number of rows, {rows}");
    Ok(counts.into_iter().map(|count| count as usize).collect())
}

/// The most tiles of `tile_rows` that `rows` rows can make, however they fall into `groups` groups.
pub(crate) fn most_tiles(rows: usize, groups: usize, tile_rows: u32) -> usize {
    let started = groups.min(rows);
    started + (rows - started) / tile_rows as usize
}

//! What cutting a GEMM or a wgrad into tasks needs: each group's rows, and even parts.

use std::slice;

use crate::base::{Matrix, Result, require};
use crate::groups::read_counts;

/// Tiles get narrower until each thread has this many, so that all finish at about the same time.
pub(super) const TASKS_PER_THREAD: usize = 4;
/// Below this many multiplications, waking threads costs more than it saves.
pub(super) const PARALLEL_MULTIPLIES: usize = 1 << 18;

/// The input of a GEMM, sorted by group.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub matrix: Matrix,
    /// Which of the matrix's rows each row is, if they are not in order.
    pub gather: Option<&'a [u32]>,
}

impl Rows<'_> {
    /// Which of the matrix's rows `row` is.
    #[inline(always)]
    pub(super) fn source(&self, row: usize) -> usize {
        self.gather.map_or(row, |gather| gather[row] as usize)
    }
}

/// The length, a multiple of `step` as `limit` is, that cuts `total` into the fewest and most even parts up to `limit`.
pub(super) fn even_part(total: usize, limit: usize, step: usize) -> usize {
    total.div_ceil(total.div_ceil(limit)).next_multiple_of(step)
}

/// Each group's share of `rows`. Without `counts`, one group has them all.
///
/// # Safety
/// As for [`read_counts`].
pub(super) unsafe fn group_rows(counts: Option<Matrix>, rows: usize) -> Result<Vec<usize>> {
    // SAFETY: by this function's contract.
    counts.map_or_else(|| Ok(vec![rows]), |counts| unsafe { read_counts(&counts, rows, None) })
}

/// The first `used` indices, each checked to be one of `rows` rows.
///
/// # Safety
/// `gather` must be a row of that many int32, which stay readable and unchanged while the result is in use.
pub(super) unsafe fn read_gather(gather: &Option<Matrix>, used: usize, rows: usize) -> Result<Option<&[u32]>> {
    let Some(gather) = gather.filter(|_| used > 0) else { return Ok(None) };
    // SAFETY: by this function's contract.
    let indices = unsafe { slice::from_raw_parts(gather.at::<u32>(0, 0), used) };
    for (row, &index) in indices.iter().enumerate() {
        let shown = index as i32;
        require!((index as usize) < rows, "`gather` is {shown} for row {row}, but must be at least 0 and below {rows}");
    }
    Ok(Some(indices))
}

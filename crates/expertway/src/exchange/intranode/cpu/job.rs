//! What the CPU's workers share: the buffers of a step, and copying rows on several threads.

use std::{ops::Range, ptr::with_exposed_provenance_mut, slice};

use crate::base::Matrix;
use crate::exchange::layout::{Kind, Operands, Step};
use crate::numeric::DTYPE_CODES;
use crate::runtime::Team;

/// The bytes that one task moves. Less than this in all is left to the caller's thread.
const TASK_BYTES: usize = 1 << 18;

/// One phase of a step, while its buffers are this rank's to use.
pub(super) struct Job<'a> {
    pub step: &'a Step,
    pub operands: &'a Operands,
    pub number: u64,
    pub masked: &'a [u32],
}

impl Job<'_> {
    pub fn top_k(&self) -> usize {
        self.step.header.top_k as usize
    }

    pub fn unmasked(&self) -> impl Iterator<Item = usize> {
        (0..self.step.comm.ranks as usize).filter(|&rank| self.masked[rank] == 0)
    }

    /// The address of a part of `rank`'s buffer.
    pub fn part(&self, rank: usize, offset: u64) -> u64 {
        self.step.comm.buffer(rank, self.number) as u64 + offset
    }

    /// The rows of `rank`'s buffer, as a matrix like the operands' own.
    pub fn buffer_rows(&self, rank: usize) -> Matrix {
        let (dtype, cols) = (DTYPE_CODES[self.step.header.dtype as usize], self.operands.rows.cols);
        let (address, layout) = (self.part(rank, self.step.layout.rows) as usize, &self.step.layout);
        let rows = layout.capacity as usize * layout.partials as usize;
        Matrix { address, dtype, rows, cols, row_stride: layout.pitch as usize / dtype.bytes() }
    }

    pub fn for_each(&self, items: Range<usize>, visit: impl Fn(usize) + Sync) {
        for_each_row(items, self.operands.row_bytes(), visit);
    }

    /// The bytes of rows that this phase moves between ranks, in all its rounds.
    ///
    /// # Safety
    /// The step's tables are valid.
    pub unsafe fn moved_bytes(&self) -> u64 {
        let Step { comm, tables, header, .. } = self.step;
        let (own, ranks, experts) = (comm.rank as usize, comm.ranks as usize, comm.local_experts as usize);
        // SAFETY: the caller's promise.
        let before = |rank| unsafe {
            match self.step.is(Kind::CombineSlots) {
                true if rank == ranks => entry::<u32>(tables.counts, 0, experts).iter().sum(),
                true => entry::<u32>(tables.earlier_rows, rank, experts).iter().sum(),
                false => entry::<u32>(tables.first_of_rank, rank, 1)[0],
            }
        };
        let rows = before(ranks) - (before(own + 1) - before(own));
        u64::from(rows) * (self.operands.row_bytes() as u64 + 4 * u64::from(header.scales))
    }
}

/// Calls `visit` with each of `items`, on several threads if there are enough bytes.
pub(crate) fn for_each_row(items: Range<usize>, row_bytes: usize, visit: impl Fn(usize) + Sync) {
    let each = TASK_BYTES.div_ceil(row_bytes);
    let task = |task: usize| items.clone().skip(task * each).take(each).for_each(&visit);
    Team::new(items.len() > each).run(&[(items.len().div_ceil(each), &task)]);
}

/// Entry `index` of a table whose entries are `len` values each.
///
/// # Safety
/// The entry must be readable, and written by nobody meanwhile.
pub(crate) unsafe fn entry<'m, T>(address: u64, index: usize, len: usize) -> &'m [T] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(with_exposed_provenance_mut::<T>(address as usize).add(index * len), len) }
}

/// # Safety
/// As for [`entry`], and nobody else may read it either.
pub(crate) unsafe fn entry_mut<'m, T>(address: u64, index: usize, len: usize) -> &'m mut [T] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut::<T>(address as usize).add(index * len), len) }
}

/// # Safety
/// Both rows must be valid and apart, and of the same type and length.
pub(super) unsafe fn copy_row(from: &Matrix, from_row: usize, to: &Matrix, to_row: usize) {
    // SAFETY: the caller's promise.
    unsafe { to.at::<u8>(to_row, 0).copy_from_nonoverlapping(from.at(from_row, 0), from.cols * from.dtype.bytes()) }
}

/// # Safety
/// The rows must be writable.
pub(crate) unsafe fn fill_rows(matrix: &Matrix, rows: Range<usize>, byte: u8) {
    for row in rows.filter(|_| matrix.cols > 0) {
        // SAFETY: the caller's promise.
        unsafe { matrix.at::<u8>(row, 0).write_bytes(byte, matrix.cols * matrix.dtype.bytes()) };
    }
}

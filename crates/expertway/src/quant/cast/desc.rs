//! A cast, as the back ends are given it.

use super::format::Blocking;
use super::history::HistoryParams;
use super::operands::{Orientation, Stack};
use crate::base::Matrix;
use crate::groups::most_tiles;
use crate::numeric::{ScaleRule, SmallFloat};

/// Both back ends work in tiles of this many rows and columns, which no block crosses.
pub(super) const TILE: usize = 128;

/// A [`Cast`](super::Cast) whose arguments have been checked.
#[derive(Clone, Copy, Debug)]
pub(super) struct Casting {
    pub x: Stack,
    /// The rows that are cast, which are those of `gather` if there is one.
    pub rows: usize,
    /// `[1, rows]`, int32.
    pub gather: Option<Matrix>,
    /// `[1, groups]`, with values not yet checked.
    pub counts: Option<Matrix>,
    pub element: SmallFloat,
    pub blocking: Blocking,
    /// For FP32 scales, NVFP4's included.
    pub rule: ScaleRule,
    /// The addresses of delayed scaling's two numbers.
    pub multiplier: Option<usize>,
    pub amax: Option<usize>,
    /// With one, the pass that measures may cast too, and the second pass runs only if that cast was wrong.
    pub history: Option<HistoryParams>,
    /// By rows, and by columns.
    pub copies: [Option<Orientation>; 2],
}

impl Casting {
    /// Whether a first pass must find the greatest magnitude of all.
    pub fn measures(&self) -> bool {
        matches!(self.blocking, Blocking::Whole | Blocking::Nv) && self.multiplier.is_none()
    }

    /// The last two sizes of the plain result, and of the transposed one.
    pub fn result_sides(&self) -> [[usize; 2]; 2] {
        let padded_rows = if self.counts.is_some() { self.most_row_tiles() * TILE } else { self.rows };
        [[self.rows, self.x.first.cols], [self.x.first.cols, padded_rows]]
    }

    pub fn most_row_tiles(&self) -> usize {
        most_tiles(self.rows, self.counts.map_or(1, |counts| counts.cols), TILE as u32)
    }
}

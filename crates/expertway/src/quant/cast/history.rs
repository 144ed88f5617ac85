//! How a tensor's earlier magnitudes predict its scale. `history.cuh` is the same on a GPU.
//!
//! A history is floats: the magnitude that is expected next, a running mean of how often the prediction held, the place
//! of the next magnitude in the ring, and the ring. A cast checks every prediction, so no result depends on what they
//! hold, and any number of casts may use them at once.

use std::ptr::with_exposed_provenance;
use std::slice;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::{Result, require};
use crate::numeric::ScaleRule;
pub(crate) use crate::params::HistoryParams;
use crate::runtime::{Argument, MAX_ROWS};

const EXPECTED: usize = 0;
const HIT_RATE: usize = 1;
const NEXT: usize = 2;
const RING: usize = 3;
/// The floats of a history that come before its magnitudes.
pub(crate) const HISTORY_HEADER: usize = RING;
/// A hit saves a read, and a miss wastes a write of half that size, so trying pays above a third.
const LEAST_HIT_RATE: f32 = 0.4;

impl HistoryParams {
    pub fn new(history: Argument<'_>) -> Result<Self> {
        let [floats] = history.dims(["floats"])?;
        require!(
            floats > RING && floats <= MAX_ROWS,
            "`history` has {floats} floats, but must have {} to {MAX_ROWS}",
            RING + 1
        );
        Ok(Self { floats: history.matrix()?.address as u64, length: (floats - RING) as u32 })
    }

    /// # Safety
    /// The history must be host memory that is valid for as long as the result is used.
    pub(super) unsafe fn on_host<'a>(self) -> HostHistory<'a> {
        let start = with_exposed_provenance(self.floats as usize);
        // SAFETY: by this function's contract.
        HostHistory(unsafe { slice::from_raw_parts(start, RING + self.length as usize) })
    }
}

#[derive(Clone, Copy)]
pub(super) struct HostHistory<'a>(&'a [AtomicU32]);

impl HostHistory<'_> {
    fn get(self, index: usize) -> f32 {
        f32::from_bits(self.0[index].load(Relaxed))
    }

    fn set(self, index: usize, value: f32) {
        self.0[index].store(value.to_bits(), Relaxed);
    }

    /// The multiplier to try, if it is likely to hold.
    pub fn predict(self, rule: &ScaleRule) -> Option<f32> {
        (self.get(HIT_RATE) > LEAST_HIT_RATE).then(|| rule.scaling(self.get(EXPECTED)).0)
    }

    /// Zero and infinity say nothing about the next tensor, and are left out.
    pub fn record(self, rule: &ScaleRule, magnitude: f32) {
        if magnitude == 0.0 || magnitude.is_infinite() {
            return;
        }
        let hit = rule.scaling(self.get(EXPECTED)).0 == rule.scaling(magnitude).0;
        let rate = self.get(HIT_RATE);
        let rate = if rate > 0.0 { rate.min(1.0) } else { 0.0 };
        self.set(HIT_RATE, 0.75 * rate + if hit { 0.25 } else { 0.0 });
        let length = self.0.len() - RING;
        let place = self.get(NEXT) as usize % length;
        self.set(RING + place, magnitude);
        self.set(NEXT, ((place + 1) % length) as f32);
        self.set(EXPECTED, (RING..self.0.len()).map(|index| self.get(index)).fold(magnitude, f32::max));
    }
}

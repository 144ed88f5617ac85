//! An expert-parallel layer's GEMMs with its exchanges beside them: gate/up starts on the rows that have arrived, and
//! the rows of down leave as they are finished.

use super::cuda::Launches;
use super::desc::Layer;
use crate::base::{Result, Scratch};
use crate::exchange::RowProgress;
use crate::gemm::cuda::{Gemm, OverlapParams};
use crate::runtime::Cuda;

/// With less than this to move, the further kernels cost about what they hide.
const LEAST_BYTES: usize = 16 << 20;
/// One SM in so many pulls rows, which can keep an NVLink busy.
const PULL_SHARE: u32 = 8;
/// To push a row takes an SM as long as to multiply it by this many 16-bit inputs, on an H200.
const PUSH_INPUTS: usize = 256;
/// A warp of gate/up has a lane for each block that pulls.
const MOST_PULLERS: u32 = 32;
/// More than a GEMM has on one SM.
const SM_WARPS: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Overlap {
    /// The blocks of each exchange, which take an SM each.
    pullers: u32,
    pub pushers: u32,
    arrived: u64,
    /// The combine's word, and then those of the down GEMM.
    progress: u64,
}

impl Overlap {
    /// `None` if the layer is too small, or its kernels do not allow it. The exchange may use `exchange_sms`.
    pub fn lay_out(cuda: &Cuda, layer: &Layer, exchange_sms: u32, scratch: &mut Scratch) -> Option<Self> {
        let pullers = (cuda.sms / PULL_SHARE).min(exchange_sms).min(MOST_PULLERS) / 2 * 2;
        let bytes = layer.likely_rows * layer.x.cols * layer.mlp.dtype.bytes();
        if pullers == 0 || bytes < LEAST_BYTES || layer.mlp.experts() == 0 || !cuda.capabilities().has_tma {
            return None;
        }
        let gemms = Launches::planned(cuda, layer).gemms;
        if gemms.cast.is_some() || !gemms.gate_up.runs_beside_exchange() || !gemms.down.runs_beside_exchange() {
            return None;
        }
        // Enough to keep up with the down GEMM, in which FP8 inputs take half as long.
        let inputs = gemms.down.desc.weights.inputs * gemms.down.desc.x.dtype.bytes() / 2;
        let wanted = (cuda.sms as usize * PUSH_INPUTS / (PUSH_INPUTS + inputs)) as u32;
        let pushers = wanted.clamp(2, exchange_sms.min(cuda.sms / 4)) / 2 * 2;
        let [arrived, progress] =
            [pullers as usize, 1 + SM_WARPS * cuda.sms as usize].map(|words| scratch.take(4 * words));
        Some(Self { pullers, pushers, arrived, progress })
    }

    pub fn of_dispatch(&self) -> RowProgress {
        RowProgress { progress: self.arrived, words: self.pullers, ..RowProgress::default() }
    }

    /// # Safety
    /// As for [`Launches::multiply`], and the kernel that pulls the rows came just before.
    pub unsafe fn gate_up(&self, cuda: &Cuda, launches: &Launches) -> Result<()> {
        let (gemm, most) = (launches.gemms.gate_up, cuda.sparing(self.pullers));
        let rest = cuda.sparing(most.sms);
        let both = OverlapParams { pullers: self.pullers, arrived: self.arrived, ..OverlapParams::default() };
        let first = Gemm { overlap: OverlapParams { later_blocks: gemm.blocks(&rest), ..both }, ..gemm };
        let second = Gemm { overlap: OverlapParams { first_block: gemm.blocks(&most), ..both }, ..gemm };
        // SAFETY: the caller's promise.
        unsafe { first.launch(&most).and_then(|()| second.launch(&rest)) }
    }

    /// The down GEMM, the SMs that it gets, and what the combine needs to follow it.
    pub fn down(&self, cuda: &Cuda, launches: &Launches) -> (Gemm, Cuda, RowProgress) {
        let overlap = OverlapParams { reached: self.progress + 4, ..OverlapParams::default() };
        let (down, cuda) = (Gemm { overlap, ..launches.gemms.down }, cuda.sparing(self.pushers));
        let (token_of_row, words) = (launches.token_of_row(), 1 + down.math_warps(&cuda));
        (down, cuda, RowProgress { progress: self.progress, token_of_row, table: down.table, words, is_early: 0 })
    }
}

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
/// The exchange gets one SM in so many, which can keep an NVLink busy.
const SHARE: u32 = 8;
/// A warp of gate/up has a lane for each block that pulls.
const MOST_BLOCKS: u32 = 32;
/// More than a GEMM has on one SM.
const SM_WARPS: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Overlap {
    /// Those of the exchange, each of which takes an SM.
    pub blocks: u32,
    arrived: u64,
    /// The combine's word, and then those of the down GEMM.
    progress: u64,
}

impl Overlap {
    /// `None` if the layer is too small, or its kernels do not allow it. The exchange may use `exchange_sms`.
    pub fn lay_out(cuda: &Cuda, layer: &Layer, exchange_sms: u32, scratch: &mut Scratch) -> Option<Self> {
        let blocks = (cuda.sms / SHARE).min(exchange_sms).min(MOST_BLOCKS) / 2 * 2;
        let blocks = std::env::var("EW_SIDE").map_or(blocks, |n| n.parse().unwrap());
        let bytes = layer.likely_rows * layer.x.cols * layer.mlp.dtype.bytes();
        if blocks == 0 || bytes < LEAST_BYTES || layer.mlp.experts() == 0 || !cuda.capabilities().has_tma {
            return None;
        }
        let gemms = Launches::planned(cuda, layer).gemms;
        (gemms.cast.is_none() && gemms.gate_up.runs_beside_exchange() && gemms.down.runs_beside_exchange()).then(|| {
            let [arrived, progress] =
                [blocks as usize, 1 + SM_WARPS * cuda.sms as usize].map(|words| scratch.take(4 * words));
            Self { blocks, arrived, progress }
        })
    }

    pub fn of_dispatch(&self) -> RowProgress {
        RowProgress { progress: self.arrived, words: self.blocks, ..RowProgress::default() }
    }

    /// # Safety
    /// As for [`Launches::multiply`], and the kernel that pulls the rows came just before.
    pub unsafe fn gate_up(&self, cuda: &Cuda, launches: &Launches) -> Result<()> {
        let (gemm, most) = (launches.gemms.gate_up, cuda.sparing(self.blocks));
        let rest = cuda.sparing(most.sms);
        let both = OverlapParams { pullers: self.blocks, arrived: self.arrived, ..OverlapParams::default() };
        let first = Gemm { overlap: OverlapParams { later_blocks: gemm.blocks(&rest), ..both }, ..gemm };
        let second = Gemm { overlap: OverlapParams { first_block: gemm.blocks(&most), ..both }, ..gemm };
        // SAFETY: the caller's promise.
        unsafe { first.launch(&most).and_then(|()| second.launch(&rest)) }
    }

    /// The down GEMM, the SMs that it gets, and what the combine needs to follow it.
    pub fn down(&self, cuda: &Cuda, launches: &Launches) -> (Gemm, Cuda, RowProgress) {
        let overlap = OverlapParams { reached: self.progress + 4, ..OverlapParams::default() };
        let (down, cuda) = (Gemm { overlap, ..launches.gemms.down }, cuda.sparing(self.blocks));
        let (token_of_row, words) = (launches.token_of_row(), 1 + down.math_warps(&cuda));
        (down, cuda, RowProgress { progress: self.progress, token_of_row, table: down.table, words, is_early: 0 })
    }
}

//! The network's own work, on either back end.

use expertway_jit::{GpuInfo, Params, Source, params};

use super::{
    cpu,
    layout::{Board, Greeting, HEAD_SIZES, Leg, Relay},
};
use crate::{
    base::error::Result,
    exchange::{
        intranode::cuda::ExchangeParams,
        layout::{Operands, Step},
    },
    runtime::{
        cuda::Grid,
        device::{Device, Target},
        kernel::{Entry, Kernel},
    },
};

params! {
    pub(crate) struct NetworkParams {
        exchange: ExchangeParams,
        relay: Relay,
    }
    nests ExchangeParams, Relay
}

/// The first five take the step of the whole group, and the others that of a node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum NetworkKernel {
    WriteGreetings,
    ReadGreetings,
    Survey,
    Pack,
    Sum,
    /// With a block for each of the rows of `guest_counts` but the first.
    Unpack,
    OrderSources,
    /// Spoils the rows if a seal has shown, too late, that they may be wrong.
    Verify,
}

impl NetworkKernel {
    const ALL: [Self; 8] = [
        Self::WriteGreetings,
        Self::ReadGreetings,
        Self::Survey,
        Self::Pack,
        Self::Sum,
        Self::Unpack,
        Self::OrderSources,
        Self::Verify,
    ];

    pub(crate) fn sources() -> Vec<Source> {
        Self::ALL.iter().map(Kernel::source).collect()
    }

    /// # Safety
    /// The step's tables, the operands and the relay's memory are valid on the device until it has run the kernel.
    pub(super) unsafe fn run(self, device: &Device, step: &Step, operands: &Operands, relay: &Relay) -> Result<()> {
        let Target::Cuda(cuda) = &device.0 else {
            // SAFETY: the caller's promise.
            unsafe {
                let job = cpu::Job::new(step, operands, relay);
                match self {
                    Self::WriteGreetings => job.write_greetings(),
                    Self::ReadGreetings => job.read_greetings(),
                    Self::Survey => job.survey(),
                    Self::Pack => job.pack(),
                    Self::Sum => job.sum(),
                    // A failure has been raised by now.
                    Self::Verify => {}
                    Self::Unpack => job.unpack(),
                    Self::OrderSources => job.order_sources(),
                }
            }
            return Ok(());
        };
        let (blocks, smem_bytes) = match self {
            Self::WriteGreetings | Self::ReadGreetings => (1, 0),
            Self::Verify => (cuda.sms.min(8), 0),
            Self::Survey => (relay.nodes, 0),
            Self::Pack | Self::Sum => (step.header.tokens.clamp(1, cuda.sms), 0),
            Self::Unpack => (operands.guest_counts.map_or(1, |counts| counts.rows as u32 - 1), 0),
            Self::OrderSources => (1, 4 * step.team.sources * (1 + step.team.local_experts)),
        };
        let params = NetworkParams { exchange: ExchangeParams::new(step, operands), relay: *relay };
        // SAFETY: the caller's promise.
        unsafe { cuda.launch(self, Grid { blocks, smem_bytes }, &params) }
    }
}

impl Kernel for NetworkKernel {
    type Params = NetworkParams;

    const OVERLAPS: bool = false;

    fn all(_: &GpuInfo) -> Vec<Self> {
        Self::ALL.into()
    }

    fn threads(&self) -> u32 {
        match self {
            Self::WriteGreetings | Self::ReadGreetings => 256,
            Self::Survey => 512,
            _ => 1024,
        }
    }

    fn entry(&self) -> Entry {
        let (file, function) = match self {
            Self::WriteGreetings => ("exchange/internode/handshake.cu", "write_greetings"),
            Self::ReadGreetings => ("exchange/internode/handshake.cu", "read_greetings"),
            Self::Survey => ("exchange/internode/dispatch_layout.cu", "survey_streams"),
            Self::Pack => ("exchange/internode/source.cu", "pack_streams"),
            Self::Sum => ("exchange/internode/source.cu", "sum_streams"),
            Self::Unpack => ("exchange/internode/relay.cu", "unpack_notes"),
            Self::OrderSources => ("exchange/internode/relay.cu", "order_sources"),
            Self::Verify => ("exchange/internode/relay.cu", "verify_rows"),
        };
        let checks = [Board::layout_checks, Greeting::layout_checks, Leg::layout_checks].map(|checks| checks());
        let config = format!("{}static_assert(kHeadSizes == {HEAD_SIZES});", checks.concat());
        Entry { config, ..Entry::plain(file, function) }
    }
}

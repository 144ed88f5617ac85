//! The inter-node kernels, and their launch on either back end.

use expertway_jit::{GpuInfo, Params, Source, params};

use super::{
    cpu,
    layout::{Handshake, NetworkContext, NetworkSlot, NetworkStatus, SUMMARY_SIZES},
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
        context: NetworkContext,
    }
    nests ExchangeParams, NetworkContext
}

/// The first five take the step of the whole group, and the others that of a node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum NetworkKernel {
    WriteHandshakes,
    ReadHandshakes,
    DispatchLayout,
    Pack,
    Sum,
    /// Runs a block for each source rank.
    Unpack,
    OrderSources,
    /// Poisons the rows if a completion has reported a failure after they were received.
    Verify,
}

impl NetworkKernel {
    const ALL: [Self; 8] = [
        Self::WriteHandshakes,
        Self::ReadHandshakes,
        Self::DispatchLayout,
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
    /// The step's tables, the operands and the context's memory are valid on the device until it has run the kernel.
    pub(super) unsafe fn run(
        self,
        device: &Device,
        step: &Step,
        operands: &Operands,
        context: &NetworkContext,
    ) -> Result<()> {
        let Target::Cuda(cuda) = &device.0 else {
            // SAFETY: the caller's promise.
            unsafe {
                let job = cpu::Job::new(step, operands, context);
                match self {
                    Self::WriteHandshakes => job.write_handshakes(),
                    Self::ReadHandshakes => job.read_handshakes(),
                    Self::DispatchLayout => job.dispatch_layout(),
                    Self::Pack => job.pack(),
                    Self::Sum => job.sum(),
                    // On the CPU, a failure has already been returned as an error.
                    Self::Verify => {}
                    Self::Unpack => job.unpack(),
                    Self::OrderSources => job.order_sources(),
                }
            }
            return Ok(());
        };
        let (blocks, smem_bytes) = match self {
            Self::WriteHandshakes | Self::ReadHandshakes => (1, 0),
            Self::Verify => (cuda.sms.min(8), 0),
            Self::DispatchLayout => (context.nodes, 0),
            Self::Pack | Self::Sum => (step.header.tokens.clamp(1, cuda.sms), 0),
            Self::Unpack => (operands.relay_counts.map_or(1, |counts| counts.rows as u32 - 1), 0),
            Self::OrderSources => (1, 4 * step.comm.world_ranks * (1 + step.comm.local_experts)),
        };
        let params = NetworkParams { exchange: ExchangeParams::new(step, operands), context: *context };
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
            Self::WriteHandshakes | Self::ReadHandshakes => 256,
            Self::DispatchLayout => 512,
            _ => 1024,
        }
    }

    fn entry(&self) -> Entry {
        let (file, function) = match self {
            Self::WriteHandshakes => ("exchange/internode/handshake.cu", "write_handshakes"),
            Self::ReadHandshakes => ("exchange/internode/handshake.cu", "read_handshakes"),
            Self::DispatchLayout => ("exchange/internode/dispatch_layout.cu", "internode_layout"),
            Self::Pack => ("exchange/internode/source.cu", "pack_send_buffers"),
            Self::Sum => ("exchange/internode/source.cu", "sum_internode"),
            Self::Unpack => ("exchange/internode/relay.cu", "unpack_metadata"),
            Self::OrderSources => ("exchange/internode/relay.cu", "order_sources"),
            Self::Verify => ("exchange/internode/relay.cu", "verify_rows"),
        };
        let checks =
            [NetworkStatus::layout_checks, Handshake::layout_checks, NetworkSlot::layout_checks].map(|checks| checks());
        let config = format!("{}static_assert(kSummarySizes == {SUMMARY_SIZES});", checks.concat());
        Entry { config, ..Entry::plain(file, function) }
    }
}

//! The inter-node kernels, and their launch on either back end.

use super::cpu;
use super::layout::{Handshake, NetworkContext, NetworkSlot, SUMMARY_SIZES, USED_TOKENS};
use crate::base::Result;
use crate::exchange::intranode::cuda::ExchangeParams;
use crate::exchange::layout::{Operands, Step};
use crate::params::{NetworkParams, Params};
use crate::runtime::{Device, Grid, Target, kernel};

kernel! {
    /// The first seven take the step of the whole group, and the others that of a node.
    enum NetworkKernel for NetworkParams {
        WriteHandshakes => ("exchange/internode/handshake.cu", "write_handshakes", 256),
        ReadHandshakes => ("exchange/internode/handshake.cu", "read_handshakes", 256),
        DispatchLayout => ("exchange/internode/dispatch_layout.cu", "internode_layout", 512),
        Pack => ("exchange/internode/source.cu", "pack_send_buffers", 1024),
        Sum => ("exchange/internode/source.cu", "sum_internode", 1024),
        /// These two are for a combine that adds each node's terms first, in FP32.
        PackTerms => ("exchange/internode/node_sums.cu", "pack_terms", 1024),
        SumNodes => ("exchange/internode/node_sums.cu", "sum_nodes", 512),
        /// Runs a block for each source rank.
        Unpack => ("exchange/internode/relay.cu", "unpack_metadata", 1024),
        OrderSources => ("exchange/internode/relay.cu", "order_sources", 1024),
        /// Poisons the rows if a completion has reported a failure after they were received.
        Verify => ("exchange/internode/relay.cu", "verify_rows", 1024),
    }
    pdl: false,
    checks: [
        Handshake::layout_checks(), NetworkSlot::layout_checks(),
        format!("static_assert(kSummarySizes == {SUMMARY_SIZES} && kUsedTokens == {USED_TOKENS});"),
    ].concat(),
}

impl NetworkKernel {
    /// # Safety
    /// The step's tables, the operands and the context's memory are valid on the device until it has run the kernel.
    pub unsafe fn run(self, device: &Device, step: &Step, operands: &Operands, context: &NetworkContext) -> Result<()> {
        let Target::Cuda(cuda) = &device.0 else {
            // SAFETY: the caller's promise.
            unsafe {
                let job = cpu::Job::new(step, operands, context);
                match self {
                    Self::WriteHandshakes => job.write_handshakes(),
                    Self::ReadHandshakes => job.read_handshakes(),
                    Self::DispatchLayout => job.dispatch_layout(),
                    Self::Pack => job.pack(),
                    Self::Sum | Self::SumNodes => job.sum(self == Self::SumNodes),
                    Self::PackTerms => job.pack_terms(),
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
            Self::Pack | Self::Sum | Self::SumNodes => (step.header.tokens.clamp(1, cuda.sms), 0),
            Self::PackTerms => (step.header.batch.div_ceil(32).clamp(1, cuda.sms), 0),
            Self::Unpack => (operands.relay_counts.map_or(1, |counts| counts.rows as u32 - 1), 0),
            Self::OrderSources => (1, 4 * step.comm.world_ranks * (1 + step.comm.local_experts)),
        };
        let params = NetworkParams { exchange: ExchangeParams::new(step, operands), context: *context };
        // SAFETY: the caller's promise.
        unsafe { cuda.launch(self, Grid { blocks, smem_bytes }, &params) }
    }
}

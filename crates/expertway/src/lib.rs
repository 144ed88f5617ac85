//! The Mixture-of-Experts layer on NVIDIA GPUs and on CPUs, with nothing compiled or linked against CUDA.
//!
//! Each operation ([`Route`], [`Experts`], [`GroupedLinear`], [`Linear`]) borrows its inputs as [`Tensor`] views and
//! runs on a [`Device`], writing to outputs and scratch memory that the caller owns. In [`Training`], each also has
//! a backward pass. An [`ExpertGroup`] spreads experts over the ranks of one machine or of many.

mod base;
mod catalogue;
mod checkpoint;
mod exchange;
mod gemm;
mod groups;
mod layer;
mod numeric;
mod permute;
mod quant;
mod reference;
mod route;
mod runtime;

pub use half::{bf16, f16};

pub use crate::base::activation::Activation;
pub use crate::base::buffer::Buffer;
pub use crate::base::error::{Error, GroupError, Result};
pub use crate::checkpoint::{HubOptions, LayerConfig, Part, StoredLayer};
pub use crate::exchange::{
    Arrival, Combine, Dispatch, ExchangeRoute, ExpertGroup, GroupConfig, Received, SentCombine, SentDispatch, Sizes,
    Statistics, Terms,
};
pub use crate::layer::{
    Experts,
    backward::ExpertsGradients,
    forward::Saved,
    linear::{GroupedLinear, Linear, LinearGradients},
    recipe::Recipe,
    training::Training,
};
pub use crate::numeric::fp8::{F8E4M3, F8E5M2};
pub use crate::quant::cast::{Block, Cast, CastOutputs, Coded, Dequantize, Format, Formula};
pub use crate::quant::{
    codec::Zeros,
    formats::LowBit,
    packed::{Packing, Unpacked},
};
pub use crate::quant::{format::WeightFormat, saved::load::SavedWeight, weight::Weight};
pub use crate::route::{Route, Score};
pub use crate::runtime::device::{Backend, Device};
pub use crate::runtime::pass::Allocate;
pub use crate::{
    base::tensor::{Element, Memory, Tensor, TensorMut},
    numeric::dtype::DType,
};

/// Runs the manual's Rust examples as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
mod manual {}

/// What Expertway's own command line and Python binding need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use expertway_jit as jit;

    pub use crate::exchange::{MAX_NODE_RANKS, join_group, refuse, set_interrupt};
    pub use crate::{base::activation::ACTIVATIONS, catalogue::kernel_sources};
    pub use crate::{gemm::cpu::cpu_isa, numeric::dtype::DTYPE_CODES, runtime::threads::set_cpu_threads};

    /// What an exchange between nodes needs of the front, and what the command line reports of one.
    pub mod network {
        pub use crate::exchange::{HostTransport, Plan, find_nodes, machine_name, planned_window_bytes};
    }

    /// What the drop-in for DeepEP needs.
    pub mod deep_ep {
        pub use crate::exchange::{
            CombineExtras, DispatchExtras, ScaleFormat,
            deep_ep::{
                Barrier, Capacity, DispatchLayout, Fetch, Pipe, ReceivedExtras, StepOptions, Table, config_in_bytes,
            },
        };
    }

    /// The steps of training, one at a time.
    pub mod steps {
        pub use crate::{
            gemm::{GemmCall, Operand, epilogue::gradient::ActivationGradient},
            quant::cast::ScaleLayout,
            runtime::pass::Pass,
        };
    }

    /// The checks and the saved form of quantised weights, and torchao's layout of int4.
    pub mod quant {
        pub use crate::quant::{
            formats::fp8::{FP8_BLOCK, FP8_STEP, check_fp8_shapes},
            packed::{PARTS, tiled::Tiling},
            saved::{
                header::{HEADER_FIELDS, read_header, write_header},
                parts::{PartShapes, packing_of_parts},
            },
        };
    }

    /// Reading a checkpoint into memory that the caller owns.
    pub mod checkpoint {
        pub use crate::checkpoint::{
            Answer, Client, StoredModel, named_parts, plain_config, read_packed_part, read_part,
        };
    }

    /// The layer in plain float64, and the measure by which a result matches it.
    pub mod reference {
        pub use crate::reference::{experts, tolerance, worst_error};
    }
}

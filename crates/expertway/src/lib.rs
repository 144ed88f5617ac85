//! The Mixture-of-Experts layer on NVIDIA GPUs and on CPUs, with nothing compiled or linked against CUDA.
//!
//! Each operation ([`Route`], [`Experts`], [`GroupedExperts`], [`GroupedLinear`], [`Linear`]) borrows its inputs as [`Tensor`] views and
//! runs on a [`Device`], writing to outputs and scratch memory that the caller owns. In [`Training`], all but
//! [`GroupedExperts`] also have a backward pass. An [`ExpertGroup`] spreads experts over the ranks of one machine or of many.

mod base;
mod catalogue;
mod checkpoint;
mod exchange;
mod gemm;
mod groups;
mod layer;
mod numeric;
mod params;
mod permute;
mod quant;
mod reference;
mod route;
mod runtime;

pub use half::{bf16, f16};

pub use crate::base::{Activation, Buffer, Element, Error, GroupError, Memory, Result, Tensor, TensorMut};
pub use crate::checkpoint::{HubOptions, LayerConfig, Part, StoredLayer};
pub use crate::exchange::{
    Arrival, Combine, Dispatch, ExchangeRoute, ExpertGroup, GroupConfig, Received, SentCombine, SentDispatch, Sizes,
    Statistics, Terms, Transport,
};
pub use crate::layer::Experts;
pub use crate::layer::backward::ExpertsGradients;
pub use crate::layer::forward::Saved;
pub use crate::layer::grouped::GroupedExperts;
pub use crate::layer::linear::{GroupedLinear, Linear, LinearGradients};
pub use crate::layer::lora::Lora;
pub use crate::layer::recipe::Recipe;
pub use crate::layer::training::Training;
pub use crate::numeric::{DType, F8E4M3, F8E5M2};
pub use crate::quant::cast::{Block, Cast, CastOutputs, Coded, Dequantize, Format, Formula};
pub use crate::quant::codec::Zeros;
pub use crate::quant::format::{InputFormat, WeightFormat};
pub use crate::quant::formats::LowBit;
pub use crate::quant::packed::{Packing, Unpacked};
pub use crate::quant::saved::load::SavedWeight;
pub use crate::quant::weight::Weight;
pub use crate::route::{Route, Score};
pub use crate::runtime::{Allocate, Backend, Device};

/// Runs the manual's Rust examples as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
mod manual {}

/// What Expertway's own command line and Python binding need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use expertway_jit as jit;

    pub use crate::base::ACTIVATIONS;
    pub use crate::catalogue::{kernel_sources, nvshmem_sources};
    pub use crate::exchange::{MAX_NODE_RANKS, join_group, refuse, set_interrupt};
    pub use crate::gemm::cpu::cpu_isa;
    pub use crate::numeric::DTYPE_CODES;
    pub use crate::runtime::set_cpu_threads;

    /// What an exchange between nodes needs of the front, and what the command line reports of one.
    pub mod network {
        pub use crate::exchange::{Chunk, HostTransport, Plan, find_nodes, machine_name, planned_window_bytes};
    }

    /// Training across ranks, with the exchanges beside the GEMMs.
    pub mod across {
        pub use crate::exchange::LateRows;
        pub use crate::layer::across::Across;
    }

    /// What the drop-in for DeepEP needs.
    pub mod deep_ep {
        pub use crate::exchange::deep_ep::{
            Barrier, Capacity, DispatchLayout, Pipe, ReceivedExtras, Signals, StepOptions, Table, config_in_bytes,
        };
        pub use crate::exchange::{CombineExtras, DispatchExtras, ScaleFormat};
    }

    /// The steps of training, one at a time.
    pub mod steps {
        pub use crate::gemm::{GemmCall, Invariance, Operand};
        pub use crate::layer::activation_gradient::ActivationGradient;
        pub use crate::quant::cast::ScaleLayout;
        pub use crate::runtime::Pass;
    }

    /// The checks and the saved form of quantised weights, and torchao's layout of int4.
    pub mod quant {
        pub use crate::quant::formats::fp8::{FP8_BLOCK, FP8_STEP, check_fp8_shapes};
        pub use crate::quant::packed::PARTS;
        pub use crate::quant::packed::tiled::Tiling;
        pub use crate::quant::repack::{GpuParts, Span};
        pub use crate::quant::saved::header::{HEADER_FIELDS, read_header, write_header};
        pub use crate::quant::saved::parts::{PartShapes, packing_of_parts};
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

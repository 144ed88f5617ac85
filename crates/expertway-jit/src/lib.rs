//! Finds NVRTC and the CUDA driver at run time, compiles and caches kernels, and launches them.
//!
//! [`Gpu::load`] turns [`Source`]s into [`Kernel`]s, and [`Nvrtc::compile`] compiles one with no GPU present.
//! Nothing here is linked against CUDA, and a missing library is an [`Error`], never a panic.
//! Compiles (at level `INFO`) and cache hits (`DEBUG`) are `tracing` events. Launches are not.

mod arch;
mod build;
mod cache;
mod driver;
mod error;
mod fabric;
mod info;
mod locate;
mod nccl;
mod nvrtc;
mod nvshmem;
mod parallel;
mod source;
mod survey;
mod system;

pub use arch::{Arch, Target, Version};
pub use cache::{Cache, CacheState};
pub use driver::api::Stream;
pub use driver::gpu::{ContextGuard, Gpu};
pub use driver::kernel::{Kernel, Launch};
pub use driver::memory::DeviceBuffer;
pub use driver::shared::{FabricHandle, PinnedBuffer, PinnedRange, SharedBuffer};
pub use driver::stream::{Event, Graph, OwnedStream};
pub use driver::tensor_map::{TensorMap, TensorMapSpec};
pub use error::{Error, Result};
pub use fabric::FabricDomain;
pub use info::GpuInfo;
pub use locate::{Origin, add_search_roots};
pub use nccl::settings::peer_access_ban;
pub use nccl::{Communicator, Nccl, NcclId, Transfer};
pub use nvrtc::find::Candidate;
pub use nvrtc::library::{Compiled, Nvrtc};
pub use nvrtc::log::Usage;
pub use nvshmem::job::{NvshmemId, NvshmemJob};
pub use nvshmem::library::Nvshmem;
pub use nvshmem::link::NvshmemLinker;
pub use parallel::parallel_map;
pub use source::{Header, Source};
pub use survey::{DriverReport, GpuReport, NcclReport};

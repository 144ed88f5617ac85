//! Expert parallelism: dispatch sends tokens to the ranks that hold their experts, and combine brings the results back.
//!
//! Each of these uses only those above it:
//!
//! - `layout`: the plain structs that Rust and CUDA share.
//! - `protocol`: who may touch a buffer when. `docs/exchange.md` argues that it is sound.
//! - `intranode`: the exchange among ranks that map one another's memory.
//! - `transport`: what carries bytes between nodes.
//! - `internode`: joins the exchanges of several nodes into one.
//! - `group`: forms a group, and runs each call on the node and the network.
//! - `deep_ep`: what only the drop-in for DeepEP needs.
//! - `dispatch`, `receive` and `combine`: the public calls, which check their arguments.

mod combine;
mod config;
pub(crate) mod deep_ep;
mod dispatch;
mod fault;
mod group;
pub(crate) mod internode;
pub(crate) mod intranode;
mod layout;
mod overlap;
mod protocol;
mod receive;
mod route;
pub(crate) mod transport;
mod waiter;

pub(crate) use self::combine::poison;
pub use self::combine::{Combine, CombineExtras, SentCombine, Terms};
pub use self::config::{GroupConfig, Sizes, Transport};
pub use self::dispatch::{Dispatch, DispatchExtras};
pub(crate) use self::group::admit;
pub use self::group::sizing::planned_window_bytes;
pub use self::group::{ExpertGroup, Statistics, join_group, machine_name, refuse};
pub use self::internode::{Plan, find_nodes};
pub(crate) use self::layout::RowProgress;
pub use self::layout::{MAX_NODE_RANKS, ScaleFormat};
pub use self::overlap::LateRows;
pub(crate) use self::receive::Extent;
pub use self::receive::{Arrival, Received, SentDispatch};
pub use self::route::ExchangeRoute;
pub use self::transport::{Chunk, HostTransport};
pub use self::waiter::set_interrupt;

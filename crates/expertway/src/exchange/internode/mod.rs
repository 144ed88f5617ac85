//! The exchange between nodes. A source rank sends its tokens to a relay rank in each node, which dispatches them
//! within that node as its own batch. A combine goes the same way back.
//!
//! A rank's transfers all start in the send phase of an exchange, so they come in the same order on every rank. The
//! step of the whole group is the *outer* one, and that of a node the *inner* one.

mod combine;
mod cpu;
mod dispatch;
mod exchange;
mod kernels;
mod layout;
mod network;
mod plan;

pub(crate) use self::exchange::{InternodeExchange, InternodeRoute};
pub(crate) use self::kernels::NetworkKernel;
pub(crate) use self::layout::Granularity;
pub(crate) use self::network::Network;
pub use self::plan::{Plan, find_nodes};

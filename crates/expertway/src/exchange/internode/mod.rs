//! The exchange between nodes: sources send their tokens to a host in each node, and hosts exchange them as their own.
//!
//! A rank's transfers all start in the sending half of an exchange, so they come in the same order on every rank. The
//! step of the whole group is the *outer* one, and that of a node the *inner* one.

mod combine;
mod cpu;
mod dispatch;
mod exchange;
mod kernels;
mod layout;
mod network;
mod plan;

pub use self::plan::{Plan, find_nodes};
pub(crate) use self::{
    exchange::{Crossing, FarRoute},
    kernels::NetworkKernel,
    layout::Grain,
    network::Lane,
};

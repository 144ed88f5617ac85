//! Expert parallelism: tokens go to the ranks that hold their experts, and results come back.
//!
//! `layout` says where everything lies and `protocol` who may touch it when, for every back end. `docs/exchange.md`
//! argues that the protocol is sound. `network` joins the exchanges of several nodes into one.

mod caller;
mod capacity;
mod combine;
mod config;
mod cpu;
pub(crate) mod cuda;
mod dispatch;
mod extras;
mod fault;
mod group;
mod layout;
mod meeting;
pub(crate) mod network;
mod notices;
mod operands;
mod panel;
mod protocol;
mod receive;
mod route;
pub(crate) mod side;
mod signal;
mod socket;
mod start;
mod turn;
mod wait;
mod window;

pub use self::{
    caller::TWO_THREADS,
    capacity::planned_window_bytes,
    combine::{Combine, SentCombine, Terms},
    config::{GroupConfig, Sizes, config_in_bytes},
    dispatch::Dispatch,
    extras::{CombineExtras, DispatchExtras, ReceivedExtras, Room, ScaleFormat, Watch},
    group::{ExpertGroup, Statistics, join_group, refuse},
    layout::MAX_NODE_RANKS,
    network::{Plan, Wire, find_nodes},
    receive::{Arrival, Received, SentDispatch},
    route::ExchangeRoute,
    signal::Signal,
    start::machine_name,
    wait::set_interrupt,
};
pub(crate) use self::{combine::spoil, group::admit, receive::Extent};

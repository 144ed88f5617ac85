//! What a dispatch leaves behind, so that rows can follow it again in either direction.

use std::marker::PhantomData;

use super::internode::InternodeRoute;
use super::layout::Tables;
use crate::base::{Result, require};

/// The way that one dispatch's tokens went. It lives in the memory that was given to that dispatch, and can be used any
/// number of times, in any order with other routes.
#[derive(Clone, Debug)]
pub struct ExchangeRoute<'r> {
    pub(crate) group: u64,
    pub(crate) route_group: u32,
    pub(crate) tables: Tables,
    pub(crate) experts: usize,
    pub(crate) tokens: usize,
    pub(crate) top_k: usize,
    pub(crate) rows: usize,
    /// A bound on every rank's batch.
    pub(crate) most_tokens: usize,
    pub(crate) likely_tokens: u32,
    pub(crate) internode: Option<InternodeRoute>,
    pub(crate) memory: PhantomData<&'r [u8]>,
}

impl ExchangeRoute<'_> {
    pub(crate) fn check_group(&self, id: u64) -> Result<()> {
        require!(self.group == id, "`route` comes from another group, but must come from this one's dispatch");
        Ok(())
    }

    /// The tokens that this rank sent.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The rows of what this rank received.
    pub fn rows(&self) -> usize {
        self.rows
    }
}

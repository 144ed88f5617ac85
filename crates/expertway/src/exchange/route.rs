//! What a dispatch leaves behind, so that rows can follow it again in either direction.

use std::marker::PhantomData;

use super::internode::InternodeRoute;
use super::layout::{Header, Kind, Tables};
use crate::base::{Result, require};

/// The way that one dispatch's tokens went. It lives in the memory that was given to that dispatch, and can be used any
/// number of times, in any order with other routes.
#[derive(Clone, Debug)]
pub struct ExchangeRoute<'r> {
    pub(crate) group: u64,
    /// That of the dispatch.
    pub(crate) header: Header,
    pub(crate) tables: Tables,
    pub(crate) rows: usize,
    /// A bound on every rank's batch.
    pub(crate) most_tokens: u32,
    pub(crate) likely_tokens: u32,
    pub(crate) internode: Option<InternodeRoute>,
    pub(crate) memory: PhantomData<&'r [u8]>,
}

impl ExchangeRoute<'_> {
    pub(crate) fn check_group(&self, id: u64) -> Result<()> {
        require!(self.group == id, "`route` comes from another group, but must come from this one's dispatch");
        Ok(())
    }

    /// The header of a step that follows the route, before its rows are known.
    pub(crate) fn header_of(&self, kind: Kind) -> Header {
        Header {
            tokens: self.header.tokens,
            ..Header::of(kind, self.header.experts, self.top_k(), self.header.route_group)
        }
    }

    pub(crate) fn top_k(&self) -> usize {
        self.header.top_k as usize
    }

    /// The tokens that this rank sent.
    pub fn tokens(&self) -> usize {
        self.header.tokens as usize
    }

    /// The rows of what this rank received.
    pub fn rows(&self) -> usize {
        self.rows
    }
}

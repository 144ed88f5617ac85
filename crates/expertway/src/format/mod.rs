//! Number formats.

pub(crate) mod host;

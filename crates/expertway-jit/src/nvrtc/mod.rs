//! The run-time compiler: where copies of it are, which one suits a GPU and driver, and how it is run.

pub(crate) mod calls;
pub(crate) mod choice;
pub(crate) mod find;
pub(crate) mod library;
pub(crate) mod log;

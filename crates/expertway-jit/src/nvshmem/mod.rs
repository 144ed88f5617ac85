//! NVSHMEM, used through its public calls alone: the host library is opened at run time, and a kernel is linked to
//! the device library's LTO-IR when it is first needed.

mod install;
mod isolate;
mod jitlink;
pub(crate) mod job;
pub(crate) mod library;
pub(crate) mod link;
mod settings;
mod structs;

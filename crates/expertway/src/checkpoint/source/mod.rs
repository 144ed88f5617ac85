//! A model's files, on disk or on the hub, and the settings and tensors in them.

pub mod client;
pub mod download;
pub mod files;
pub mod hub;
pub mod progress;
pub mod settings;
pub mod shards;

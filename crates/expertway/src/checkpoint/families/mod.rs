//! Model families: what each one's MoE layer computes, and what it calls its tensors.

pub mod assign;
pub mod config;
mod descriptors;

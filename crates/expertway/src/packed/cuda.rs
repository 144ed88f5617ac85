//! Decoding on a GPU.

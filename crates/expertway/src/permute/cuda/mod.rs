//! The sort and the weighted sum on a GPU.

pub(crate) mod sort;
pub(crate) mod sum;

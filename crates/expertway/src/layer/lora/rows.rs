//! What LoRA's steps know of a layer's sorted rows.

use crate::base::Tensor;
use crate::gemm::Invariance;
use crate::numeric::DType;
use crate::runtime::Pass;

/// The counts and the tokens are those that a sort made. An operand that is gathered has a row for each token, and is
/// gathered by `token_of_row`. Any other has a row for each of those rows.
#[derive(Clone, Copy)]
pub(in crate::layer) struct Rows<'a> {
    pub(super) pass: Pass<'a>,
    pub(super) dtype: DType,
    pub(super) counts: Tensor<'a>,
    pub(super) token_of_row: Tensor<'a>,
    /// `[tokens]`, dense.
    pub(super) adapter_ids: Option<Tensor<'a>>,
    pub(super) adapters: usize,
    pub(super) invariance: Invariance,
}

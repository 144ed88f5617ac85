//! What the activation's gradient reads and writes.

use crate::base::{Activation, Matrix};

/// The inputs and outputs, checked and dense.
pub(crate) struct Operands {
    pub pre_activation: Matrix,
    pub grads: Matrix,
    pub row_of_slot: Matrix,
    pub topk_weights: Matrix,
    pub activation: Activation,
    pub interleaved: bool,
    pub pre_activation_grads: Matrix,
    pub weighted: Matrix,
    pub topk_weight_grads: Matrix,
}

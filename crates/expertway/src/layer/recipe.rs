//! How FP8 training scales the operands of its GEMMs.

use crate::base::{Result, Tensor, TensorMut, require, setters};
use crate::numeric::DType;
use crate::quant::cast::{Block, Cast, Format, HISTORY_HEADER};

/// The operands that are cast. Each has its row of a delayed recipe's history, so saved states depend on this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    X,
    /// The weight of a linear layer.
    W,
    GateUp,
    Down,
    Activation,
    /// The activation times its routing weight.
    Weighted,
    /// The gradient of the result.
    Grads,
    PreActivationGrads,
}

const ROLES: usize = Role::PreActivationGrads as usize + 1;

/// FP8 training with 16-bit master weights. Activations and weights are cast to E4M3.
///
/// A GPU that multiplies FP8 gets both operands of every GEMM in FP8. Other devices get only the weights.
#[derive(Clone, Copy, Debug)]
pub struct Recipe<'a> {
    pub(super) in_blocks: bool,
    pub(super) power_of_two: bool,
    gradients: DType,
    margin: u8,
    /// It is written too, with atomic stores.
    history: Option<Tensor<'a>>,
    pub(super) emulates: bool,
}

impl<'a> Recipe<'a> {
    /// With more, a huge magnitude could make a multiplier 0.
    pub const MAX_MARGIN: u8 = 24;

    /// A scale for each 1 by 128 values of activations and gradients, and for each 128 by 128 of weights. Scales are
    /// powers of two, and gradients are E4M3.
    pub fn block() -> Self {
        Self { in_blocks: true, power_of_two: true, gradients: DType::F8E4M3, ..Self::current() }
    }

    /// One scale for each tensor, from its own largest value. Gradients are E5M2.
    pub fn current() -> Self {
        Self {
            in_blocks: false,
            power_of_two: false,
            gradients: DType::F8E5M2,
            margin: 0,
            history: None,
            emulates: false,
        }
    }

    /// As [`current`](Self::current) with scales that are powers of two, but `history` predicts each scale. That saves a
    /// read when it is right, and never changes a result. It is `f32` of [`history_shape`](Self::history_shape), at
    /// first zeros.
    pub fn delayed(history: TensorMut<'a>) -> Result<Self> {
        let shape = history.0.shape();
        require!(
            matches!(shape, &[ROLES, floats] if floats > HISTORY_HEADER),
            "`history` has shape {shape:?}, but must be [{ROLES}, {} or more]",
            HISTORY_HEADER + 1
        );
        Ok(Self { power_of_two: true, history: Some(history.0), ..Self::current() })
    }

    /// The shape of a history that remembers each operand's last `length` magnitudes.
    pub fn history_shape(length: usize) -> [usize; 2] {
        [ROLES, length.saturating_add(HISTORY_HEADER)]
    }

    setters! {
        /// Sets whether scales are powers of two.
        pub fn power_of_two(power_of_two: bool);
        /// Has the CPU make every cast that Hopper makes, and multiply the decoded values. It is slow, and for tests.
        pub fn emulate_hopper(emulates: bool);
    }

    /// Sets the type that gradients are cast to.
    pub fn gradients(self, dtype: DType) -> Result<Self> {
        let (e4m3, e5m2) = (DType::F8E4M3, DType::F8E5M2);
        require!(dtype == e4m3 || dtype == e5m2, "`gradients` is {dtype}, but must be {e4m3} or {e5m2}");
        Ok(Self { gradients: dtype, ..self })
    }

    /// Makes the scale of each tensor 2^`margin` times larger.
    pub fn margin(self, margin: u8) -> Result<Self> {
        require!(margin <= Self::MAX_MARGIN, "`margin` is {margin}, but must be 0 to {}", Self::MAX_MARGIN);
        require!(margin == 0 || !self.in_blocks, "`margin` is {margin}, but block scaling takes none; leave it out");
        Ok(Self { margin, ..self })
    }

    pub(super) fn format(&self, role: Role) -> Format {
        let block = match role {
            _ if !self.in_blocks => Block::Whole,
            Role::W | Role::GateUp | Role::Down => Block::Square,
            _ => Block::Line,
        };
        let is_e5m2 = matches!(role, Role::Grads | Role::PreActivationGrads) && self.gradients == DType::F8E5M2;
        if is_e5m2 { Format::E5M2(block) } else { Format::E4M3(block) }
    }

    /// The cast of the operand `x`.
    pub(super) fn cast<'x>(&'x self, role: Role, x: Tensor<'x>) -> Cast<'x> {
        let history = self.history.map(|history| TensorMut(history.select(0, role as usize)));
        self.cast_without_history(role, x).for_training(self.margin, history)
    }

    /// It gives the same bits.
    pub(super) fn cast_without_history<'x>(&self, role: Role, x: Tensor<'x>) -> Cast<'x> {
        Cast::new(x, self.format(role)).power_of_two(self.power_of_two).for_training(self.margin, None)
    }
}

//! The function between an expert's two GEMMs: each one's name and parameters, and its value and derivative on the CPU.
//!
//! `activation.cuh` has the same nonlinearities for GPUs.

use std::f32::consts::LOG2_E;

use super::error::{Error, Result, require};
use crate::numeric::{at_most, exp, normal};
use crate::params::ActivationParams;

/// What an expert applies to its first projection.
///
/// With `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`:
///
/// | kind | result | default `limit` |
/// |---|---|---|
/// | `swiglu` | `silu(g) * u` | none |
/// | `swiglu_post_clamp` | `min(silu(gate), limit) * u` | none |
/// | `swiglu_oai` | `g * sigmoid(alpha * g) * (u + 1)`, `alpha` 1.702 by default | 7 |
/// | `geglu`, `geglu_tanh` | `gelu(g) * u`, exact or by the tanh formula | none |
/// | `situ` | `alpha * tanh(gate / alpha) * sigmoid(gate) * limit * tanh(up / limit)`, `alpha` 4 by default | 25 |
/// | `sreglu` | `max(g, 0)^2 * u` | none |
/// | `relu2` | `max(up, 0)^2`, with no gate | takes none |
/// | `silu`, `gelu` | `silu(up)`, or the exact `gelu(up)`, with no gate | takes none |
///
/// A NaN stays a NaN through every clamp.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    pub(crate) name: &'static str,
    /// The values of `hidden_act` that mean it in the config of a model with gated experts.
    pub(crate) hidden_acts: &'static [&'static str],
    /// If so it is `nonlinearity(gate) * (up + up_offset)` with its clamps, and otherwise the nonlinearity alone.
    gated: bool,
    nonlinearity: Nonlinearity,
    /// Infinite when nothing is clamped.
    pub(crate) limit: f32,
    /// Whether the limit applies to the nonlinearity's result, and not to the gate.
    clamps_after: bool,
    up_offset: f32,
    pub(crate) alpha: f32,
    takes_alpha: bool,
    cubic: f32,
}

const GELU_TANH: &[&str] = &["gelu_pytorch_tanh", "gelu_new"];
const GATED: Activation = Activation { gated: true, ..UNGATED };
const UNGATED: Activation = Activation {
    name: "",
    hidden_acts: &[],
    gated: false,
    nonlinearity: Nonlinearity::Sigmoid,
    limit: f32::INFINITY,
    clamps_after: false,
    up_offset: 0.0,
    alpha: 1.0,
    takes_alpha: false,
    cubic: 0.0,
};

/// Every activation, with its default parameters.
pub const ACTIVATIONS: &[Activation] = &[
    Activation { name: "swiglu", hidden_acts: &["silu", "swish"], ..GATED },
    Activation { name: "swiglu_post_clamp", clamps_after: true, ..GATED },
    Activation { name: "swiglu_oai", limit: 7.0, alpha: 1.702, takes_alpha: true, up_offset: 1.0, ..GATED },
    Activation { name: "geglu", hidden_acts: &["gelu"], nonlinearity: Nonlinearity::Erf, ..GATED },
    // `(1 + tanh(y)) / 2` is `sigmoid(2y)`, so this `alpha` is `2 * sqrt(2 / pi)`.
    Activation { name: "geglu_tanh", hidden_acts: GELU_TANH, alpha: 1.595_769_2, cubic: 0.044_715, ..GATED },
    Activation { name: "relu2", nonlinearity: Nonlinearity::Relu2, ..UNGATED },
    // No `hidden_act` means it, since such configs give its two caps under keys of their own.
    Activation { name: "situ", nonlinearity: Nonlinearity::Situ, limit: 25.0, alpha: 4.0, takes_alpha: true, ..GATED },
    Activation { name: "sreglu", hidden_acts: &["relu2"], nonlinearity: Nonlinearity::Relu2, ..GATED },
    Activation { name: "silu", ..UNGATED },
    Activation { name: "gelu", nonlinearity: Nonlinearity::Erf, ..UNGATED },
];

/// In the same order as in `activation.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Nonlinearity {
    /// `g * sigmoid(alpha * g * (1 + cubic * g^2))`.
    Sigmoid,
    /// Exact GELU.
    Erf,
    Relu2,
    /// `sigmoid(g)` times `g` softly capped at `alpha`. The limit is a soft cap too, and only on `up`.
    Situ,
}

/// Evaluates `body` with `nonlinearity` as a constant, so that each nonlinearity gets a loop of its own.
macro_rules! with_nonlinearity {
    ($activation:expr, $nonlinearity:ident => $body:expr) => {
        with_nonlinearity!($activation, $nonlinearity => $body; Sigmoid, Erf, Relu2, Situ)
    };
    ($activation:expr, $nonlinearity:ident => $body:expr; $($each:ident),+) => {
        match $activation.nonlinearity {
            $(Nonlinearity::$each => {
                let $nonlinearity = Nonlinearity::$each;
                $body
            })+
        }
    };
}

impl Default for Activation {
    /// Plain SwiGLU.
    fn default() -> Self {
        ACTIVATIONS[0]
    }
}

impl Activation {
    /// The activation named `kind`, with its default parameters.
    pub fn new(kind: &str) -> Result<Self> {
        ACTIVATIONS.iter().find(|known| known.name == kind).copied().ok_or_else(|| {
            let known = Vec::from_iter(ACTIVATIONS.iter().map(|known| known.name)).join(", ");
            Error::Value(format!("`activation` is {kind:?}, but must be one of {known}"))
        })
    }

    /// Sets the clamp of a gated activation. Infinity removes it.
    pub fn limit(self, limit: f32) -> Result<Self> {
        require!(self.gated, "`limit` is {limit}, but {} takes none; leave it out", self.name);
        require!(limit > 0.0, "`limit` is {limit}, but must be above 0");
        Ok(Self { limit, ..self })
    }

    /// Sets `alpha`, for a kind whose formula has one.
    pub fn alpha(self, alpha: f32) -> Result<Self> {
        require!(self.takes_alpha, "`alpha` is {alpha}, but {} takes none; leave it out", self.name);
        require!(alpha.is_finite(), "`alpha` is {alpha}, but must be finite");
        require!(
            self.nonlinearity != Nonlinearity::Situ || alpha > 0.0,
            "`alpha` is {alpha}, but must be above 0 for situ"
        );
        Ok(Self { alpha, ..self })
    }

    /// Whether the first projection has a gate and an up output for each activation.
    pub fn is_gated(&self) -> bool {
        self.gated
    }

    /// Its kind, its limit if that is finite, and its `alpha` if it takes one.
    pub fn settings(&self) -> (&'static str, Option<f32>, Option<f32>) {
        (self.name, self.limit.is_finite().then_some(self.limit), self.takes_alpha.then_some(self.alpha))
    }

    pub(crate) fn check_interleaved(&self, interleaved: bool) -> Result<()> {
        require!(
            self.gated || !interleaved,
            "`interleaved` is set, but {} has no gate to interleave; leave it out",
            self.name
        );
        Ok(())
    }

    /// Whether its nonlinearity is the usual one for its gating, which has GEMM kernels of its own. As in `activation.cuh`.
    pub(crate) fn is_common(&self) -> bool {
        self.nonlinearity == if self.gated { Nonlinearity::Sigmoid } else { Nonlinearity::Relu2 }
    }

    /// The limits on the gate and on the nonlinearity's result.
    #[inline(always)]
    fn gate_limits(&self) -> (f32, f32) {
        let limit = if self.nonlinearity == Nonlinearity::Situ { f32::INFINITY } else { self.limit };
        if self.clamps_after { (f32::INFINITY, limit) } else { (limit, f32::INFINITY) }
    }

    /// The nonlinearity's value and derivative.
    #[inline(always)]
    fn nonlinearity_at(&self, nonlinearity: Nonlinearity, g: f32) -> (f32, f32) {
        let Self { alpha, cubic, .. } = *self;
        match nonlinearity {
            Nonlinearity::Sigmoid => {
                // Zero times an infinite gate would be NaN.
                let bend = if cubic == 0.0 { 0.0 } else { cubic * g * g };
                let divisor = 1.0 + exp(-(alpha * (1.0 + bend)) * g);
                let sigmoid = 1.0 / divisor;
                (g / divisor, sigmoid + g * (sigmoid * (1.0 - sigmoid) * (alpha * (1.0 + 3.0 * bend))))
            }
            Nonlinearity::Erf => {
                let (fraction, density) = normal(g);
                (g * fraction, fraction + g * density)
            }
            Nonlinearity::Relu2 => (if g < 0.0 { 0.0 } else { g * g }, 2.0 * g),
            Nonlinearity::Situ => {
                let ((capped, slope), sigmoid) = (soft_cap(g, alpha), 1.0 / (1.0 + exp(-g)));
                (capped * sigmoid, sigmoid * (slope + capped * (1.0 - sigmoid)))
            }
        }
    }

    /// The activation, and the gradients of `gate` and `up` given its own. Without an `up` it is ungated. A clamp
    /// passes a gradient at its bounds, and for a NaN.
    #[inline(always)]
    fn at(&self, nonlinearity: Nonlinearity, gate: f32, up: Option<f32>, grad: f32) -> [f32; 3] {
        let (limit, (gate_limit, result_limit)) = (self.limit, self.gate_limits());
        let (value, slope) = self.nonlinearity_at(nonlinearity, at_most(gate, gate_limit));
        let is_flat =
            (gate > gate_limit) | (value > result_limit) | ((nonlinearity == Nonlinearity::Relu2) & (gate < 0.0));
        let unless = |is_flat: bool, grad: f32| if is_flat { 0.0 } else { grad };
        let Some(up) = up else { return [value, unless(is_flat, grad * slope), 0.0] };
        if nonlinearity == Nonlinearity::Situ {
            let (right, up_slope) = soft_cap(up, limit);
            return [value * right, grad * right * slope, grad * value * up_slope];
        }
        let left = at_most(value, result_limit);
        let right = at_most(if up < -limit { -limit } else { up }, limit) + self.up_offset;
        [left * right, unless(is_flat, grad * right * slope), unless(up.abs() > limit, grad * left)]
    }

    /// Fills `results` from as many `gates` and `ups`. Without `ups`, a gated activation's alternate in `gates`.
    #[inline(always)]
    pub(crate) fn apply(self, gates: &[f32], ups: Option<&[f32]>, results: &mut [f32]) {
        with_nonlinearity!(self, nonlinearity => if !self.gated {
            for (result, &gate) in results.iter_mut().zip(gates) {
                *result = self.at(nonlinearity, gate, None, 0.0)[0];
            }
        } else if let Some(ups) = ups {
            for ((result, &gate), &up) in results.iter_mut().zip(gates).zip(ups) {
                *result = self.at(nonlinearity, gate, Some(up), 0.0)[0];
            }
        } else {
            for (result, &[gate, up]) in results.iter_mut().zip(gates.as_chunks().0) {
                *result = self.at(nonlinearity, gate, Some(up), 0.0)[0];
            }
        });
    }

    /// Fills `results` with the activation, and replaces `gates` and `ups` by their gradients, where the activation's
    /// is `weight` times `grads`. An ungated activation reads only `gates`.
    pub(crate) fn differentiate(self, grads: &[f32], weight: f32, [gates, ups, results]: [&mut [f32]; 3]) {
        let elements = gates.iter_mut().zip(ups).zip(results).zip(grads);
        with_nonlinearity!(self, nonlinearity => for (((gate, up), result), grad) in elements {
            [*result, *gate, *up] = self.at(nonlinearity, *gate, self.gated.then_some(*up), weight * grad);
        });
    }
}

/// `cap * tanh(x / cap)`, and its derivative. An infinite `cap` leaves a finite `x` as it is.
#[inline(always)]
fn soft_cap(x: f32, cap: f32) -> (f32, f32) {
    let y = x / cap;
    // Near 0 the exponential's formula cancels, so the Taylor series of `tanh(y) / y` takes over.
    let (z, is_near) = (y * y, y.abs() < 0.25);
    let series = 1.0 + z * (-1.0 / 3.0 + z * (2.0 / 15.0 + z * (-17.0 / 315.0 + z * (62.0 / 2835.0))));
    let tanh = if is_near { y * series } else { 1.0 - 2.0 / (1.0 + exp(2.0 * y)) };
    (if is_near { x * series } else { cap * tanh }, 1.0 - tanh * tanh)
}

impl From<Activation> for ActivationParams {
    fn from(activation: Activation) -> Self {
        let ((gate_limit, result_limit), slope) = (activation.gate_limits(), activation.alpha * LOG2_E);
        Self {
            gate_limit,
            result_limit,
            up_limit: activation.limit,
            up_offset: activation.up_offset,
            slope,
            cubic: activation.cubic * slope,
            alpha: activation.alpha,
            nonlinearity: activation.nonlinearity as u32,
            is_plain_swiglu: (activation == Activation::default()).into(),
        }
    }
}

//! The function between an expert's two matrix products.

use crate::base::error::{Error, Result, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ActivationKind {
    Swiglu,
    SwigluPostClamp,
    SwigluOai,
    Geglu,
    GegluTanh,
    Relu2,
}

impl ActivationKind {
    pub(crate) const ALL: [Self; 6] =
        [Self::Swiglu, Self::SwigluPostClamp, Self::SwigluOai, Self::Geglu, Self::GegluTanh, Self::Relu2];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Swiglu => "swiglu",
            Self::SwigluPostClamp => "swiglu_post_clamp",
            Self::SwigluOai => "swiglu_oai",
            Self::Geglu => "geglu",
            Self::GegluTanh => "geglu_tanh",
            Self::Relu2 => "relu2",
        }
    }

    pub(crate) fn is_gated(self) -> bool {
        self != Self::Relu2
    }
}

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
/// | `relu2` | `max(up, 0)^2`, with no gate | takes none |
///
/// A NaN stays a NaN through every clamp.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    pub(crate) kind: ActivationKind,
    /// Infinite when nothing is clamped.
    pub(crate) limit: f32,
    pub(crate) alpha: f32,
}

impl Default for Activation {
    /// Plain SwiGLU.
    fn default() -> Self {
        Self { kind: ActivationKind::Swiglu, limit: f32::INFINITY, alpha: 1.0 }
    }
}

impl Activation {
    /// The activation named `kind`, with its default parameters.
    pub fn new(kind: &str) -> Result<Self> {
        match ActivationKind::ALL.into_iter().find(|known| known.name() == kind) {
            Some(kind @ ActivationKind::SwigluOai) => Ok(Self { kind, limit: 7.0, alpha: 1.702 }),
            Some(kind) => Ok(Self { kind, ..Self::default() }),
            None => {
                let known = ActivationKind::ALL.map(ActivationKind::name).join(", ");
                Err(Error::Value(format!("`activation` is {kind:?}, but must be one of {known}")))
            }
        }
    }

    /// Sets the clamp of a gated activation. Infinity removes it.
    pub fn limit(self, limit: f32) -> Result<Self> {
        require!(self.is_gated(), "`limit` is {limit}, but {} takes none; leave it out", self.kind.name());
        require!(limit > 0.0, "`limit` is {limit}, but must be above 0");
        Ok(Self { limit, ..self })
    }

    /// Sets the slope inside the sigmoid of `swiglu_oai`.
    pub fn alpha(self, alpha: f32) -> Result<Self> {
        require!(
            self.kind == ActivationKind::SwigluOai,
            "`alpha` is {alpha}, but only swiglu_oai takes one; leave it out for {}",
            self.kind.name()
        );
        require!(alpha.is_finite(), "`alpha` is {alpha}, but must be finite");
        Ok(Self { alpha, ..self })
    }

    pub(crate) fn is_gated(&self) -> bool {
        self.kind.is_gated()
    }

    pub(crate) fn check_interleaved(&self, interleaved: bool) -> Result<()> {
        require!(
            self.is_gated() || !interleaved,
            "`interleaved` is set, but {} has no gate to interleave; leave it out",
            self.kind.name()
        );
        Ok(())
    }
}

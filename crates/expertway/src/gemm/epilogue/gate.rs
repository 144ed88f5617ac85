//! A gated activation as the numbers that `gate.cuh` reads.

use std::f32::consts::{FRAC_2_PI, LOG2_E};

use crate::base::activation::{Activation, ActivationKind};
use expertway_jit::params;

/// Each prints as its name in CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Gate {
    Sigmoid,
    Erf,
    Swiglu,
}

impl Gate {
    pub fn of(activation: Activation) -> Self {
        match activation.kind {
            ActivationKind::Geglu => Self::Erf,
            ActivationKind::Swiglu if activation.limit == f32::INFINITY => Self::Swiglu,
            _ => Self::Sigmoid,
        }
    }
}

params! {
    pub(crate) struct GateParams {
        gate_limit: f32,
        result_limit: f32,
        up_limit: f32,
        up_offset: f32,
        slope: f32,
        cubic: f32,
        gate: u32,
    }
}

impl From<Activation> for GateParams {
    fn from(activation: Activation) -> Self {
        let Activation { kind, limit, alpha } = activation;
        let swiglu = Self {
            gate_limit: limit,
            result_limit: f32::INFINITY,
            up_limit: limit,
            up_offset: 0.0,
            slope: LOG2_E,
            cubic: 0.0,
            gate: Gate::of(activation) as u32,
        };
        match kind {
            ActivationKind::Swiglu | ActivationKind::Geglu | ActivationKind::Relu2 => swiglu,
            ActivationKind::SwigluPostClamp => Self { gate_limit: f32::INFINITY, result_limit: limit, ..swiglu },
            ActivationKind::SwigluOai => Self { up_offset: 1.0, slope: alpha * LOG2_E, ..swiglu },
            ActivationKind::GegluTanh => {
                // (1 + tanh(z)) / 2 is sigmoid(2z).
                let slope = 2.0 * FRAC_2_PI.sqrt() * LOG2_E;
                Self { slope, cubic: 0.044715 * slope, ..swiglu }
            }
        }
    }
}

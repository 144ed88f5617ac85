//! The activations, without calls or branches, so that the compiler vectorises them for its caller's instruction set.

use std::f32::consts::LOG2_E;

use crate::base::activation::{Activation, ActivationKind};

/// `(1 + tanh(y)) / 2` is `sigmoid(2y)`, so the slope of GELU's tanh formula is `2 * sqrt(2 / pi)`.
const TANH_SLOPE: f32 = 1.595_769_2;
const TANH_CUBIC: f32 = 0.044_715;

/// Fills `results` from as many `gates` and `ups`. Without `ups`, gates and ups alternate in `gates`.
#[inline(always)]
pub(crate) fn activate(activation: &Activation, gates: &[f32], ups: Option<&[f32]>, results: &mut [f32]) {
    let &Activation { kind, limit, alpha } = activation;
    macro_rules! each {
        (|$gate:pat_param, $up:ident| $result:expr) => {
            if let Some(ups) = ups {
                for ((result, &$gate), &$up) in results.iter_mut().zip(gates).zip(ups) {
                    *result = $result;
                }
            } else {
                for (result, &[$gate, $up]) in results.iter_mut().zip(gates.as_chunks().0) {
                    *result = $result;
                }
            }
        };
    }
    match kind {
        ActivationKind::Swiglu => each!(|gate, up| swish(at_most(gate, limit), 1.0) * within(up, limit)),
        ActivationKind::SwigluPostClamp => each!(|gate, up| at_most(swish(gate, 1.0), limit) * within(up, limit)),
        ActivationKind::SwigluOai => each!(|gate, up| swish(at_most(gate, limit), alpha) * (within(up, limit) + 1.0)),
        ActivationKind::Geglu => each!(|gate, up| gelu(at_most(gate, limit)) * within(up, limit)),
        ActivationKind::GegluTanh => each!(|gate, up| gelu_tanh(at_most(gate, limit)) * within(up, limit)),
        ActivationKind::Relu2 => each!(|_, up| if up < 0.0 { 0.0 } else { up * up }),
    }
}

/// Fills `results` with the activation, and replaces `gates` and `ups` by their gradients, where the activation's is
/// `weight` times `grads`. A clamp passes a gradient at its bounds, and for a NaN.
pub(crate) fn differentiate(
    activation: &Activation,
    grads: &[f32],
    weight: f32,
    gates: &mut [f32],
    ups: &mut [f32],
    results: &mut [f32],
) {
    let &Activation { kind, limit, alpha } = activation;
    let elements = gates.iter_mut().zip(ups).zip(results).zip(grads);
    // The gate's side is `g * f(g)`, and the curve gives `f` and its derivative.
    macro_rules! each {
        ($gate_limit:expr, $result_limit:expr, $up_offset:expr, |$g:ident| $curve:expr) => {
            for (((gate, up), result), grad) in elements {
                let $g = at_most(*gate, $gate_limit);
                let (fraction, steepness) = $curve;
                let (left, right) = (at_most($g * fraction, $result_limit), within(*up, limit) + $up_offset);
                let flat = (*gate > $gate_limit) | ($g * fraction > $result_limit);
                *gate = if flat { 0.0 } else { weight * grad * right * (fraction + $g * steepness) };
                *up = if up.abs() > limit { 0.0 } else { weight * grad * left };
                *result = left * right;
            }
        };
    }
    match kind {
        ActivationKind::Swiglu => each!(limit, f32::INFINITY, 0.0, |g| logistic(g, 1.0)),
        ActivationKind::SwigluPostClamp => each!(f32::INFINITY, limit, 0.0, |g| logistic(g, 1.0)),
        ActivationKind::SwigluOai => each!(limit, f32::INFINITY, 1.0, |g| logistic(alpha * g, alpha)),
        ActivationKind::Geglu => each!(limit, f32::INFINITY, 0.0, |g| normal(g)),
        ActivationKind::GegluTanh => each!(limit, f32::INFINITY, 0.0, |g| {
            logistic(TANH_SLOPE * (1.0 + TANH_CUBIC * g * g) * g, TANH_SLOPE * (1.0 + 3.0 * TANH_CUBIC * g * g))
        }),
        ActivationKind::Relu2 => {
            for (((_, up), result), grad) in elements {
                (*result, *up) = if *up < 0.0 { (0.0, 0.0) } else { (*up * *up, 2.0 * *up * weight * grad) };
            }
        }
    }
}

/// The sigmoid of `y`, and its derivative where that of `y` is `slope`.
#[inline(always)]
fn logistic(y: f32, slope: f32) -> (f32, f32) {
    let sigmoid = 1.0 / (1.0 + exp(-y));
    (sigmoid, sigmoid * (1.0 - sigmoid) * slope)
}

/// Unlike `f32::min`, this keeps a NaN.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

#[inline(always)]
fn within(x: f32, limit: f32) -> f32 {
    at_most(if x < -limit { -limit } else { x }, limit)
}

/// `x * sigmoid(slope * x)`.
#[inline(always)]
fn swish(x: f32, slope: f32) -> f32 {
    x / (1.0 + exp(-slope * x))
}

#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    swish(x, TANH_SLOPE * (1.0 + TANH_CUBIC * x * x))
}

#[inline(always)]
fn gelu(x: f32) -> f32 {
    x * normal(x).0
}

/// The normal distribution and its density. The tail is formula 26.2.17 of Abramowitz and Stegun, within 1e-7 of it.
#[inline(always)]
fn normal(x: f32) -> (f32, f32) {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series = t * (0.319_381_53 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_256 + t * 1.330_274_4))));
    let density = 0.398_942_3 * exp(-0.5 * x * x);
    (if x > 0.0 { 1.0 - density * series } else { density * series }, density)
}

/// `e^x` as `2^n * e^r`. It is 0 below -87.7 and infinite above 88.4.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, the first so short that its product with `n` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = at_most(if x < -88.0 { -88.0 } else { x }, 89.0);
    let rounded = x * LOG2_E + ROUND;
    let n = rounded - ROUND;
    let r = x - n * LN_2[0] - n * LN_2[1];
    let taylor =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    taylor * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_accurate_and_saturates() {
        for x in (-87_000..88_000).map(|thousandths| thousandths as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "{x}");
        }
        assert_eq!([f32::NEG_INFINITY, -1e30, -88.0].map(exp), [0.0; 3]);
        assert_eq!([89.0, 1e30, f32::INFINITY].map(exp), [f32::INFINITY; 3]);
        assert!(exp(f32::NAN).is_nan());
    }
}

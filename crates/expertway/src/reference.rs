//! The layer in plain float64, and the measure by which a result matches it.
//!
//! Nothing here is shared with a kernel, and nothing is rounded on the way. Low-bit weights have the FP32 values of
//! [`Weight::dequantize`](crate::Weight::dequantize).

use std::{f64::consts::PI, ptr::with_exposed_provenance};

use half::{bf16, f16};

use crate::base::{Activation, Matrix, Result, Scales, require};
use crate::gemm::Projection;
use crate::layer::Experts;
use crate::numeric::{BLOCK, DType};
use crate::quant::dequantize;
use crate::quant::weights::Weights;
use crate::runtime::Device;

/// The rows that `call`, on host tensors, should give for `tokens` (all of them if `None`), one after another.
pub fn experts(call: &Experts<'_>, tokens: Option<&[usize]>) -> Result<Vec<f64>> {
    let layer = call.check(&Device::cpu())?.0;
    call.refuse_serving_options("the reference")?;
    let (hidden, experts) = (layer.x.cols, layer.mlp.experts());
    let tokens = tokens.map_or_else(|| (0..layer.x.rows).collect(), <[usize]>::to_vec);
    let mut rows = Vec::new();
    for token in tokens {
        require!(token < layer.x.rows, "`tokens` names {token}, but `x` has only {} tokens", layer.x.rows);
        let x = row(&layer.x, token);
        let mut sums = vec![0.0; hidden];
        for (id, weight) in row(&layer.ids, token).into_iter().zip(row(&layer.topk_weights, token)) {
            if id >= 0.0 && id < experts as f64 {
                let y = project(&layer.mlp.down, id as usize, &project(&layer.mlp.gate_up, id as usize, &x)?)?;
                sums.iter_mut().zip(y).for_each(|(sum, y)| *sum += weight * y);
            }
        }
        rows.extend(sums);
    }
    Ok(rows)
}

/// The largest `|got - want| / (|want| + the RMS of want's row)`, over rows of `width` elements.
///
/// A NaN, or a difference in length, makes it infinite.
pub fn worst_error(got: &[f64], want: &[f64], width: usize) -> f64 {
    if got.len() != want.len() {
        return f64::INFINITY;
    }
    let mut worst = 0.0f64;
    for (got, want) in got.chunks(width.max(1)).zip(want.chunks(width.max(1))) {
        let rms = (want.iter().map(|want| want * want).sum::<f64>() / want.len() as f64).sqrt();
        for (got, want) in got.iter().zip(want) {
            let error = if got == want { 0.0 } else { (got - want).abs() / (want.abs() + rms) };
            worst = worst.max(if error.is_nan() { f64::INFINITY } else { error });
        }
    }
    worst
}

/// The largest [`worst_error`] at which a result computed in `dtype` matches float64.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1.0 / 32.0,
        DType::F16 => 1.0 / 256.0,
        _ => 1.0 / 65536.0,
    }
}

fn project(projection: &Projection, group: usize, x: &[f64]) -> Result<Vec<f64>> {
    let w = &projection.weights;
    let decoded = decode(w, group)?;
    let mut y = projection.epilogue.bias.map_or_else(|| vec![0.0; w.outputs], |bias| row(&bias, group));
    for (output, y) in y.iter_mut().enumerate() {
        for (input, x) in x.iter().enumerate() {
            *y += x * match &decoded {
                Some(values) => f64::from(values[output * w.inputs + input]),
                // SAFETY: the weights were checked, and all three indices are in range.
                None => unsafe { weight(w, [group, output, input]) },
            };
        }
    }
    let Some(activation) = &projection.epilogue.activation else { return Ok(y) };
    let half = y.len() / 2;
    Ok(match (activation.is_gated(), projection.epilogue.interleaved) {
        (false, _) => y.iter().map(|&up| activate(activation, 0.0, up)).collect(),
        (true, false) => (0..half).map(|i| activate(activation, y[i], y[half + i])).collect(),
        (true, true) => (0..half).map(|i| activate(activation, y[2 * i], y[2 * i + 1])).collect(),
    })
}

/// One group's matrix, if the weights are low-bit.
fn decode(w: &Weights, group: usize) -> Result<Option<Vec<f32>>> {
    let Some(packing) = w.packing() else { return Ok(None) };
    let mut values = vec![0.0; w.outputs * w.inputs];
    let out = Matrix::dense(values.as_mut_ptr().expose_provenance(), DType::F32, w.outputs, w.inputs);
    let one = Weights { address: w.address + group * w.group_stride, groups: 1, ..*w };
    // SAFETY: the weights were checked and have this group, and `out` is `values`.
    unsafe { dequantize::cpu::dequantize(&one, packing, 0, &out) }?;
    Ok(Some(values))
}

/// # Safety
/// The weights must be readable host memory that is not packed, and the indices in range.
unsafe fn weight(w: &Weights, [group, output, input]: [usize; 3]) -> f64 {
    let index = if w.transposed { input * w.stride + output } else { output * w.stride + input };
    // SAFETY: by this function's contract.
    unsafe {
        let scale = w.scales().map_or(1.0, |Scales { address, block_lines, strides: [next, down, along] }| {
            element(address, DType::F32, group * next + output / block_lines * down + input / BLOCK * along)
        });
        scale * element(w.address, w.dtype, group * w.group_stride + index)
    }
}

fn activate(activation: &Activation, gate: f64, up: f64) -> f64 {
    let (limit, alpha) = (f64::from(activation.limit), f64::from(activation.alpha));
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let soft_cap = |x: f64, cap: f64| if cap.is_finite() { cap * (x / cap).tanh() } else { x };
    let (g, u) = (gate.clamp(f64::NEG_INFINITY, limit), up.clamp(-limit, limit));
    match activation.name {
        "swiglu" => g * sigmoid(g) * u,
        "swiglu_post_clamp" => (gate * sigmoid(gate)).clamp(f64::NEG_INFINITY, limit) * u,
        "swiglu_oai" => g * sigmoid(alpha * g) * (u + 1.0),
        "geglu" => g * normal_cdf(g) * u,
        "geglu_tanh" => 0.5 * g * (1.0 + ((2.0 / PI).sqrt() * (g + 0.044715 * g.powi(3))).tanh()) * u,
        "situ" => soft_cap(gate, alpha) * sigmoid(gate) * soft_cap(up, limit),
        "sreglu" => g.clamp(0.0, f64::INFINITY).powi(2) * u,
        "relu2" => up.clamp(0.0, f64::INFINITY).powi(2),
        "silu" => up * sigmoid(up),
        "gelu" => up * normal_cdf(up),
        other => unreachable!("{other} has no reference formula"),
    }
}

/// `1/2 + pdf(x) * (x + x^3/3 + x^5/(3*5) + ...)`. Beyond 8 it is within 1e-15 of 0 or 1.
fn normal_cdf(x: f64) -> f64 {
    if x.abs() > 8.0 {
        return if x > 0.0 { 1.0 } else { 0.0 };
    }
    let (mut term, mut sum) = (x, x);
    for n in 1..150 {
        term *= x * x / f64::from(2 * n + 1);
        sum += term;
    }
    0.5 + sum * (-0.5 * x * x).exp() / (2.0 * PI).sqrt()
}

fn row(matrix: &Matrix, row: usize) -> Vec<f64> {
    assert!(row < matrix.rows);
    // SAFETY: the matrix was checked, and both indices are in range.
    (0..matrix.cols)
        .map(|col| unsafe { element(matrix.address, matrix.dtype, row * matrix.row_stride + col) })
        .collect()
}

/// # Safety
/// The element must be readable host memory.
unsafe fn element(address: usize, dtype: DType, index: usize) -> f64 {
    let at = with_exposed_provenance::<u8>(address + index * dtype.bytes());
    // SAFETY: by this function's contract.
    unsafe {
        match dtype {
            DType::BF16 => f64::from(at.cast::<bf16>().read().to_f32()),
            DType::F16 => f64::from(at.cast::<f16>().read().to_f32()),
            DType::F32 => f64::from(at.cast::<f32>().read()),
            DType::I32 => f64::from(at.cast::<i32>().read()),
            DType::I64 => at.cast::<i64>().read() as f64,
            DType::U8 => f64::from(at.read()),
            DType::F8E4M3 => f64::from(crate::F8E4M3(at.read()).to_f32()),
            DType::F8E5M2 => f64::from(crate::F8E5M2(at.read()).to_f32()),
        }
    }
}

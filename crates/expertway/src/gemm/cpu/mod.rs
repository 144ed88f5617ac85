//! The grouped matrix product on the CPU.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Product, Projection};
use crate::{
    activation::{Activation, ActivationKind},
    error::{Result, require},
    format::host::read_float,
    operand::Matrix,
};

static THREADS: AtomicUsize = AtomicUsize::new(0);

/// Sets how many threads a CPU call uses. 0 means one for each available core.
pub fn set_cpu_threads(threads: usize) {
    THREADS.store(threads, Ordering::Relaxed);
}

/// The name of the instruction set that CPU calls use.
pub fn cpu_isa() -> &'static str {
    "plain"
}

/// Calls `task` with every index below `tasks`.
pub(crate) fn for_each(tasks: usize, task: impl Fn(usize) + Sync) {
    let threads = match THREADS.load(Ordering::Relaxed) {
        0 => std::thread::available_parallelism().map_or(1, usize::from),
        threads => threads,
    };
    let next = AtomicUsize::new(0);
    let work =
        || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&i| i < tasks).for_each(&task);
    std::thread::scope(|scope| {
        for _ in 1..threads.min(tasks) {
            scope.spawn(work);
        }
        work();
    });
}

fn activate(activation: &Activation, gate: f32, up: f32) -> f32 {
    let limit = activation.limit;
    let cap = |value: f32| if value > limit { limit } else { value };
    let swish = |value: f32, slope: f32| value / (1.0 + (-slope).exp());
    let (g, u) = (cap(gate), up.clamp(-limit, limit));
    match activation.kind {
        ActivationKind::Swiglu => swish(g, g) * u,
        ActivationKind::SwigluPostClamp => cap(swish(gate, gate)) * u,
        ActivationKind::SwigluOai => swish(g, activation.alpha * g) * (u + 1.0),
        ActivationKind::GegluTanh => swish(g, 1.595_769_2 * (g + 0.044_715 * g * g * g)) * u,
        ActivationKind::Geglu => {
            // Abramowitz and Stegun 26.2.17.
            let t = 1.0 / (1.0 + 0.231_641_9 * g.abs());
            let series = [1.330_274_4, -1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53];
            let tail = series.iter().fold(0.0, |sum, term| (sum + term) * t) * 0.398_942_3 * (-0.5 * g * g).exp();
            g * if g > 0.0 { 1.0 - tail } else { tail } * u
        }
        ActivationKind::Relu2 => {
            if up < 0.0 {
                0.0
            } else {
                up * up
            }
        }
    }
}

/// One row through one group's weights.
///
/// # Safety
/// The projection must be readable host memory that has this group.
pub(crate) unsafe fn project(projection: &Projection, group: usize, row: &[f32]) -> Vec<f32> {
    let w = &projection.weights;
    let (output_step, input_step) = if w.transposed { (1, w.stride) } else { (w.stride, 1) };
    let output = |n: usize| {
        let start = group * w.group_stride + n * output_step;
        // SAFETY: the group, the output and the input are in range.
        let weight = |k: usize| unsafe { read_float(w.address, w.dtype, start + k * input_step) };
        let mut sums = [0.0f32; 8];
        for (block, values) in row.chunks_exact(8).enumerate() {
            (0..8).for_each(|lane| sums[lane] += values[lane] * weight(block * 8 + lane));
        }
        // SAFETY: the bias is `[groups, outputs]`.
        sums.iter().sum::<f32>() + projection.bias.map_or(0.0, |bias| unsafe { bias.float(group, n) })
    };
    let width = projection.width();
    let column = |n| match &projection.activation {
        None => output(n),
        Some(activation) if !activation.is_gated() => activate(activation, 0.0, output(n)),
        Some(activation) if projection.interleaved => activate(activation, output(2 * n), output(2 * n + 1)),
        Some(activation) => activate(activation, output(n), output(width + n)),
    };
    (0..width).map(column).collect()
}

pub(super) fn scratch_bytes(_product: &Product) -> usize {
    0
}

/// # Safety
/// The operands must be host memory that is valid for the call, and `scratch` must hold [`scratch_bytes`].
pub(super) unsafe fn run(product: &Product, out: &Matrix, _scratch: usize) -> Result<()> {
    let Product { x, projection, counts } = product;
    let mut ends = Vec::new();
    for group in 0..projection.weights.groups {
        // SAFETY: there is a count for each group.
        let count = counts.map_or(x.rows as i64, |counts| unsafe { counts.index(0, group) });
        require!(count >= 0, "`counts[{group}]` is {count}, but must not be negative");
        let end = ends.last().unwrap_or(&0) + count as u64;
        require!(end <= x.rows as u64, "`counts` sums to {end} by expert {group}, but `x` has only {} rows", x.rows);
        ends.push(end);
    }
    // SAFETY: rows and columns are in range, and each task writes its own row.
    for_each(x.rows, |row| unsafe {
        let group = ends.partition_point(|&end| end <= row as u64);
        let input: Vec<f32> = (0..x.cols).map(|col| x.float(row, col)).collect();
        let result = if group < ends.len() { project(projection, group, &input) } else { vec![0.0; out.cols] };
        result.iter().enumerate().for_each(|(col, &value)| out.set_float(row, col, value));
    });
    Ok(())
}

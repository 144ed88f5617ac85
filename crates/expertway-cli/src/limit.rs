//! The least time in which the hardware could do a piece of work.

use std::{fmt, hint::black_box, time::Instant};

use expertway::bf16;
use expertway_jit::GpuInfo;
use serde::Serialize;

use crate::layer::{Bank, Stack};
use crate::measure::{Stopwatch, Timing, sweep};
use crate::random::Slots;

/// The arithmetic of a call, and the weights that it cannot avoid reading.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    flops: f64,
    bytes: f64,
}

impl Work {
    pub fn gemm(rows: usize, matrices: usize, weights_each: usize) -> Self {
        let weights = weights_each as f64;
        Self { flops: 2.0 * rows as f64 * weights, bytes: (matrices * size_of::<bf16>()) as f64 * weights }
    }

    pub fn experts(bank: &Bank<Stack>, slots: &Slots) -> Self {
        let active = slots.loads(bank.experts()).iter().filter(|&&rows| rows > 0).count();
        Self { bytes: (active * bank.bytes_each()) as f64, ..Self::gemm(slots.ids.len(), active, bank.weights_each()) }
    }

    pub fn and(self, other: Self) -> Self {
        Self { flops: self.flops + other.flops, bytes: self.bytes + other.bytes }
    }
}

/// The highest rates of a device, each `None` when it is not known.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Limit {
    gb_per_s: Option<f64>,
    tflop_per_s: Option<f64>,
    source: &'static str,
}

/// How fast a call was, and how near the limit.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Speed {
    #[serde(flatten)]
    pub timing: Timing,
    pub gb_per_s: f64,
    pub tflop_per_s: f64,
    pub share_of_limit: Option<f64>,
    /// Which of the two rates is nearer its limit.
    pub bound_by: Option<&'static str>,
}

impl Limit {
    pub fn new(stopwatch: &Stopwatch<'_>) -> Self {
        match stopwatch {
            Stopwatch::Gpu(cuda, _) => Self::of_gpu(cuda.gpu.info()),
            Stopwatch::Cpu(memory) => Self {
                gb_per_s: Some(memory.len() as f64 / best_seconds(|| sweep(memory)) / 1e9),
                tflop_per_s: cpu_flops_per_second().map(|rate| rate / 1e12),
                source: "measured now, by a loop of reads and a loop of multiply-adds",
            },
        }
    }

    fn of_gpu(info: &GpuInfo) -> Self {
        // Dense 16-bit tensor-core operations of one SM in a cycle. GeForce cards reach half when summing in FP32.
        let per_cycle = match info.arch.0 {
            75 | 86 | 89 | 120 if info.name.contains("GeForce") => 512.0,
            75 | 86 | 89 | 120 => 1024.0,
            80 | 87 => 2048.0,
            90 => 4096.0,
            100 | 103 => 8192.0,
            _ => 0.0,
        };
        let known = |rate: f64| (rate > 0.0).then_some(rate);
        Self {
            gb_per_s: known(info.memory_bytes_per_second() / 1e9),
            tflop_per_s: known(per_cycle * f64::from(info.sms) * f64::from(info.clock_khz) / 1e9),
            source: "peaks at the GPU's highest clocks, which its power limit may not sustain",
        }
    }

    pub fn speed(&self, work: Work, timing: Timing) -> Speed {
        let (gb_per_s, tflop_per_s) = (work.bytes / timing.median_us / 1e3, work.flops / timing.median_us / 1e6);
        let shares = [
            self.gb_per_s.map(|limit| (gb_per_s / limit, "memory")),
            self.tflop_per_s.map(|limit| (tflop_per_s / limit, "arithmetic")),
        ];
        let (share_of_limit, bound_by) = shares.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0)).unzip();
        Speed { timing, gb_per_s, tflop_per_s, share_of_limit, bound_by }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |rate: Option<f64>| rate.map_or("unknown".to_owned(), three_digits);
        write!(f, "{} GB/s, {} TFLOP/s ({})", show(self.gb_per_s), show(self.tflop_per_s), self.source)
    }
}

impl Speed {
    /// Such as `81% of memory`.
    pub fn share(&self) -> String {
        match self.share_of_limit.zip(self.bound_by) {
            Some((share, bound)) => format!("{:.0}% of {bound}", 100.0 * share),
            None => "unknown".to_owned(),
        }
    }
}

/// A number to at least three significant digits.
pub fn three_digits(number: f64) -> String {
    format!("{number:.*}", (2.0 - number.log10().floor()).clamp(0.0, 5.0) as usize)
}

fn best_seconds(run: impl Fn()) -> f64 {
    let seconds = |_| {
        let start = Instant::now();
        run();
        start.elapsed().as_secs_f64()
    };
    (0..7).map(seconds).fold(f64::INFINITY, f64::min)
}

/// The best rate, on all threads, of the multiply-add instructions that this processor has.
#[cfg(target_arch = "x86_64")]
fn cpu_flops_per_second() -> Option<f64> {
    use std::arch::x86_64::*;

    const STEPS: usize = 1 << 20;
    /// Independent sums, enough to cover an instruction's latency on every port.
    const SUMS: usize = 12;

    macro_rules! rate {
        ($($feature:tt),+; $flops:expr, $sum:ty, $factor:ty, |$acc:ident, $by:ident| $step:expr) => {{
            $(#[target_feature(enable = $feature)])+
            fn spin() {
                // SAFETY: zero bits are a valid vector.
                let (mut sums, $by): ([$sum; SUMS], $factor) = black_box(unsafe { std::mem::zeroed() });
                for _ in 0..STEPS {
                    for sum in &mut sums {
                        let $acc = *sum;
                        *sum = $step;
                    }
                }
                black_box(sums);
            }
            ($(is_x86_feature_detected!($feature))&&+).then(|| {
                // SAFETY: the processor has the features.
                let seconds = best_seconds(|| drop(rayon::broadcast(|_| unsafe { spin() })));
                ($flops * SUMS * STEPS * rayon::current_num_threads()) as f64 / seconds
            })
        }};
    }
    let rates = [
        rate!("avx2", "fma"; 16, __m256, __m256, |sum, by| _mm256_fmadd_ps(by, by, sum)),
        rate!("avx512f"; 32, __m512, __m512, |sum, by| _mm512_fmadd_ps(by, by, sum)),
        rate!("avx512f", "avx512bf16"; 64, __m512, __m512bh, |sum, by| _mm512_dpbf16_ps(sum, by, by)),
    ];
    rates.into_iter().flatten().reduce(f64::max)
}

#[cfg(not(target_arch = "x86_64"))]
fn cpu_flops_per_second() -> Option<f64> {
    None
}

#[cfg(test)]
mod tests {
    use expertway_jit::Arch;

    use super::*;

    #[test]
    fn gpu_peaks_agree_with_the_data_sheets() {
        for (arch, gb_per_s, tflop_per_s) in [(75, 320.0, 65.0), (80, 2039.0, 312.0), (86, 600.0, 125.0)] {
            let limit = Limit::of_gpu(&GpuInfo::typical(Arch(arch)).unwrap());
            assert!((limit.gb_per_s.unwrap() / gb_per_s - 1.0).abs() < 0.01, "{limit}");
            assert!((limit.tflop_per_s.unwrap() / tflop_per_s - 1.0).abs() < 0.01, "{limit}");
        }
    }

    #[test]
    fn the_share_is_of_the_nearer_limit() {
        let limit = Limit { gb_per_s: Some(1000.0), tflop_per_s: Some(100.0), source: "" };
        let timing = Timing { median_us: 4000.0, p90_us: 4000.0, runs: 1 };
        assert_eq!(limit.speed(Work::gemm(1, 1, 1_000_000_000), timing).share(), "50% of memory");
        assert_eq!(limit.speed(Work::gemm(150, 1, 1_000_000_000), timing).share(), "75% of arithmetic");
    }
}

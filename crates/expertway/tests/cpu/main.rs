//! The CPU back end, through the public interface. One program, so that it can run itself on each instruction set.
#![cfg(target_os = "linux")]

mod arguments;
mod array;
mod experts;
mod linear;
mod low_bit;
mod packed;
mod process;
mod quantize;
mod route;
mod saved;
mod serving;

use std::fmt::Debug;

use expertway::DType;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

const FLOATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

fn any_float() -> impl Strategy<Value = DType> {
    prop::sample::select(&FLOATS[..])
}

fn any_index() -> impl Strategy<Value = DType> {
    prop::sample::select(&[DType::I32, DType::I64][..])
}

/// Runs `test` on the same `cases` values of `strategy` every time, and shrinks one that fails.
fn for_all<T: Debug>(cases: u32, strategy: impl Strategy<Value = T>, test: impl Fn(T)) {
    let config = Config { cases, failure_persistence: None, max_shrink_iters: 50, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome = runner.run(&strategy, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap();
}

/// A linear congruential generator, for filling arrays.
struct Random(u64);

impl Random {
    /// Uniform in [0, 1).
    fn unit(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Uniform in [-bound, bound).
    fn within(&mut self, bound: f64) -> f64 {
        (2.0 * self.unit() - 1.0) * bound
    }

    /// A whole number from `low` to `high`.
    fn whole(&mut self, low: i64, high: i64) -> f64 {
        low as f64 + (self.unit() * (high - low + 1) as f64).floor()
    }
}

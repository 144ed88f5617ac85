//! Ranks as threads of one process, bit for bit against a plain reference.
//!
//! Each test has a twin for ranks as streams of one GPU, which `scripts/test-gpu threads` runs.
#![cfg(target_os = "linux")]

/// Makes `cpu::name` and `gpu::name` of each function that takes a `Platform`.
macro_rules! on_each_platform {
    ($($name:ident),+ $(,)?) => {
        mod cpu {
            $(#[test]
            fn $name() {
                super::$name(crate::ranks::Platform::Cpu);
            })+
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $name() {
                super::$name(crate::ranks::Platform::Gpu);
            })+
        }
    };
}

mod case;
mod faults;
mod ranks;
mod rows;
mod traffic;
mod trip;

/// SplitMix64.
#[derive(Clone)]
struct Random(u64);

impl Random {
    /// A generator for each list of numbers.
    fn of(seeds: &[usize]) -> Self {
        Self(seeds.iter().fold(0, |mixed, &seed| Self(mixed ^ seed as u64).bits()))
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    fn below(&mut self, end: usize) -> usize {
        self.bits() as usize % end
    }

    fn flip(&mut self) -> bool {
        self.below(2) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Exact in both 16-bit types, with magnitudes so far apart that the order of a sum shows in its bits.
    fn number(&mut self) -> f32 {
        self.pick(&[256.0, -256.0, 1.0 / 16384.0])
            * if self.flip() { 1.0 } else { (self.below(255) + 1) as f32 / 128.0 }
    }
}

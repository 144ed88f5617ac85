//! AVX-512, with Intel's matrix unit multiplying the panels of BF16 weights.
//!
//! Its eight registers each hold 16 rows of 16 words: tmm0 to tmm3 the sums of 32 rows and a panel's 32 outputs, tmm4
//! and tmm5 the upper and lower rows, and tmm6 and tmm7 the left and right outputs. The compiler never uses them, so
//! they keep their values from one `asm!` to the next.

use std::arch::x86_64::__cpuid_count;

use super::block::WORD_STEP;
use super::decode::Paired;
use super::isa::avx512;
use super::isa::avx512::Avx512;
#[cfg(emulate_avx512)]
use super::isa::emulated::tile;
use super::many_rows::{Ahead, MicroKernel, ROW_STRIDE, Strip};

/// Rows in a register, and words in each of them.
const SIDE: usize = 16;
const _: () = assert!(SIDE == WORD_STEP);

pub(super) fn is_available() -> bool {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    #[allow(unused_unsafe, reason = "it is safe in newer versions of Rust")]
    // SAFETY: every x86-64 processor has `cpuid`, and one with AVX-512 has this leaf.
    let has_amx = || unsafe { __cpuid_count(7, 0) }.edx & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE;
    avx512::is_available() && (cfg!(emulate_avx512) || has_amx() && is_permitted())
}

/// Linux saves the registers only for a process that has asked it to. The grant covers every thread, and forks.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Config {
    palette: u8,
    zeros: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

static CONFIG: Config = Config {
    palette: 1,
    zeros: [0; 15],
    row_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
    rows: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
};

/// One instruction to a function, on registers given by number. Strides are in words.
#[cfg(not(emulate_avx512))]
mod tile {
    macro_rules! instruction {
        ($($text_and_operands:tt)+) => {
            // SAFETY: the caller has AMX, has configured it, and passes memory for all 16 rows.
            unsafe {
                std::arch::asm!(
                    $($text_and_operands)+,
                    out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                    out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                    options(nostack, preserves_flags),
                )
            }
        };
    }

    #[inline(always)]
    pub unsafe fn configure<Config>(config: &Config) {
        instruction!("ldtilecfg [{}]", in(reg) config);
    }

    #[inline(always)]
    pub unsafe fn release() {
        instruction!("tilerelease");
    }

    #[inline(always)]
    pub unsafe fn load<const TILE: usize>(at: *const f32, stride: usize) {
        instruction!("tileloadd tmm{}, [{} + {} * 4]", const TILE, in(reg) at, in(reg) stride);
    }

    #[inline(always)]
    pub unsafe fn store<const TILE: usize>(at: *mut f32, stride: usize) {
        instruction!("tilestored [{} + {} * 4], tmm{}", in(reg) at, in(reg) stride, const TILE);
    }

    #[inline(always)]
    pub unsafe fn multiply_add<const SUMS: usize, const ROWS: usize, const WEIGHTS: usize>() {
        instruction!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const ROWS, const WEIGHTS);
    }
}

pub(super) struct Amx;

impl MicroKernel<Paired<Avx512>> for Amx {
    const ROW_STEP: usize = 2 * SIDE;
    const FEW_ROWS: usize = 6;

    /// The rows that round `rows` up hold whatever the buffers held, and reach no other row's sums.
    unsafe fn multiply(strip: Strip, rows: usize, mut ahead: Ahead) {
        // SAFETY: by the trait's contract. Releasing leaves the unit as other libraries on this thread expect it.
        unsafe {
            tile::configure(&CONFIG);
            for row in (0..rows).step_by(2 * SIDE) {
                if rows - row > SIDE {
                    multiply_rows::<true>(strip.skip(row), &mut ahead);
                } else {
                    multiply_rows::<false>(strip.skip(row), &mut ahead);
                }
            }
            tile::release();
        }
    }
}

/// Multiplies 16 rows, and with `LOWER` the 16 below them.
#[inline(always)]
unsafe fn multiply_rows<const LOWER: bool>(upper: Strip, ahead: &mut Ahead) {
    let (lower, stride) = (upper.skip(SIDE), upper.sums_stride);
    // SAFETY: as for `MicroKernel::multiply`, which has configured the registers.
    unsafe {
        tile::load::<0>(upper.sums, stride);
        tile::load::<1>(upper.sums.add(SIDE), stride);
        if LOWER {
            tile::load::<2>(lower.sums, stride);
            tile::load::<3>(lower.sums.add(SIDE), stride);
        }
        for word in (0..upper.steps).map(|step| step * SIDE) {
            let weights = upper.panel.add(word * 2 * SIDE);
            tile::load::<4>(upper.staged.add(word), ROW_STRIDE);
            tile::load::<6>(weights, 2 * SIDE);
            tile::multiply_add::<0, 4, 6>();
            tile::load::<7>(weights.add(SIDE), 2 * SIDE);
            tile::multiply_add::<1, 4, 7>();
            if LOWER {
                tile::load::<5>(lower.staged.add(word), ROW_STRIDE);
                tile::multiply_add::<2, 5, 6>();
                tile::multiply_add::<3, 5, 7>();
            }
            ahead.fetch();
        }
        tile::store::<0>(upper.sums, stride);
        tile::store::<1>(upper.sums.add(SIDE), stride);
        if LOWER {
            tile::store::<2>(lower.sums, stride);
            tile::store::<3>(lower.sums.add(SIDE), stride);
        }
    }
}

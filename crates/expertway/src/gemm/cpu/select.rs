//! The choice of an instruction set, and of its kernel for a weight format.

use std::sync::OnceLock;

use half::{bf16, f16};

use super::decode::{Rescaled, Widened};
use super::isa::Simd;
use super::isa::plain::Plain;
use super::kernel::Kernel;
use super::low_bit;
use super::many_rows::Registers;
#[cfg(target_arch = "x86_64")]
use super::{
    amx::{self, Amx},
    decode::Paired,
    isa::{
        avx2::{self, Avx2},
        avx512::{self, Avx512},
    },
    low_bit::one_row::Int4Loops,
};
use crate::base::{Error, Result};
use crate::numeric::DType;
#[cfg(target_arch = "x86_64")]
use crate::quant::formats::LowBit;
use crate::quant::packed::Packing;

struct Isa {
    name: &'static str,
    is_available: fn() -> bool,
    kernel: fn(DType, Option<Packing>) -> Kernel,
}

/// Best first.
const ISAS: &[Isa] = &[
    #[cfg(target_arch = "x86_64")]
    Isa { name: "amx", is_available: amx::is_available, kernel: amx_kernel },
    #[cfg(target_arch = "x86_64")]
    Isa { name: "avx512", is_available: avx512::is_available, kernel: avx512_kernel },
    #[cfg(target_arch = "x86_64")]
    Isa { name: "avx2", is_available: avx2::is_available, kernel: avx2_kernel },
    Isa { name: "plain", is_available: || true, kernel: widening_kernel::<Plain> },
];

#[cfg(target_arch = "x86_64")]
fn amx_kernel(dtype: DType, packing: Option<Packing>) -> Kernel {
    if dtype == DType::BF16 { low_bit::kernel::<Paired<Avx512>, Amx>(packing) } else { avx512_kernel(dtype, packing) }
}

#[cfg(target_arch = "x86_64")]
fn avx512_kernel(dtype: DType, packing: Option<Packing>) -> Kernel {
    if dtype == DType::BF16 {
        low_bit::kernel::<Paired<Avx512>, Registers>(packing)
    } else {
        widening_kernel::<Avx512>(dtype, packing)
    }
}

#[cfg(target_arch = "x86_64")]
fn avx2_kernel(dtype: DType, packing: Option<Packing>) -> Kernel {
    match packing {
        Some(packing) if packing.format == LowBit::Int4 => Kernel::with_loops::<Int4Loops>(),
        _ => widening_kernel::<Avx2>(dtype, packing),
    }
}

/// The kernel that widens weights to FP32.
fn widening_kernel<S: Simd>(dtype: DType, packing: Option<Packing>) -> Kernel {
    match (dtype, packing) {
        (DType::BF16, None) => Kernel::new::<Widened<S, bf16>, Registers>(),
        (DType::F16, None) => Kernel::new::<Widened<S, f16>, Registers>(),
        (DType::F8E4M3, None) => Kernel::new::<Rescaled<S>, Registers>(),
        _ => low_bit::kernel::<Widened<S, f32>, Registers>(packing),
    }
}

fn chosen() -> &'static std::result::Result<&'static Isa, String> {
    static CHOSEN: OnceLock<std::result::Result<&Isa, String>> = OnceLock::new();
    CHOSEN.get_or_init(|| {
        let wanted = std::env::var_os("EXPERTWAY_CPU").unwrap_or_default();
        let named = |isa: &&Isa| wanted.is_empty() || wanted == isa.name;
        let available = |isa: &&Isa| (isa.is_available)();
        ISAS.iter().filter(named).find(available).ok_or_else(|| {
            let names: Vec<&str> = ISAS.iter().filter(available).map(|isa| isa.name).collect();
            format!("EXPERTWAY_CPU is {wanted:?}, but must be unset or one that this machine has: {}", names.join(", "))
        })
    })
}

/// The instruction set that CPU calls use: `amx`, `avx512`, `avx2` or `plain`. It is `none` when `EXPERTWAY_CPU` names
/// one that cannot be used, and a GEMM then says why.
pub fn cpu_isa() -> &'static str {
    chosen().as_ref().map_or("none", |isa| isa.name)
}

/// A kernel that this processor can run, for weights of `dtype`, or for those of a `packing` and rows of `dtype`.
pub(super) fn kernel(dtype: DType, packing: Option<Packing>) -> Result<Kernel> {
    chosen().as_ref().map(|isa| (isa.kernel)(dtype, packing)).map_err(|message| Error::Value(message.clone()))
}

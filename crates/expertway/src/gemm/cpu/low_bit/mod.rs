//! GEMMs with weights of 4, 6 and 8 bits, which are decoded into registers or into one panel.

mod column;
mod loops;
#[cfg(target_arch = "x86_64")]
pub(super) mod one_row;

use std::{marker::PhantomData, ptr::with_exposed_provenance};

use self::column::{FromCodes, Packed};
use super::block::Block;
use super::isa::enter;
use super::kernel::Kernel;
use super::many_rows::{Ahead, MicroKernel, PANEL_WORDS};
use super::tile::{Loops, Tile};
use crate::quant::packed::Packing;

/// The kernel for weights of this `packing`, or for `D`'s own if there is none.
pub(super) fn kernel<D: FromCodes, P: MicroKernel<D>>(packing: Option<Packing>) -> Kernel {
    match packing {
        None => Kernel::new::<D, P>(),
        Some(packing) if packing.element().bits == 6 => Kernel::with_loops::<LowBitLoops<D, P, 6>>(),
        Some(packing) if packing.element().bits == 8 => Kernel::with_loops::<LowBitLoops<D, P, 8>>(),
        Some(_) => Kernel::with_loops::<LowBitLoops<D, P, 4>>(),
    }
}

/// The loops for codes of `BITS` bits. With few rows, the panel holds the totals of their groups of inputs.
struct LowBitLoops<D, P, const BITS: usize> {
    matrix: Packed,
    parts: PhantomData<(D, P)>,
}

impl<D: FromCodes, P: MicroKernel<D>, const BITS: usize> Loops for LowBitLoops<D, P, BITS> {
    type Decoder = D;
    type MicroKernel = P;

    fn new(tile: &Tile<'_>) -> Self {
        const { assert!(P::FEW_ROWS * loops::BLOCK_GROUPS <= PANEL_WORDS) };
        let weights = &tile.projection.weights;
        let packing = weights.packing().expect("only packed weights are given these loops");
        let data = with_exposed_provenance(weights.address + tile.group * weights.group_stride);
        let matrix = Packed { data, packing, layout: packing.layout(), table: packing.element() };
        Self { matrix, parts: PhantomData }
    }

    unsafe fn prepare_few(&self, block: &Block, panel: *mut f32) {
        // SAFETY: by the trait's contract.
        unsafe {
            enter!(D::Isa, loops::prepare_few::<D>(&self.matrix, block, panel));
        }
    }

    unsafe fn multiply_few(&self, block: &Block, panel: *mut f32) {
        // SAFETY: by the trait's contract.
        unsafe { loops::multiply_few::<D, BITS>(&self.matrix, block, panel) }
    }

    unsafe fn multiply_many(&self, block: &Block, panel: *mut f32, next: Option<&Block>) {
        let after = next.map_or(Ahead::NOTHING, |next| loops::panel_ahead::<D>(&self.matrix, next, 0));
        // SAFETY: by the trait's contract.
        unsafe { loops::multiply_many::<D, P, BITS>(&self.matrix, block, panel, after) }
    }
}

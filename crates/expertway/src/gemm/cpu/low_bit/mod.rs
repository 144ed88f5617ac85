//! Products with weights of 4 and 6 bits, which are decoded into registers or into one panel.

mod column;
mod loops;
mod table;

use std::ptr::with_exposed_provenance;

use self::column::Packed;
pub(super) use self::{column::FromCodes, table::Table};
use super::{
    isa::Simd,
    many_rows::{Ahead, PANEL_WORDS, PanelProduct},
    tile::{Block, Loops, Tile},
};

/// The loops for codes of `BITS` bits. With few rows, the panel holds the totals of their groups of inputs.
pub(super) struct LowBitLoops<const BITS: usize>(Packed);

impl<D: FromCodes, P: PanelProduct<D>, const BITS: usize> Loops<D, P> for LowBitLoops<BITS> {
    fn new(tile: &Tile<'_>) -> Self {
        const { assert!(P::FEW_ROWS * loops::BLOCK_GROUPS <= PANEL_WORDS) };
        let weights = &tile.projection.weights;
        let packing = weights.packing.expect("only packed weights are given these loops");
        let data = with_exposed_provenance(weights.address + tile.group * weights.group_stride);
        Self(Packed { data, packing, layout: packing.layout(), table: Table::of(packing.format) })
    }

    unsafe fn prepare_few(&self, block: &Block, panel: *mut f32) {
        // SAFETY: by the trait's contract.
        unsafe {
            D::Isa::enter(
                #[inline(always)]
                || loops::prepare_few::<D>(&self.0, block, panel),
            );
        }
    }

    unsafe fn multiply_few(&self, block: &Block, panel: *mut f32) {
        // SAFETY: by the trait's contract.
        unsafe { loops::multiply_few::<D, BITS>(&self.0, block, panel) }
    }

    unsafe fn multiply_many(&self, block: &Block, panel: *mut f32, next: Option<&Block>) {
        let after = next.map_or(Ahead::NOTHING, |next| loops::panel_ahead::<D>(&self.0, next, 0));
        // SAFETY: by the trait's contract.
        unsafe { loops::multiply_many::<D, P, BITS>(&self.0, block, panel, after) }
    }
}

//! What ranks tell one another about each step, so that they notice calls that differ.

use std::{mem::offset_of, ptr};

use crate::base::{ACTIVATIONS, Activation};
pub(crate) use crate::params::{Header, Kind};

/// The scales that a cast makes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ScaleFormat {
    /// As `f32`.
    #[default]
    Plain,
    /// As `f32`, each raised to a power of two.
    PowerOfTwo,
    /// The exponents of those, as bytes, four to a word.
    Packed,
}

type Agreed = [u32; Header::AGREED_FIELDS];

impl Header {
    pub const AGREED_FIELDS: usize = offset_of!(Self, tokens) / size_of::<u32>();
    const FIRST_OPTIONAL: usize = offset_of!(Self, layer) / size_of::<u32>();

    pub fn of(kind: Kind, experts: u32, top_k: usize, route_group: u32) -> Self {
        Self { kind: kind as u32, experts, top_k: top_k as u32, route_group, ..Self::default() }
    }

    pub fn with_activation(self, activation: Activation) -> Self {
        let Activation { name, limit, alpha, .. } = activation;
        let kind = ACTIVATIONS.iter().take_while(|known| known.name != name).count();
        Self { activation: 1 + kind as u32, limit: !limit.to_bits(), alpha: !alpha.to_bits(), ..self }
    }

    /// The first field on which the two disagree, with both values.
    pub fn disagreement(&self, other: &Self) -> Option<(u32, u32, u32)> {
        // SAFETY: a header is nothing but `u32`s, and has more than this many.
        let [mine, theirs] = [self, other].map(|header| unsafe { *ptr::from_ref(header).cast::<Agreed>() });
        let is_given = |field: usize| field < Self::FIRST_OPTIONAL || (mine[field] != 0 && theirs[field] != 0);
        let field = (0..Self::AGREED_FIELDS).find(|&field| mine[field] != theirs[field] && is_given(field))?;
        Some((field as u32, mine[field], theirs[field]))
    }

    /// The columns of a dispatch's ids and weights.
    pub fn id_columns(&self) -> usize {
        (if self.carried != 0 { self.carried } else { self.top_k }) as usize
    }
}

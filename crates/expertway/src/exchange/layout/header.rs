//! What ranks tell one another about each step, so that they notice calls that differ.

use std::{mem::offset_of, ptr};

use expertway_jit::params;

use crate::base::{ACTIVATIONS, Activation};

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

/// What a step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Dispatch,
    /// A dispatch along the route of an earlier one.
    Redispatch,
    CombineRanks,
    CombineSlots,
    Barrier,
    /// Stands in for a call whose arguments were refused.
    Refusal,
}

params! {
    /// What a rank tells each peer about a step. All fields before `tokens` must agree. Those from `layer` on are
    /// compared only if neither rank has 0.
    pub(crate) struct Header {
        pub kind: u32,
        pub dtype: u32,
        pub width: u32,
        pub scales: u32,
        pub top_k: u32,
        pub weighted: u32,
        pub round: u32,
        // The id of the route that is followed, which only the device knows.
        pub route: u32,
        pub experts: u32,
        // The slots that travel with each row but do not route it.
        pub carried: u32,
        pub scale_format: u32,
        // The name of the group that made the route.
        pub route_group: u32,
        // What the caller says that the rows hold.
        pub label: u32,
        // Across nodes, the tokens that every send buffer is padded to. The largest value stands for exact sizes.
        pub batch: u32,
        // The low bits of the step's number, which also only the device knows.
        pub number: u32,
        // 1 for a dispatch whose rows are sorted by expert. Ranks of a group that is sized in bytes may differ in that.
        pub by_expert: u32,
        // For a layer's dispatch: its number, its activation's kind plus 1, and the inverted bits of `limit` and
        // `alpha`.
        pub layer: u32,
        pub activation: u32,
        pub limit: u32,
        pub alpha: u32,
        pub tokens: u32,
        // Whether this rank's combine sends a row for each slot, which the source rank has yet to weight and sum.
        pub direct: u32,
    }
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

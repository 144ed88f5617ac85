//! What the forward and backward passes of training share: a device, an allocator, and the casts that a recipe calls for.

use std::rc::Rc;

use super::across::Across;
use super::recipe::{Recipe, Role};
use crate::base::{Buffer, Error, Memory, Result, Tensor, require};
use crate::gemm::Operand;
use crate::numeric::DType;
use crate::permute::steps::Sorted;
use crate::quant::cast::Coded;
use crate::quant::formats::fp8::FP8_STEP;
use crate::quant::weight::Weight;
use crate::runtime::{Allocate, Device, Pass};

/// Where and how the passes of training run.
///
/// They ask `allocate` for each result and temporary as late as they can, and drop each temporary as soon as its last
/// reader has been queued. [`Buffer::host`] serves the CPU.
#[derive(Clone, Copy)]
pub struct Training<'a> {
    pub(super) pass: Pass<'a>,
    pub(super) recipe: Option<Recipe<'a>>,
    /// Those of the first weight and of the second, if they were cast beforehand.
    pub(super) casts: [Option<Tensor<'a>>; 2],
    pub(super) across: Option<&'a Across<'a>>,
}

/// An operand of a GEMM, which holds its memory for as long as it is needed.
#[derive(Clone)]
pub(super) enum Held<'a> {
    Borrowed(Tensor<'a>),
    Owned(Rc<Buffer>),
    Fp8(Rc<Coded<Buffer>>),
}

impl From<Buffer> for Held<'_> {
    fn from(buffer: Buffer) -> Self {
        Self::Owned(Rc::new(buffer))
    }
}

impl Held<'_> {
    pub fn operand(&self) -> Operand<'_> {
        match self {
            Self::Borrowed(tensor) => (*tensor).into(),
            Self::Owned(buffer) => buffer.tensor().into(),
            Self::Fp8(coded) => Operand { scales: Some(coded.scales.tensor()), ..coded.data.tensor().into() },
        }
    }
}

impl<'a> Training<'a> {
    /// Training in the operands' own type.
    pub fn new(device: &'a Device, allocate: Allocate<'a>) -> Self {
        Self { pass: Pass::new(device, allocate), recipe: None, casts: [None; 2], across: None }
    }

    /// Makes a pass of [`Experts`](crate::Experts) end in a combine. The result, and with the gradient of `x` that of
    /// `topk_weights`, are then those of this rank's own tokens.
    #[doc(hidden)]
    #[must_use]
    pub fn across(self, across: Option<&'a Across<'a>>) -> Self {
        Self { across, ..self }
    }

    /// Has any late rows pulled now, if a step other than a GEMM is to read them first.
    pub(super) fn pull_rows_if(&self, is_read: bool, sorted: &Sorted) -> Result<()> {
        self.across
            .filter(|_| is_read || self.activation_recipe().is_some())
            .map_or(Ok(()), |across| across.pull(sorted))
    }

    /// Runs the GEMMs in FP8. The weights must be 16-bit, with sides that are multiples of 16.
    #[must_use]
    pub fn recipe(self, recipe: impl Into<Option<Recipe<'a>>>) -> Self {
        Self { recipe: recipe.into(), ..self }
    }

    /// The recipe, if it casts activations and gradients as well as weights on this device.
    pub(super) fn activation_recipe(&self) -> Option<&Recipe<'a>> {
        let device = self.pass.device;
        self.recipe
            .as_ref()
            .filter(|recipe| device.trains_in_fp8() || recipe.emulates && device.memory() == Memory::Host)
    }

    /// Checks that the recipe, if there is one, can cast `w`.
    pub(super) fn check_weight(&self, name: &str, w: &Weight<'_>) -> Result<()> {
        let Some(_) = self.recipe else { return Ok(()) };
        let (dtype, shape) = (w.plain().map(|w| w.dtype()), w.shape());
        if !matches!(dtype, Some(DType::BF16 | DType::F16)) {
            let found = dtype.map_or("quantised".into(), |dtype| dtype.to_string());
            return Err(Error::Type(format!(
                "`{name}` is {found}, but must be bfloat16 or float16 with a `recipe`, as autocast makes it"
            )));
        }
        require!(
            shape.iter().rev().take(2).all(|size| size.is_multiple_of(FP8_STEP)),
            "`{name}` has shape {shape:?}, but with a `recipe` its last two sizes must be multiples of {FP8_STEP}"
        );
        Ok(())
    }

    /// Calls `multiply` with `w`, or its transpose, as the recipe casts it. A cast has contiguous rows, whichever way `w`
    /// is stored. A weight that is `transposed` must be plain.
    pub(super) fn with_weight<T>(
        &self,
        role: Role,
        (w, transposed): (Weight<'_>, bool),
        multiply: impl FnOnce(Weight<'_>) -> Result<T>,
    ) -> Result<T> {
        let Some(plain) = w.plain() else { return multiply(w) };
        let (turned, cast) =
            (if transposed { plain.transposed() } else { plain }, self.casts[usize::from(role == Role::Down)]);
        let made;
        let mut w = match (cast, &self.recipe) {
            (None, None) => return multiply(turned.into()),
            (None, Some(recipe)) => {
                made = self.pass.cast_rows(recipe.cast(role, turned))?;
                Weight::fp8(made.data.tensor(), made.scales.tensor())
            }
            (Some(bytes), _) => {
                let Coded { data, scales, .. } = self.view_casts(bytes, plain)?[usize::from(transposed)];
                Weight::fp8(data, scales)
            }
        };
        // Only the recipe may cast the rows. The cast of inference would flush small gradients to zero.
        w.keeps_rows = !self.pass.device.trains_in_fp8();
        multiply(w)
    }

    /// `x` as the rows of a GEMM, of which `counts` says how many are used.
    pub(super) fn cast_rowwise<'x>(&self, role: Role, x: Held<'x>, counts: Option<Tensor<'_>>) -> Result<Held<'x>> {
        let Some(recipe) = self.activation_recipe().filter(|_| !matches!(x, Held::Fp8(_))) else { return Ok(x) };
        Ok(Held::Fp8(self.pass.cast_rows(recipe.cast(role, x.operand().data).of_rows(None, counts))?.into()))
    }

    /// `x`, `[tokens, hidden]`, as the rows of a GEMM that gathers them.
    pub(super) fn cast_tokens<'x>(&self, role: Role, x: Tensor<'x>, row_of_slot: Tensor<'_>) -> Result<Held<'x>> {
        let Some(recipe) = self.activation_recipe() else { return Ok(Held::Borrowed(x)) };
        // A token without a used slot may hold anything, which must not set the scale of the others.
        let used = (!recipe.in_blocks).then(|| self.pass.used_tokens(row_of_slot)).transpose()?;
        Ok(Held::Fp8(
            self.pass.cast_rows(recipe.cast(role, x).of_rows(used.as_ref().map(Buffer::tensor), None))?.into(),
        ))
    }
}

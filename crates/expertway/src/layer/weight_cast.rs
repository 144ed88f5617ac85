//! A weight's FP8 casts, which the passes of several microbatches can share.

use super::recipe::{Recipe, Role};
use super::training::Training;
use crate::base::{Buffer, Error, Result, Tensor, TensorMut, VECTOR_BYTES};
use crate::numeric::DType;
use crate::quant::cast::{CastOutputs, Coded};
use crate::runtime::{Argument, require_matrices};

/// The types and shapes of the parts: the codes and scales of `w`, and then those of its transpose.
fn parts(recipe: &Recipe<'_>, w: Tensor<'_>) -> [(DType, Vec<usize>); 4] {
    let format = recipe.format(Role::W);
    let [[first, second], [third, fourth]] = [w, w.transposed()]
        .map(|w| [(format.data_dtype(), w.shape().to_vec()), (format.scales_dtype(), format.scales_shape(w.shape()))]);
    [first, second, third, fourth]
}

fn part_bytes((dtype, shape): &(DType, Vec<usize>)) -> usize {
    (dtype.bytes() * shape.iter().product::<usize>()).next_multiple_of(VECTOR_BYTES)
}

impl<'a> Training<'a> {
    /// The recipe's casts of the weight `w` for both passes, from one read, as bytes for [`casts`](Self::casts).
    pub fn cast_weight(&self, w: Tensor<'_>) -> Result<Buffer> {
        let (recipe, pass) = (self.recipe_for_casts()?, self.pass);
        require_matrices("w", w.shape())?;
        self.check_weight("w", &w.into())?;
        let bytes = pass.empty(DType::U8, &[parts(recipe, w).iter().map(part_bytes).sum()])?;
        let [plain, transposed] = self.view_casts(bytes.tensor(), w)?.map(|Coded { data, scales, .. }| {
            Some(Coded { data: TensorMut(data), scales: TensorMut(scales), tensor_scale: None })
        });
        // A transposed view is read where it lies, with the two orientations trading places.
        let (w, out) = match w.is_transposed() {
            true => (w.transposed(), CastOutputs { plain: transposed, transposed: plain, amax: None }),
            false => (w, CastOutputs { plain, transposed, amax: None }),
        };
        let cast = recipe.cast_without_history(Role::W, w);
        pass.with_scratch(cast.scratch_bytes(pass.device)?, |scratch| cast.run(pass.device, out, scratch))?;
        Ok(bytes)
    }

    /// Has the passes use what [`cast_weight`](Self::cast_weight) gave, and not cast the weights again. `first` is for
    /// `gate_up` or a linear layer's weight, and `second` for `down`. Neither the weight nor the recipe's settings may
    /// have changed since.
    #[must_use]
    pub fn casts(self, first: Option<Tensor<'a>>, second: Option<Tensor<'a>>) -> Self {
        Self { casts: [first, second], ..self }
    }

    fn recipe_for_casts(&self) -> Result<&Recipe<'a>> {
        self.recipe.as_ref().ok_or_else(|| Error::Value("there is no `recipe`, but a weight's casts need one".into()))
    }

    /// The cast of `w` and that of its transpose, within `bytes`.
    pub(super) fn view_casts<'b>(&self, bytes: Tensor<'b>, w: Tensor<'_>) -> Result<[Coded<Tensor<'b>>; 2]> {
        let parts = parts(self.recipe_for_casts()?, w);
        let size = parts.iter().map(part_bytes).sum();
        let given = Argument::new("casts", &bytes, self.pass.device, &[DType::U8])?;
        let mut next = given.shaped(&[size], "the bytes of this recipe's casts of this weight")?.dense()?.address;
        let [data, scales, transposed, its_scales] = parts.each_ref().map(|part @ (dtype, shape)| {
            next += part_bytes(part);
            // SAFETY: the parts lie within `bytes`, one after another.
            unsafe { Tensor::from_raw(bytes.memory, next - part_bytes(part), *dtype, shape, None) }
        });
        Ok([(data?, scales?), (transposed?, its_scales?)].map(|(data, scales)| Coded {
            data,
            scales,
            tensor_scale: None,
        }))
    }
}

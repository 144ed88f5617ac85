//! Trains a router and its experts on the CPU, in bfloat16 and then in FP8, with no Python.
//!
//! The layer learns to reverse each token's features. Run it with `cargo run --release --example train`.

use expertway::{
    Buffer, DType, Device, Experts, ExpertsGradients, Linear, LinearGradients, Recipe, Result, Route, Tensor, Training,
    bf16,
};

const TOKENS: usize = 256;
const HIDDEN: usize = 32;
const INTERMEDIATE: usize = 32;
const EXPERTS: usize = 4;
const TOP_K: usize = 2;
const STEPS: usize = 120;
const LEARNING_RATE: f32 = 0.01;

/// Evenly spread between `-bound` and `bound`, by a hash of the position.
fn noise(seed: u32, len: usize, bound: f32) -> Vec<f32> {
    let hash = |index: u32| (0..3).fold(index ^ seed << 24, |bits, _| (bits ^ bits >> 15).wrapping_mul(0x9e37_79b1));
    (0..len as u32).map(|index| hash(index) as i32 as f32 / i32::MAX as f32 * bound).collect()
}

fn rounded(values: &[f32]) -> Vec<bf16> {
    values.iter().copied().map(bf16::from_f32).collect()
}

/// FP32 master values, and the bfloat16 copy that the layer multiplies.
struct Parameter {
    shape: Vec<usize>,
    master: Vec<f32>,
    values: Vec<bf16>,
}

impl Parameter {
    fn new(seed: u32, shape: &[usize]) -> Self {
        let master = noise(seed, shape.iter().product(), 0.2);
        Self { shape: shape.to_vec(), values: rounded(&master), master }
    }

    fn tensor(&self) -> Result<Tensor<'_>> {
        Tensor::new(&self.values, &self.shape)
    }

    /// One step of sign descent.
    fn update(&mut self, gradient: Option<Buffer>) -> Result<()> {
        let gradient = gradient.expect("the gradient was wanted");
        for (value, slope) in self.master.iter_mut().zip(gradient.as_slice::<bf16>()?) {
            *value -= LEARNING_RATE * slope.to_f32().signum();
        }
        self.values = rounded(&self.master);
        Ok(())
    }
}

/// The mean squared error at each step.
fn train(recipe: Option<Recipe<'_>>) -> Result<Vec<f32>> {
    let device = Device::cpu();
    let plain = Training::new(&device, &Buffer::host);
    let with_recipe = plain.recipe(recipe);
    let mut router = Parameter::new(1, &[EXPERTS, HIDDEN]);
    let mut gate_up = Parameter::new(2, &[EXPERTS, 2 * INTERMEDIATE, HIDDEN]);
    let mut down = Parameter::new(3, &[EXPERTS, HIDDEN, INTERMEDIATE]);
    let tokens = rounded(&noise(4, TOKENS * HIDDEN, 1.0));
    let x = Tensor::new(&tokens, &[TOKENS, HIDDEN])?;
    let target = tokens.chunks(HIDDEN).flat_map(|token| token.iter().rev());

    let mut losses = Vec::new();
    for _ in 0..STEPS {
        let (linear, mut logits) = (Linear::new(x, router.tensor()?), Buffer::host(DType::F32, &[TOKENS, EXPERTS])?);
        linear.forward(&plain, logits.tensor_mut())?;
        let route = Route::new(logits.tensor(), TOP_K);
        let mut ids = Buffer::host(DType::I32, &[TOKENS, TOP_K])?;
        let mut topk_weights = Buffer::host(DType::F32, &[TOKENS, TOP_K])?;
        route.run(&device, ids.tensor_mut(), topk_weights.tensor_mut())?;
        let experts = Experts::new(x, ids.tensor(), topk_weights.tensor(), gate_up.tensor()?, down.tensor()?);
        let (y, saved) = experts.forward_saving(&with_recipe)?;

        let errors = Vec::from_iter(
            y.as_slice::<bf16>()?.iter().zip(target.clone()).map(|(y, want)| y.to_f32() - want.to_f32()),
        );
        losses.push(errors.iter().map(|error| error * error).sum::<f32>() / errors.len() as f32);

        let wanted = ExpertsGradients { topk_weights: true, gate_up: true, down: true, ..Default::default() };
        let gradients =
            experts.backward(&with_recipe, &saved, Tensor::new(&rounded(&errors), &[TOKENS, HIDDEN])?, wanted)?;
        let (weight_grads, mut logit_grads) =
            (gradients.topk_weights.expect("it was wanted"), Buffer::host(DType::F32, &[TOKENS, EXPERTS])?);
        route.backward(&device, ids.tensor(), weight_grads.tensor(), logit_grads.tensor_mut())?;
        let router_gradient =
            linear.backward(&plain, logit_grads.tensor(), LinearGradients { w: true, ..Default::default() })?.w;

        router.update(router_gradient)?;
        gate_up.update(gradients.gate_up)?;
        down.update(gradients.down)?;
    }
    Ok(losses)
}

fn main() -> Result<()> {
    for (name, recipe) in [("bfloat16", None), ("FP8", Some(Recipe::block()))] {
        let losses = train(recipe)?;
        println!("{name}: the loss falls from {:.4} to {:.4} in {STEPS} steps", losses[0], losses[STEPS - 1]);
    }
    Ok(())
}

#[test]
fn the_loss_falls_with_every_recipe() -> Result<()> {
    let mut history = Buffer::host(DType::F32, &Recipe::history_shape(4))?;
    let recipes = [Recipe::block(), Recipe::current(), Recipe::delayed(history.tensor_mut())?];
    let mut curves = vec![train(None)?, train(Some(recipes[0]))?];
    for recipe in recipes {
        curves.push(train(Some(recipe.emulate_hopper(true)))?);
    }
    for (index, losses) in curves.iter().enumerate() {
        assert!(losses[STEPS - 1] < 0.1 * losses[0], "{losses:?}");
        assert!(!curves[..index].contains(losses), "run {index} repeats another");
    }
    Ok(())
}

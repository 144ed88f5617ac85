//! Which kernels FP8 weights get on sm_89. The driver and compiler are mocks, so no address is touched.

#[path = "../../expertway-jit/tests/mocks/mod.rs"]
mod mocks;

use std::cell::Cell;

use expertway::DType::*;
use expertway::{
    Buffer, DType, Device, Experts, ExpertsGradients, Memory, Recipe, Result, TensorMut, Training, Weight,
};
use mocks::{Machine, pass, role};

fn forward_and_backward(has_recipe: bool) -> Result<()> {
    let places = Cell::new(0);
    let allocate = |dtype: DType, shape: &[usize]| {
        places.set(places.get() + 1);
        // SAFETY: the mock driver runs no kernel.
        unsafe { Ok(Buffer::from_raw(TensorMut::from_raw(Memory::Cuda, places.get() << 32, dtype, shape, None)?, ())) }
    };
    let device = Device::cuda(0)?;
    let training = Training::new(&device, &allocate).recipe(has_recipe.then(Recipe::block));
    let (dtype, scales) = (if has_recipe { BF16 } else { F8E4M3 }, allocate(F32, &[1, 1, 1])?);
    let data = [allocate(dtype, &[4, 256, 128])?, allocate(dtype, &[4, 128, 128])?];
    let [gate_up, down] = data
        .each_ref()
        .map(|data| if has_recipe { data.tensor().into() } else { Weight::fp8(data.tensor(), scales.tensor()) });
    for tokens in [1, 20, 1000] {
        let (x, ids, weights) =
            (allocate(BF16, &[tokens, 128])?, allocate(I32, &[tokens, 2])?, allocate(F32, &[tokens, 2])?);
        let layer = Experts::new(x.tensor(), ids.tensor(), weights.tensor(), gate_up, down);
        let (y, saved) = layer.forward_saving(&training)?;
        layer.backward(&training, &saved, y.tensor(), ExpertsGradients { x: true, ..Default::default() })?;
    }
    Ok(())
}

#[test]
fn sm_89_casts_the_rows_of_fp8_weights_but_not_those_of_a_recipe() -> Result<()> {
    if let Some(role) = role() {
        return forward_and_backward(role == "recipe");
    }
    let machine = Machine::usual();
    for (role, casts) in [("fp8 weights", true), ("recipe", false)] {
        machine.clear_trace();
        pass(machine.this_test(role).env("EXPERTWAY_ARCH", "sm_89"));
        let loaded = machine.trace("load");
        let has = |name: &str| loaded.iter().any(|image| image.contains(name));
        assert_eq!([has("cast_used_rows"), has("gemm_64_e4m3"), !has("fp8_a16")], [casts; 3], "{role}: {loaded:?}");
    }
    Ok(())
}

//! After `warm_up`, no token count compiles anything. The driver and compiler are mocks, so no address is touched.

#[path = "../../expertway-jit/tests/mocks/mod.rs"]
mod mocks;

use std::{env, fs};

use expertway::DType::*;
use expertway::{
    DType, Device, Experts, InputFormat, Linear, LowBit, Memory, Packing, Result, Route, Tensor, TensorMut, Weight,
};
use mocks::{Machine, pass, role};

/// Each `place` is a terabyte of its own.
fn input(place: usize, dtype: DType, shape: &[usize]) -> Tensor<'static> {
    // SAFETY: the mock driver runs no kernel.
    unsafe { Tensor::from_raw(Memory::Cuda, place << 40, dtype, shape, None) }.unwrap()
}

fn output(place: usize, dtype: DType, shape: &[usize]) -> TensorMut<'static> {
    // SAFETY: the mock driver runs no kernel.
    unsafe { TensorMut::from_raw(Memory::Cuda, place << 40, dtype, shape, None) }.unwrap()
}

fn kernels_loaded() -> usize {
    let trace = fs::read_to_string(env::var("MOCK_TRACE").unwrap()).unwrap();
    trace.lines().filter(|line| line.starts_with("load ")).count()
}

/// FP8 weights have their scales ten places on. Bytes stand for NVFP4.
fn weight(place: usize, dtype: DType, shape: [usize; 3]) -> Weight<'static> {
    let (data, blocks) = (input(place, dtype, &shape), [shape[0], shape[1].div_ceil(128), shape[2].div_ceil(128)]);
    match dtype {
        F8E4M3 => Weight::fp8(data, input(place + 10, F32, &blocks)),
        U8 => {
            let packing = Packing::new(LowBit::Nvfp4, [shape[1], shape[2]]).unwrap();
            Weight::packed(input(place, U8, &[shape[0], packing.bytes()]), packing).unwrap()
        }
        _ => data.into(),
    }
}

fn warm_up_and_sweep([hidden, intermediate, experts, top_k]: [usize; 4], weights: DType, logits: DType) -> Result<()> {
    let operations = |tokens| {
        let (x, slots) = (input(1, BF16, &[tokens, hidden]), [tokens, top_k]);
        let gate_up = weight(2, weights, [experts, 2 * intermediate, hidden]);
        let down = weight(3, weights, [experts, hidden, intermediate]);
        (
            Linear::new(x, input(4, BF16, &[experts, hidden])),
            Route::new(input(5, logits, &[tokens, experts]), top_k),
            Experts::new(x, input(6, I64, &slots), input(7, F32, &slots), gate_up, down)
                .input_format((weights == U8).then_some(InputFormat::Fp8)),
        )
    };
    let device = Device::cuda(0)?;
    let (linear, route, layer) = operations(1);
    linear.warm_up(&device)?;
    route.warm_up(&device)?;
    layer.warm_up(&device)?;
    let warm = kernels_loaded();
    assert!(warm > 0);

    // With the context current already, the mock has less to write down.
    let _current = expertway::internal::jit::Gpu::primary(0)?.enter()?;
    for tokens in 1..=16384 {
        let (linear, route, layer) = operations(tokens);
        linear.run(&device, output(5, logits, &[tokens, experts]), output(9, U8, &[linear.scratch_bytes(&device)?]))?;
        route.run(&device, output(6, I64, &[tokens, top_k]), output(7, F32, &[tokens, top_k]))?;
        layer.run(&device, output(8, BF16, &[tokens, hidden]), output(9, U8, &[layer.scratch_bytes(&device)?]))?;
    }
    assert_eq!(kernels_loaded(), warm);
    Ok(())
}

#[test]
fn no_token_count_loads_another_kernel() -> Result<()> {
    match role().as_deref() {
        Some("many experts") => return warm_up_and_sweep([2048, 768, 128, 8], BF16, BF16),
        Some("fp8") => return warm_up_and_sweep([2048, 768, 128, 8], F8E4M3, BF16),
        Some("one fp8 expert") => return warm_up_and_sweep([2048, 768, 1, 1], F8E4M3, BF16),
        Some("nvfp4 with fp8 inputs") => return warm_up_and_sweep([2048, 768, 128, 8], U8, BF16),
        Some(_) => return warm_up_and_sweep([2880, 1408, 6, 2], BF16, F32),
        None => {}
    }
    let machine = Machine::usual();
    for (shape, arch) in [
        ("many experts", "sm_90"),
        ("few experts", "sm_90"),
        ("many experts", "sm_80"),
        ("fp8", "sm_90"),
        ("fp8", "sm_89"),
        ("fp8", "sm_80"),
        ("one fp8 expert", "sm_90"),
        ("nvfp4 with fp8 inputs", "sm_90"),
    ] {
        machine.clear_trace();
        pass(machine.this_test(shape).env("EXPERTWAY_ARCH", arch));
    }
    Ok(())
}

//! The options for engines, and experts on grouped rows, against the plain layer.

use expertway::{Buffer, DType, Device, Experts, GroupedExperts, Lora, Tensor, TensorMut, Training};

use crate::Random;
use crate::array::Array;
use crate::experts::{Case, Layer};

const TOKENS: usize = 40;
const HIDDEN: usize = 72;
const EXPERTS: usize = 3;

fn run(call: Experts<'_>) -> Vec<f32> {
    let (mut out, mut scratch) =
        (vec![0.0; TOKENS * HIDDEN], Array::scratch(call.scratch_bytes(&Device::cpu()).unwrap()));
    call.run(&Device::cpu(), TensorMut::new(&mut out, &[TOKENS, HIDDEN]).unwrap(), scratch.tensor_mut()).unwrap();
    out
}

fn layer() -> Layer {
    Case::new(DType::F32, [TOKENS, HIDDEN, 24, EXPERTS, 1]).build()
}

#[test]
fn a_map_renames_experts_and_a_scale_multiplies_the_result() {
    let layer = layer();
    let global = Vec::from_iter(layer.ids.values().iter().map(|&id| 4 - id as i32));
    let (ids, map) = (Tensor::new(&global, &[TOKENS, 1]).unwrap(), Tensor::new(&[0, -1, 2, 1, 0], &[5]).unwrap());
    let call =
        Experts::new(layer.x.tensor(), ids, layer.topk_weights.tensor(), layer.gate_up.tensor(), layer.down.tensor());
    let want = Vec::from_iter(run(layer.call()).iter().map(|value| 4.0 * value));
    assert_eq!(run(call.expert_map(map).output_scale(4.0)), want);

    let (device, allocate) = (Device::cpu(), Buffer::host);
    let refusal = |call: Experts<'_>| call.forward(&Training::new(&device, &allocate)).unwrap_err().to_string();
    assert!(refusal(call.expert_map(map)).starts_with("`expert_map` is given, but training takes none"));
    assert!(refusal(call.output_scale(4.0)).starts_with("`output_scale` is 4, but must be 1 in training"));
}

#[test]
fn padded_rows_get_their_tokens_results_and_the_rest_is_left_alone() {
    let (layer, shape) = (layer(), [EXPERTS, TOKENS, HIDDEN]);
    let (x, weights, by_token) =
        (layer.x.values(), layer.topk_weights.values(), run(layer.call().batch_invariant(true)));
    let (mut rows, mut want) = (vec![f32::NAN; EXPERTS * TOKENS * HIDDEN], vec![7.0; EXPERTS * TOKENS * HIDDEN]);
    let (mut row_weights, mut counts) = (vec![f32::NAN; EXPERTS * TOKENS], [0; EXPERTS]);
    for (token, id) in layer.ids.values().into_iter().enumerate().filter(|&(_, id)| (0.0..EXPERTS as f64).contains(&id))
    {
        let row = id as usize * TOKENS + counts[id as usize] as usize;
        counts[id as usize] += 1;
        row_weights[row] = weights[token] as f32;
        for i in 0..HIDDEN {
            (rows[row * HIDDEN + i], want[row * HIDDEN + i]) =
                (x[token * HIDDEN + i] as f32, by_token[token * HIDDEN + i]);
        }
    }
    assert!(counts.iter().all(|&count: &i32| count > 0));
    let (rows, counts) = (Tensor::new(&rows, &shape).unwrap(), Tensor::new(&counts, &[EXPERTS]).unwrap());
    let call = GroupedExperts::new(rows, counts, layer.gate_up.tensor(), layer.down.tensor())
        .row_weights(Tensor::new(&row_weights, &shape[..2]).unwrap())
        .batch_invariant(true);
    let (mut out, mut scratch) =
        (vec![7.0f32; want.len()], Array::scratch(call.scratch_bytes(&Device::cpu()).unwrap()));
    call.run(&Device::cpu(), TensorMut::new(&mut out, &shape).unwrap(), scratch.tensor_mut()).unwrap();
    assert_eq!(out, want);
}

#[test]
fn lora_acts_as_the_merged_weight_and_only_in_a_pass() {
    let (layer, device, allocate) = (layer(), Device::cpu(), Buffer::host);
    let (inputs, mut random) = (layer.down.tensor().shape()[2], Random(5));
    let [a, b] = [[EXPERTS, 1, inputs], [EXPERTS, HIDDEN, 1]]
        .map(|shape| Array::dense(DType::F32, &shape).filled(|| random.within(0.5)));
    let mut merged = Array::dense(DType::F32, &[EXPERTS, HIDDEN, inputs]);
    for at in 0..merged.len() {
        let term = b.get(at / inputs) * a.get(at / (HIDDEN * inputs) * inputs + at % inputs);
        merged.set(at, layer.down.get(at) + 2.0 * term);
    }
    let with = |down| {
        Experts::new(layer.x.tensor(), layer.ids.tensor(), layer.topk_weights.tensor(), layer.gate_up.tensor(), down)
    };
    let call = with(layer.down.tensor()).lora(None, Some(Lora { a: a.tensor(), b: b.tensor(), scale: 2.0 }));
    let (got, want) = (call.forward(&Training::new(&device, &allocate)).unwrap(), run(with(merged.tensor())));
    let largest = want.iter().fold(0.0, |most, value| value.abs().max(most));
    assert!(got.as_slice::<f32>().unwrap().iter().zip(&want).all(|(got, want)| (got - want).abs() <= 1e-5 * largest));

    let (mut out, mut scratch) = (Array::dense(DType::F32, &[TOKENS, HIDDEN]), Array::scratch(1 << 20));
    let refusal = call.run(&device, out.tensor_mut(), scratch.tensor_mut()).unwrap_err().to_string();
    assert!(refusal.starts_with("`lora` is given, but only `forward` applies it"), "{refusal}");
}

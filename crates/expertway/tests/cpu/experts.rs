//! The layer against the float64 reference.

use expertway::internal::{cpu_isa, reference, set_cpu_threads};
use expertway::{Activation, DType, Device, Experts, Weight};
use proptest::prelude::*;

use crate::array::Array;
use crate::low_bit::Stack;
use crate::packed::{Format, any_format};
use crate::{FLOATS, Random, any_float, any_index, for_all};

const UNGATED: &[&str] = &["relu2", "silu", "gelu"];
const KINDS: &[&str] =
    &["swiglu", "swiglu_post_clamp", "swiglu_oai", "geglu", "geglu_tanh", "relu2", "situ", "sreglu", "silu", "gelu"];

#[derive(Clone, Copy, Debug)]
pub struct Case {
    dtype: DType,
    /// Tokens, hidden, intermediate, experts and top-k.
    sizes: [usize; 5],
    kind: &'static str,
    limit: Option<f32>,
    interleaved: bool,
    transposed: [bool; 2],
    biases: [Option<DType>; 2],
    ids_dtype: DType,
    topk_weights_dtype: DType,
    gap: usize,
}

pub struct Layer {
    case: Case,
    pub x: Array,
    pub ids: Array,
    pub topk_weights: Array,
    pub gate_up: Array,
    pub down: Array,
    biases: [Option<Array>; 2],
}

impl Case {
    pub fn new(dtype: DType, sizes: [usize; 5]) -> Self {
        let (ids_dtype, topk_weights_dtype, transposed, biases) = (DType::I64, DType::F32, [false; 2], [None; 2]);
        let (kind, limit, interleaved, gap) = ("swiglu", None, false, 0);
        Self { dtype, sizes, kind, limit, interleaved, transposed, biases, ids_dtype, topk_weights_dtype, gap }
    }

    /// Its ids run from -1 to the number of experts, and repeat.
    pub fn build(self) -> Layer {
        let Self { dtype, sizes: [tokens, hidden, intermediate, experts, top_k], gap, .. } = self;
        let projected = if UNGATED.contains(&self.kind) { intermediate } else { 2 * intermediate };
        let mut random = Random(tokens as u64);
        let ids = Array::dense(self.ids_dtype, &[tokens, top_k]).filled(|| random.whole(-1, experts as i64));
        let topk_weights = Array::dense(self.topk_weights_dtype, &[tokens, top_k]).filled(|| 0.1 + random.unit());
        let mut array = |dtype, shape: &[usize], transposed, bound| {
            Array::stale(dtype, shape, transposed, gap).filled(|| random.within(bound))
        };
        let bound = |inputs: usize| (3.0 / inputs as f64).sqrt();
        Layer {
            x: array(dtype, &[tokens, hidden], false, 2.0),
            gate_up: array(dtype, &[experts, projected, hidden], self.transposed[0], bound(hidden)),
            down: array(dtype, &[experts, hidden, intermediate], self.transposed[1], bound(intermediate)),
            biases: [(self.biases[0], projected), (self.biases[1], hidden)]
                .map(|(dtype, width)| dtype.map(|dtype| array(dtype, &[experts, width], false, 1.0))),
            case: self,
            ids,
            topk_weights,
        }
    }
}

impl Layer {
    pub fn call(&self) -> Experts<'_> {
        self.call_with(self.gate_up.tensor().into(), self.down.tensor().into())
    }

    fn call_with<'a>(&'a self, gate_up: Weight<'a>, down: Weight<'a>) -> Experts<'a> {
        let Self { case, x, ids, topk_weights, biases, .. } = self;
        let mut activation = Activation::new(case.kind).unwrap();
        if let Some(limit) = case.limit.filter(|_| !UNGATED.contains(&case.kind)) {
            activation = activation.limit(limit).unwrap();
        }
        Experts::new(x.tensor(), ids.tensor(), topk_weights.tensor(), gate_up, down)
            .activation(activation)
            .interleaved(case.interleaved && !UNGATED.contains(&case.kind))
            .gate_up_bias(biases[0].as_ref().map(Array::tensor))
            .down_bias(biases[1].as_ref().map(Array::tensor))
    }

    pub fn scratch_bytes(&self) -> usize {
        self.call().scratch_bytes(&Device::cpu()).unwrap()
    }

    fn run_with(&self, mut scratch: Array) -> Array {
        let mut out = Array::stale(self.case.dtype, &self.case.sizes[..2], false, self.case.gap);
        self.call().run(&Device::cpu(), out.tensor_mut(), scratch.tensor_mut()).unwrap();
        out
    }

    pub fn run(&self) -> Array {
        self.run_with(Array::scratch(self.scratch_bytes()))
    }

    fn error(&self, got: &[f64], tokens: Option<&[usize]>) -> f64 {
        reference::worst_error(got, &reference::experts(&self.call(), tokens).unwrap(), self.case.sizes[1])
    }

    pub fn check(&self) {
        let error = self.error(&self.run().values(), None);
        assert!(error <= reference::tolerance(self.case.dtype), "the error is {error} for {:?}", self.case);
    }
}

#[test]
fn any_shape_layout_and_activation_matches_float64() {
    let sizes = (prop_oneof![0..6usize, 0..50usize], 1..14usize, 1..14usize, 1..7usize, 1..5usize);
    let activation = (prop::sample::select(KINDS), prop::option::of(0.5..2.0f32), any::<bool>());
    let layout = (any::<[bool; 2]>(), prop::array::uniform2(prop::option::of(any_float())), 0..4usize);
    let cases = ((any_float(), any_index(), any_float()), sizes, activation, layout).prop_map(
        |(
            (dtype, ids_dtype, topk_weights_dtype),
            (t, h, i, e, k),
            (kind, limit, interleaved),
            (transposed, biases, gap),
        )| {
            let sizes = [t, 8 * h, 8 * i, e, k];
            Case { dtype, sizes, kind, limit, interleaved, transposed, biases, ids_dtype, topk_weights_dtype, gap }
        },
    );
    for_all(300, cases, |case| case.build().check());
}

/// Gives the layer low-bit weights, whose values replace its own, and returns the bytes of the result.
fn check_low_bit(case: Case, formats: [Format; 2]) -> Vec<u8> {
    let (mut layer, [tokens, hidden, intermediate, experts, _]) = (case.build(), case.sizes);
    let shapes = [[layer.gate_up.len() / experts / hidden, hidden], [hidden, intermediate]];
    let [gate_up, down] = [0, 1].map(|index| {
        let bound = 0.3 / (shapes[index][1] as f64).sqrt();
        Stack::new(formats[index], experts, shapes[index], |random| (bound * (0.5 + random.unit())) as f32)
    });
    let (call, mut out) =
        (layer.call_with(gate_up.weight(), down.weight()), Array::dense(case.dtype, &[tokens, hidden]));
    call.run(&Device::cpu(), out.tensor_mut(), Array::scratch(layer.scratch_bytes()).tensor_mut()).unwrap();
    let want = reference::experts(&call, None).unwrap();
    let mut error = reference::worst_error(&out.values(), &want, hidden);
    // With many BF16 rows, these instruction sets round each weight to BF16, as a GPU does. With few they do not.
    if case.dtype == DType::BF16 && matches!(cpu_isa(), "amx" | "avx512") {
        [layer.gate_up, layer.down] = [(&gate_up, shapes[0]), (&down, shapes[1])].map(|(stack, [outputs, inputs])| {
            let mut values = stack.decoded().values().into_iter();
            Array::dense(DType::BF16, &[experts, outputs, inputs]).filled(|| values.next().unwrap())
        });
        error = error.min(layer.error(&out.values(), None));
    }
    assert!(error <= reference::tolerance(case.dtype), "the error is {error} for {case:?} {formats:?}");
    if case.dtype == DType::F32 {
        (layer.gate_up, layer.down) = (gate_up.decoded(), down.decoded());
        assert!(reference::experts(&layer.call(), None).unwrap() == want, "the reference is wrong for {formats:?}");
    }
    out.bytes().to_vec()
}

#[test]
fn low_bit_weights_match_float64() {
    let sizes = (prop_oneof![0..6usize, 0..40usize], 3..20usize, 3..14usize, 1..5usize, 1..4usize);
    let options = (prop::sample::select(KINDS), any::<bool>(), prop::option::of(any_float()));
    let cases = (any_float(), sizes, options, [any_format(), any_format()]);
    for_all(60, cases, |(dtype, (t, h, i, e, k), (kind, interleaved, bias), formats)| {
        let case = Case { kind, interleaved, biases: [bias; 2], ..Case::new(dtype, [t, 8 * h, 8 * i, e, k]) };
        check_low_bit(case, formats);
    });
}

#[test]
fn low_bit_results_do_not_depend_on_threads() {
    let formats = [1, 3].map(|kind| Format::new(crate::packed::KINDS[kind], DType::F16));
    let [one, many] = [1, 7].map(|threads| {
        set_cpu_threads(threads);
        check_low_bit(Case::new(DType::F16, [12, 136, 104, 2, 4]), formats)
    });
    set_cpu_threads(0);
    assert!(one == many);
}

#[test]
fn the_reference_applies_fp8_scales() {
    let (mut layer, mut random) = (Case::new(DType::F32, [3, 144, 80, 2, 2]).build(), Random(2));
    let parts = [[2, 160, 144], [2, 144, 80]].map(|[experts, outputs, inputs]: [usize; 3]| {
        let data = Array::dense(DType::F8E4M3, &[experts, outputs, inputs])
            .filled(|| random.whole(0, 0x37) + 128.0 * random.whole(0, 1));
        (
            data,
            Array::dense(DType::F32, &[experts, outputs.div_ceil(128), inputs.div_ceil(128)]).filled(|| random.unit()),
        )
    });
    layer.ids.set(0, 1.0);
    let [gate_up, down] = parts.each_ref().map(|(data, scales)| Weight::fp8(data.tensor(), scales.tensor()));
    let (call, mut out) = (layer.call_with(gate_up, down), Array::dense(DType::F32, &[3, 144]));
    call.run(&Device::cpu(), out.tensor_mut(), Array::scratch(layer.scratch_bytes()).tensor_mut()).unwrap();
    let error = reference::worst_error(&out.values(), &reference::experts(&call, None).unwrap(), 144);
    assert!(error <= reference::tolerance(DType::F32), "{error}");
}

#[test]
fn large_sizes_match_float64() {
    let wide = [[3, 2880, 40, 2, 2], [30, 2688, 24, 2, 2], [2, 24, 9000, 3, 8], [40, 16, 1320, 3, 3]];
    let crowded = [[300, 32, 24, 2, 4], [20, 16, 8, 512, 10], [9, 16, 8, 2048, 32]];
    for sizes in wide.into_iter().chain(crowded) {
        for dtype in [DType::BF16, DType::F32] {
            let case = Case::new(dtype, sizes);
            case.build().check();
            Case { interleaved: true, transposed: [true; 2], biases: [Some(dtype); 2], ..case }.build().check();
        }
    }
}

#[test]
fn clamps_hold_on_large_inputs() {
    for &kind in KINDS {
        for limit in [None, Some(7.0)] {
            let mut layer = Case { kind, limit, ..Case::new(DType::BF16, [20, 64, 64, 2, 2]) }.build();
            let mut random = Random(5);
            layer.x = layer.x.filled(|| 50f64.copysign(random.within(1.0)));
            layer.check();
        }
    }
}

#[test]
fn a_nan_token_affects_only_itself() {
    for (kind, dtype, tokens) in
        KINDS.iter().flat_map(|&kind| FLOATS.map(|dtype| [3, 60].map(|t| (kind, dtype, t)))).flatten()
    {
        let mut layer = Case { kind, limit: Some(1.0), ..Case::new(dtype, [tokens, 40, 24, 2, 2]) }.build();
        layer.ids.set(2, 0.0);
        let clean = layer.run().values();
        layer.x.set(40 + 7, f64::NAN);
        for (index, (got, clean)) in layer.run().values().into_iter().zip(clean).enumerate() {
            assert!(if index / 40 == 1 { got.is_nan() } else { got == clean }, "{index} of {:?}", layer.case);
        }
    }
}

#[test]
fn unused_slots_are_ignored_and_repeated_ids_all_count() {
    let mut layer = Case::new(DType::F32, [3, 16, 16, 4, 4]).build();
    let ids = [-1, 4, i64::MIN, -1 << 32, 2, 2, 2, 2, 1, -1, 3, -2];
    for (slot, id) in ids.into_iter().enumerate() {
        layer.ids.set(slot, id as f64);
        layer.topk_weights.set(slot, if (0..4).contains(&id) { 0.5 } else { f64::NAN });
    }
    layer.check();
    assert_eq!(layer.run().values()[..16], [0.0; 16]);
}

#[test]
fn bits_depend_on_neither_threads_nor_scratch() {
    for (tokens, transposed) in [(2, false), (2, true), (70, false), (70, true)] {
        let layer = Case { transposed: [transposed; 2], ..Case::new(DType::F32, [tokens, 328, 296, 3, 4]) }.build();
        let want = layer.run_with(Array::sparse(DType::U8, &[layer.scratch_bytes()], &[1]));
        for threads in [1, 2, 3, 7, 16, 0] {
            set_cpu_threads(threads);
            assert!(layer.run().bytes() == want.bytes(), "{threads} threads, {:?}", layer.case);
        }
    }
}

#[test]
fn scratch_is_two_rows_and_two_indices_a_slot() {
    let [tokens, hidden, intermediate, _, top_k] = [1000, 64, 24, 2, 8];
    let layer = Case::new(DType::BF16, [tokens, hidden, intermediate, 2, top_k]).build();
    assert!(layer.scratch_bytes() <= tokens * top_k * (2 * (hidden + intermediate) + 8) + 512);
}

#[test]
fn the_measure_fails_a_dropped_slot_a_dropped_tile_and_a_nan() {
    let case = Case::new(DType::BF16, [4, 1024, 64, 8, 8]);
    let (whole, mut fewer_slots, mut fewer_inputs) = (case.build(), case.build(), case.build());
    let used = (0..32).find(|&slot| (0.0..8.0).contains(&whole.ids.get(slot))).unwrap();
    fewer_slots.ids.set(used, -1.0);
    (0..16).for_each(|input| fewer_inputs.x.set(input, 0.0));
    let mut with_nan = whole.run().values();
    with_nan[5] = f64::NAN;
    whole.check();
    for wrong in [fewer_slots.run().values(), fewer_inputs.run().values(), with_nan, vec![]] {
        assert!(whole.error(&wrong, None) > reference::tolerance(DType::BF16));
    }
}

#[test]
#[ignore = "takes 6 GiB of memory"]
fn more_than_two_to_the_31_results_are_right() {
    let (tokens, hidden) = (37_460, 7168);
    let mut layer = Case::new(DType::BF16, [1, hidden, 8, 2, 8]).build();
    let mut random = Random(3);
    layer.case.sizes[0] = tokens;
    layer.ids = Array::dense(DType::I32, &[tokens, 8]).filled(|| random.whole(0, 1));
    layer.topk_weights = Array::dense(DType::F32, &[tokens, 8]).filled(|| random.unit());
    layer.x = Array::sparse(DType::BF16, &[tokens, hidden], &[hidden, 1]);
    let sampled = [0, tokens / 2, tokens - 1];
    let elements = || sampled.into_iter().flat_map(|token| token * hidden..(token + 1) * hidden);
    elements().for_each(|index| layer.x.set(index, random.within(2.0)));
    let out = layer.run();
    let got: Vec<f64> = elements().map(|index| out.get(index)).collect();
    assert!(layer.error(&got, Some(&sampled)) <= reference::tolerance(DType::BF16));
}

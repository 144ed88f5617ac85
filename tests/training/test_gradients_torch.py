"""Gradients among PyTorch's tools for training: hooks, autocast, checkpointing, the compiler and CUDA graphs."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import expertway as ew
from expertway import functional, te
from support.problems import BF16, F32, HALVES, Data, assert_same_step, differentiate
from support.reference import assert_same_bits
from support.steps import allocations

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def block(x, router, gate_up, down, gate_up_bias, down_bias, last, recipe=None):
    """Every operation. No tensor has more than two readers, so the order of its gradient's sum changes no bit."""
    ids, topk_weights = ew.route(functional.float32_linear(x, router, None), 2)
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    y = ew.experts(x, ids, topk_weights, gate_up, down, activation="geglu", recipe=recipe, **biases)
    return ew.grouped_linear(y, last, ids.new_full((2,), x.shape[0] // 2))


def block_arguments(device, T, dtype=BF16, seed=0):
    data = Data(device, dtype, seed)
    layer = data.layer(T, 48, 32, transposed=True, biases=True)
    del layer["ids"], layer["topk_weights"]
    return layer | {"router": data.weights(6, 48), "last": data.weights(2, 20, 48)}, data.normal(T, 20)


def saved_by(operation, arguments, names):
    """What a forward pass keeps, other than the weights and biases."""
    arguments, saved = arguments | {name: arguments[name].detach().requires_grad_() for name in names}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: None):
        y = operation(**arguments)
    held = [each for value in vars(y.grad_fn).values() for each in (value if isinstance(value, tuple) else [value])]
    assert not any(map(torch.is_tensor, held))
    weights = {arguments[name].data_ptr() for name in arguments if name.startswith(("gate_up", "down", "w"))}
    return [tensor for tensor in saved if tensor.data_ptr() not in weights]


@pytest.mark.parametrize("scaling", [None, "block"])
def test_what_is_kept_is_bounded(device, scaling):
    T, H, I, E, k = 50, 144, 80, 6, 3
    layer = Data(device).layer(T, H, I, E, k, biases=True, recipe=scaling and ew.Recipe(scaling))
    every = ["x", "topk_weights", "gate_up", "down", "gate_up_bias", "down_bias"]
    for names, elements in ((every, T * H + 2 * T * k * I), (every[:2], 2 * T * k * I)):
        sizes = [(each.dtype, each.untyped_storage().nbytes()) for each in saved_by(ew.experts, layer, names)]
        assert sum(size for dtype, size in sizes if dtype == BF16) == 2 * elements
        assert sum(size for dtype, size in sizes if dtype != BF16) <= 20 * T * k + 4 * E


def test_a_frozen_linear_keeps_nothing(device):
    arguments = {"x": Data(device).normal(9, 16), "w": Data(device).weights(8, 16)}
    assert not saved_by(ew.linear, arguments, ["x"])
    assert len(saved_by(ew.linear, arguments, ["w"])) == 1


def test_frozen_weights_get_no_weight_gradient(device):
    arguments, grad = block_arguments(device, 9)
    for trained in ([], ["gate_up"], ["down"], ["last"]):
        with allocations() as made:
            differentiate(block, arguments, grad, ["x", *trained])
        shapes = [sorted(each.shape) for each in made]
        assert [name for name in ("gate_up", "down", "last") if sorted(arguments[name].shape) in shapes] == trained


def test_saved_tensors_may_be_moved_away(device):
    arguments, grad = block_arguments(device, 40)
    with torch.autograd.graph.save_on_cpu():
        got = differentiate(block, arguments, grad)
    assert_same_step(got, differentiate(block, arguments, grad))


def test_a_weight_that_changes_before_backward_is_noticed():
    layer = Data("cpu").layer()
    y = ew.experts(**layer | {"x": layer["x"].requires_grad_()})
    layer["down"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("recipe", [None, ew.Recipe()], ids=["plain", "fp8"])
def test_a_result_may_be_changed_in_place(recipe):
    layer = Data("cpu").layer(9, 32, 32)
    x, w = layer["x"].requires_grad_(), layer["down"]
    for operation in (
        lambda: ew.experts(**layer, recipe=recipe),
        lambda: ew.linear(x.view(3, 3, 32), w[0], recipe=recipe),
        lambda: ew.grouped_linear(x, w, torch.tensor([1, 2, 0, 3, 2, 1]), recipe=recipe),
        lambda: te.moe_permute(x, layer["ids"], map_type="index")[0],
        lambda: te.moe_unpermute(*te.moe_permute(x, layer["ids"], map_type="index"), map_type="index"),
        lambda: te.moe_unpermute(*te.moe_permute(x[:1, :13], layer["ids"][:1] >= 0)),
    ):
        got, want = (torch.autograd.grad(relu(operation()).sum(), x)[0] for relu in (torch.relu_, torch.relu))
        assert_same_bits(got, want)


def test_a_second_gradient_is_refused():
    x, w = Data("cpu").normal(4, 8).requires_grad_(), Data("cpu").weights(2, 8, 8)
    for name, result in {
        "route": ew.route(x, 2)[1],
        "linear": ew.linear(x, w[0]),
        "grouped_linear": ew.grouped_linear(x, w, torch.tensor([1, 3])),
        "experts": ew.experts(x, torch.zeros(4, 1, dtype=torch.int64), x[:, :1], w, w, activation="relu2"),
        "te.moe_permute": te.moe_permute(x, x > 0)[0],
        "te.moe_unpermute": te.moe_unpermute(*te.moe_permute(x.detach(), x > 0), x),
    }.items():
        with pytest.raises(ew.Error, match=f"expertway.{name} has no second gradient"):
            torch.autograd.grad(result.sum(), x, create_graph=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast(device, dtype):
    arguments, grad = block_arguments(device, 40, F32)
    cast = arguments | {name: value.to(dtype) for name, value in arguments.items() if "bias" not in name}
    want_y, want = differentiate(block, cast, grad.to(dtype))
    autocast = torch.autocast(device, dtype)
    # `x` has the type already, or its two gradients would be added in float32.
    got = differentiate(autocast(block), arguments | {"x": cast["x"]}, grad.to(dtype))
    assert_same_step(got, (want_y, {name: each if name == "x" else each.float() for name, each in want.items()}))
    with autocast:
        assert_same_bits(block(**arguments), want_y)
        assert_same_step(differentiate(block, cast, grad.to(dtype)), (want_y, want))
        assert ew.route(arguments["x"], 2)[1].dtype == F32
        assert ew.linear(arguments["x"], ew.quantize(arguments["router"], "fp8")).dtype == dtype


@pytest.mark.cuda
def test_autocast_for_another_device_changes_nothing():
    arguments, _ = block_arguments("cpu", 9, F32)
    with torch.autocast("cuda"):
        assert block(**arguments).dtype == F32


def checkpointed(operation, reentrant):
    def run(**arguments):
        return checkpoint(
            lambda *values: operation(**dict(zip(arguments, values, strict=True))),
            *arguments.values(),
            use_reentrant=reentrant,
        )

    return run


def step(operation, arguments, grad):
    """`differentiate` by way of `backward`, which reentrant checkpointing needs."""
    leaves = {name: value.detach().requires_grad_() for name, value in arguments.items()}
    y = operation(**leaves)
    y.backward(grad)
    return y.detach(), {name: leaf.grad for name, leaf in leaves.items()}


def twins(scaling):
    """Two blocks with equal recipes of their own."""
    return [functools.partial(block, recipe=scaling and ew.Recipe(scaling)) for _ in range(2)]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("scaling", [None, "delayed"])
def test_activation_checkpointing(device, reentrant, scaling):
    plain, other = twins(scaling)
    for seed in range(3):
        inputs = block_arguments(device, 40, seed=seed)
        assert_same_step(step(checkpointed(other, reentrant), *inputs), step(plain, *inputs))


def compiled(operation, device):
    backend = "aot_eager" if device == "cpu" else "inductor"
    return torch.compile(operation, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize("scaling", [None, "delayed"])
def test_one_compiled_graph_trains_on_every_token_count(device, scaling):
    plain, other = twins(scaling)
    other = compiled(other, device)
    for T in (5, 40, 300):
        inputs = block_arguments(device, T, seed=T)
        with torch.compiler.set_stance("default" if T == 5 else "fail_on_recompile"):
            got = step(other, *inputs)
        assert_same_step(got, step(plain, *inputs))


def test_autocast_and_checkpointing_inside_the_compiler(device):
    def run(*values):
        with torch.autocast(device, BF16):
            return checkpoint(functools.partial(block, recipe=recipe), *values, use_reentrant=False)

    def by_name(run):
        return lambda x, router, gate_up, down, gate_up_bias, down_bias, last: run(
            x, router, gate_up, down, gate_up_bias, down_bias, last
        )

    recipe, (arguments, grad) = ew.Recipe("block"), block_arguments(device, 40, F32)
    inputs = arguments | {"x": arguments["x"].to(BF16)}, grad.to(BF16)
    (got_y, got), (want_y, want) = step(by_name(compiled(run, device)), *inputs), step(by_name(run), *inputs)
    assert_same_step((got_y, got), (want_y, want))


def test_quantized_weights_inside_the_compiler(device):
    arguments, grad = block_arguments(device, 40)
    arguments |= {name: ew.quantize(arguments[name], "fp8") for name in ("gate_up", "down", "last")}
    other = compiled(block, device)
    assert_same_bits(other(**arguments), block(**arguments))
    assert_same_step(differentiate(other, arguments, grad), differentiate(block, arguments, grad))


def test_meta_tensors_have_gradients_of_the_same_layout():
    arguments, grad = block_arguments("cpu", 9)
    real = differentiate(block, arguments, grad)[1]
    metas = differentiate(block, {name: value.to("meta") for name, value in arguments.items()}, grad.to("meta"))[1]
    for name, meta in metas.items():
        assert (meta.shape, meta.stride(), meta.dtype) == (real[name].shape, real[name].stride(), real[name].dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("scaling", [None, "block", "current", "delayed"])
def test_a_cuda_graph_holds_forward_and_backward(scaling):
    plain, other = twins(scaling)
    arguments, grad = block_arguments("cuda", 40)
    assert_same_step(differentiate(other, arguments, grad), differentiate(plain, arguments, grad))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = differentiate(other, arguments, grad)
    for seed in (1, 2):
        fresh, fresh_grad = block_arguments("cuda", 40, seed=seed)
        for name, value in fresh.items():
            arguments[name].copy_(value)
        grad.copy_(fresh_grad)
        graph.replay()
        assert_same_step(got, differentiate(plain, fresh, fresh_grad))

"""PEFT's LoRA on Expertway against the same program in stock transformers.

Whole models are compared in float32, where no rounding turns a near tie in a router.
"""

import copy
import functools
import json

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import expertway as ew
from support.packed_checkpoints import awq, compressed, gptq
from support.peft_models import STACKS, adapted, assert_same_step, config, from_pretrained, peft, step, twins
from support.problems import BF16, F32, Data
from support.reference import assert_matches, assert_same_bits
from support.transformers_checkpoints import TOKENS, eager, logits, transformers, write_model

INT4 = {"quantize": "int4", "group_size": 32}
ALL_LINEAR = {"target_modules": "all-linear", "target_parameters": None}


def assert_same_logits(ours, stock):
    assert_matches(logits(ours), logits(stock).double())


@pytest.mark.parametrize(
    ("name", "options", "lora"),
    [
        ("qwen3_moe", {}, {}),
        ("gpt_oss", {}, {}),
        ("llama4_text", {}, {}),
        ("llama4_text", INT4, {}),
        ("gpt_oss", {"quantize": "mxfp4"}, {"target_parameters": [*STACKS, "experts.down_proj_bias"]}),
        ("nemotron_h", {"quantize": "nvfp4"}, {}),
        ("mixtral", {"quantize": "fp8"}, {"r": 1, "target_parameters": ["experts.down_proj"]}),
        ("granitemoe", {"quantize": "fp6"}, {"target_parameters": ["1.block_sparse_moe.experts.gate_up_proj"]}),
        ("granitemoe", {"quantize": "int8"}, {"rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate_up_proj": 1}}),
        ("qwen3_moe", {"quantize": "mxfp8"}, {"use_rslora": True, "modules_to_save": ["norm"]}),
        ("qwen2_moe", {"settings": awq()}, ALL_LINEAR),
        (
            "qwen3_moe",
            {"settings": gptq(desc_act=True)},
            {"target_modules": r".*1\..*_proj", "target_parameters": None},
        ),
        ("mixtral", {"settings": compressed()}, {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
        ("granitemoe", {"settings": gptq()}, {"target_modules": "all-linear"}),
    ],
)
def test_an_adapter_has_stocks_files_logits_and_gradients(tmp_path, name, options, lora):
    ours, stock = (adapted(model, **lora) for model in twins(tmp_path, name, **options))
    assert_same_step(ours, stock)
    assert ours.get_nb_trainable_parameters() == stock.get_nb_trainable_parameters()

    files = []
    for model, folder in ((ours, tmp_path / "ours"), (stock, tmp_path / "stock")):
        model.save_pretrained(folder)
        settings = json.loads((folder / "adapter_config.json").read_text())
        settings = {key: sorted(value) if isinstance(value, list) else value for key, value in settings.items()}
        files.append((settings | {"base_model_name_or_path": ""}, load_file(folder / "adapter_model.safetensors")))
    assert files[0][0] == files[1][0]
    torch.testing.assert_close(files[0][1], files[1][1], rtol=0, atol=0)


def with_peft(model, folder):
    return peft.PeftModel.from_pretrained(model, folder)


def with_peft_from_meta(model, folder):
    return peft.PeftModel.from_pretrained(model, folder, low_cpu_mem_usage=True)


def with_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


@pytest.mark.parametrize("load", [with_peft, with_peft_from_meta, with_transformers])
def test_stocks_adapter_loads_on_a_quantised_checkpoint(tmp_path, load):
    ours, stock = twins(tmp_path, "qwen3_moe", gptq())
    stock = adapted(stock, **ALL_LINEAR)
    stock.save_pretrained(tmp_path / "adapter")
    assert_same_logits(load(ours, tmp_path / "adapter"), stock)


def test_transformers_adds_disables_and_saves_an_adapter(tmp_path):
    ours, stock = twins(tmp_path, "qwen3_moe", gptq())
    before = logits(ours)
    ours.add_adapter(config(**ALL_LINEAR))
    ours.save_pretrained(tmp_path / "adapter")
    assert_same_logits(ours, with_peft(stock, tmp_path / "adapter"))
    assert not torch.allclose(logits(ours), before, atol=0.1)
    ours.disable_adapters()
    assert_same_bits(logits(ours), before)


@pytest.mark.parametrize(
    ("name", "options"), [("gpt_oss", {}), ("llama4_text", INT4), ("mixtral", {"settings": gptq()})]
)
def test_several_adapters_are_switched_summed_and_removed(tmp_path, name, options):
    models = twins(tmp_path, name, **options)
    before = logits(models[0])
    ours, stock = (adapted(model, target_modules=["q_proj"]) for model in models)
    for model in (ours, stock):
        torch.manual_seed(2)
        model.add_adapter("second", config(r=3, lora_alpha=1))
        model.add_adapter("attention", config(target_modules=["q_proj"], target_parameters=None))
    for active in (["second"], ["default", "attention", "second"]):
        for model in (ours, stock):
            model.base_model.set_adapter(active)
        assert_same_step(ours, stock)
    for model in (ours, stock):
        model.set_adapter("attention")
        model.delete_adapter("second")
    assert_same_logits(ours, stock)
    ours.set_adapter("default")
    with ours.disable_adapter():
        assert_same_bits(logits(ours), before)
    assert_same_bits(logits(ours.unload()), before)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_an_adapter_merges_into_plain_experts_and_out_again(tmp_path, name):
    ours, stock = twins(tmp_path, name)
    before, ours, stock = logits(stock).double(), adapted(ours), adapted(stock)
    ours.merge_adapter()
    assert_same_logits(ours, stock)
    with ours.disable_adapter():
        assert_matches(logits(ours), before)
    assert_same_logits(ours, stock)
    assert_same_logits(ours.merge_and_unload(), stock)


@pytest.mark.parametrize(("name", "options"), [("qwen3_moe", {"settings": gptq()}), ("gpt_oss", {"quantize": "mxfp4"})])
def test_a_quantised_model_merges_once_it_is_decoded(tmp_path, name, options):
    ours, stock = (adapted(model, target_modules=["q_proj"]) for model in twins(tmp_path, name, **options))
    before = logits(ours)
    for merge in (ours.merge_adapter, ours.merge_and_unload, ours.model.model.layers[0].mlp.experts.merge):
        with pytest.raises(ew.Error, match=r"cannot be merged .* model\.dequantize\(\)"):
            merge()
    assert not any(getattr(module, "merged_adapters", None) for module in ours.modules())
    assert_same_bits(logits(ours), before)

    ours.dequantize()
    assert_same_step(ours, stock)
    merged = ours.merge_and_unload()
    merged.set_experts_implementation("eager")
    assert_same_logits(merged, stock)
    merged.save_pretrained(tmp_path / "merged")
    assert "expertway" not in (tmp_path / "merged/config.json").read_text()
    assert_same_logits(eager(tmp_path / "merged"), stock)


def test_a_decoded_model_is_stocks_own(tmp_path):
    ours, stock = twins(tmp_path, "qwen3_moe", gptq(), input_format="fp8")
    assert ours.dequantize() is ours
    assert [type(module) for module in ours.modules()] == [type(module) for module in stock.modules()]
    got, want = step(ours), step(stock)
    assert list(got) == list(want)
    for key, value in got.items():
        assert_matches(value, want[key].double())
    with pytest.raises(ValueError, match="first quantize"):
        ours.dequantize()


def test_the_implementation_can_change_under_an_adapter(tmp_path):
    ours, stock = (adapted(eager(write_model(tmp_path, "llama4_text"))) for _ in range(2))
    for implementation in ("expertway", "eager"):
        ours.set_experts_implementation(implementation)
        assert_same_step(ours, stock)


class Shapes(TorchDispatchMode):
    """Those of the tensors that operations make, leaving out views."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        result = operation(*args, **options or {})
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and not operation.is_view]
        self.seen |= {tuple(sorted(tensor.shape)) for tensor in tensors}
        return result


@pytest.mark.parametrize("options", [{}, INT4, {"quantize": "fp8"}], ids=str)
def test_no_tensor_of_a_weights_shape_is_made(tmp_path, device, options):
    weights, found = {(4, 64, 192), (4, 64, 96)}, []
    for model in twins(tmp_path, "qwen3_moe", dtype=BF16, **options):
        model = adapted(model.to(device))
        model.add_adapter("second", config())
        model.base_model.set_adapter(["default", "second"])
        with Shapes() as shapes:
            step(model)
        found.append(shapes.seen & weights)
    assert found == [set(), weights]


@pytest.mark.parametrize("options", [{}, INT4, {"quantize": "mxfp4"}, {"quantize": "nvfp4"}], ids=str)
def test_float32_adapters_on_16_bit_experts_match_float64(tmp_path, device, options):
    models = twins(tmp_path, "qwen3_moe", dtype=BF16, **options)
    ours, stock = (adapted(model).model.model.layers[0].mlp.experts for model in models)
    data = Data(device)
    x, ids, topk_weights = data.tokens(data.ids(65, 4, 2), 64).values()
    gradient = data.normal(65, 64)
    y = ours.to(device)(x, ids, topk_weights)
    y.backward(gradient)
    want = stock.double()(x.cpu().double(), ids.cpu().long(), topk_weights.cpu().double())
    want.backward(gradient.cpu().double())
    assert_matches(y, want.detach())
    adapters = {key: parameter for key, parameter in ours.named_parameters() if parameter.requires_grad}
    assert len(adapters) == 4
    for key, parameter in adapters.items():
        assert parameter.grad.dtype == F32
        assert_matches(parameter.grad.flatten().to(BF16), stock.get_parameter(key).grad.flatten())


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])


@pytest.mark.parametrize(
    "checkpointing",
    [{"use_reentrant": False}, {"use_reentrant": True}, {"use_reentrant": False, "context_fn": SELECTIVE}],
    ids=["default", "reentrant", "selective"],
)
def test_checkpointing_changes_no_bit(tmp_path, device, checkpointing):
    model = from_pretrained(write_model(tmp_path, "qwen3_moe", gptq())).to(device)
    model = adapted(peft.prepare_model_for_kbit_training(model), **ALL_LINEAR).train()
    with torch.autocast(device, BF16):
        want = step(model)
        model.gradient_checkpointing_enable(checkpointing)
        model.enable_input_require_grads()
        got = step(model)
    for key, value in got.items():
        assert value.any()
        assert_same_bits(value, want[key])


@pytest.mark.parametrize("options", [{}, {"settings": gptq()}], ids=["plain", "int4"])
def test_a_layer_compiles_whole(tmp_path, device, fresh_compiler, options):
    model = adapted(twins(tmp_path, "qwen3_moe", dtype=BF16, **options)[0].to(device))
    experts, data = model.model.model.layers[0].mlp.experts, Data(device)
    inputs, adapters = (
        data.tokens(data.ids(33, 4, 2), 64).values(),
        [p for p in experts.parameters() if p.requires_grad],
    )
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    results = [(y := run(*inputs), *torch.autograd.grad(y.sum(), adapters)) for run in (compiled, experts)]
    for got, want in zip(*results, strict=True):
        assert_same_bits(got, want)
    with model.disable_adapter():
        assert_same_bits(compiled(*inputs), experts.get_base_layer()(*inputs))


def test_a_copy_has_adapters_of_its_own(tmp_path):
    model = adapted(twins(tmp_path, "mixtral", gptq())[0], **ALL_LINEAR)
    before, other = logits(model), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same_bits(logits(other), before)


def test_the_trainer_trains_and_resumes(tmp_path):
    folder, data = write_model(tmp_path, "qwen3_moe", gptq()), [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    arguments = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path / "run", gradient_checkpointing=True, **arguments)
    losses = []
    for checkpoint in (None, str(tmp_path / "run/checkpoint-2")):
        model = adapted(from_pretrained(folder), init_lora_weights=True)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train(checkpoint)
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert losses[0] == losses[1] and losses[0][3] < losses[0][0] - 0.5

"""SGLang's model runner, loaders and model code on tiny models, against transformers."""

import contextlib
import functools
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import sglang_stand_ins
from support.checkpoints import SINGLE
from support.engine_models import assert_calls_match, assert_close_to_transformers, write
from support.sglang_engine import SWITCH, logged, scheduler

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

TOKENS = list(range(5, 37))
CASES = [(name, kind) for name in ("qwen3_moe", "deepseek_v3") for kind in ("bf16", "fp8", "ct int4")]
CASES += [("gpt_oss", "bf16"), ("gpt_oss", "mxfp4")]


def write_for_sglang(folder, name, kind, seed=0):
    """The attention that stands in for a GPU's has no sinks and no window."""
    write(folder, name, kind, seed)
    for each in (folder, folder / "plain"):
        config, tensors = json.loads((each / "config.json").read_text()), load_file(each / SINGLE)
        config["architectures"] = json.loads((folder / "plain/config.json").read_text())["architectures"]
        config["moe_layer_freq"] = 1
        if name == "gpt_oss":
            config |= {"sliding_window": 128, "swiglu_limit": 7.0}
            save_file(
                {key: t.clone().fill_(-1000) if "sinks" in key else t.clone() for key, t in tensors.items()},
                each / SINGLE,
            )
        (each / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda *case: write_for_sglang(tmp_path_factory.mktemp("model"), *case))


@contextlib.contextmanager
def started(rank, folder, *flags):
    """SGLang's model runner, as its own benchmark of one batch starts it."""
    from sglang.benchmark import model_batch

    if "gpt_oss" in (folder / "config.json").read_text():
        flags = *flags, "--attention-backend=intel_amx", "--disable-hybrid-swa-memory"
    with (
        scheduler(rank, folder, SWITCH, *flags) as server_args,
        logged() as lines,
        mock.patch.object(model_batch, "get_tokenizer"),
        mock.patch.object(model_batch.bootstrap, "init_parallel_runtime"),
        model_batch._SERVED_MODEL_SCOPE,
    ):
        model_batch._init_process_global_configs()
        runner, _ = model_batch.load_model(server_args, SimpleNamespace(nccl_port=0), 0, rank.number)
        want = [] if rank.number else ["Expertway runs model.layers.{0-1}.mlp.experts"]
        assert [line.partition(" (")[0] for line in lines] == want
        yield runner


def predict(runner, functions=("experts", "experts")):
    """The log-probabilities of what follows each token, and the arguments and result of each layer's experts.

    A batch of every second prefix is prefilled, and then decoded for one step. `functions` must serve the two steps.
    """
    from sglang.benchmark.model_batch import prepare_synthetic_inputs_for_latency_test
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

    def recorded(self, x, routing, **options):
        y = forward(self, x, routing, **options)
        calls.append([each.clone() for each in (x, routing.topk_ids, routing.topk_weights, y)])
        return y

    calls, forward, prefixes = [], FusedMoE.forward_impl, [TOKENS[:end] for end in range(1, len(TOKENS), 2)]
    requests = prepare_synthetic_inputs_for_latency_test(len(prefixes), 0, prefixes, 2)
    for request in requests:
        request.rid = str(request.rid)
    sglang_stand_ins.calls.clear()
    runner.clear()
    with mock.patch.object(FusedMoE, "forward_impl", recorded):
        _, first, batch = runner.extend(requests)
        first = first.clone()
        _, second = runner.decode(torch.tensor(TOKENS[1::2]), batch)
    assert [name for name, _ in sglang_stand_ins.calls] == [name for name in functions for _ in range(2)]
    return torch.stack((first, second), 1).flatten(0, 1).float().log_softmax(-1), calls


def check(runner, folder):
    logprobs, calls = predict(runner)
    assert_calls_match(folder, calls, json.loads((folder / "config.json").read_text()).get("routed_scaling_factor", 1))
    assert_close_to_transformers(folder, torch.tensor([TOKENS]), logprobs)


def agree(rank, folder, flags):
    with started(rank, folder, *flags) as runner:
        check(runner, folder)


def update(rank, folder, other, is_in_place):
    with started(rank, folder) as runner:
        model = runner.torch_runner.model
        addresses = {name: each.data_ptr() for name, each in model.named_parameters()}
        is_done, message = runner.torch_runner.weight_updater.update_weights_from_disk(str(other), "auto")
        assert is_done == is_in_place and (is_done or "Expertway has repacked the weights" in message), message
        check(runner, other if is_done else folder)
        assert addresses == {name: each.data_ptr() for name, each in model.named_parameters()}


@pytest.mark.parametrize("kind", ["bf16", "fp8", "ct int4"])
def test_an_update_from_disk_is_made_or_refused(in_sglang, written, kind):
    in_sglang(1, update, written("qwen3_moe", kind), written("qwen3_moe", kind, 1), kind != "ct int4")


# SGLang's own loader cannot deal gpt-oss's 16-bit experts out to ranks.
@pytest.mark.parametrize(
    ("ranks", "name", "kind"),
    [
        (ranks, *case)
        for ranks in ("one rank", "tp", "ep")
        for case in CASES
        if (ranks, *case) != ("ep", "gpt_oss", "bf16")
    ],
)
def test_a_model_agrees_with_transformers(in_sglang, written, ranks, name, kind):
    in_sglang(1 if ranks == "one rank" else 2, agree, written(name, kind), ["--ep-size=2"] if ranks == "ep" else [])


def agree_with_a_fused_shared_expert(rank, folder, flags):
    with started(rank, folder, "--enforce-shared-experts-fusion", *flags) as runner:
        logprobs, calls = predict(runner)
        assert calls[0][1].shape[1] == json.loads((folder / "config.json").read_text())["num_experts_per_tok"] + 1
        assert_close_to_transformers(folder, torch.tensor([TOKENS]), logprobs)


@pytest.mark.parametrize("flags", [[], ["--ep-size=2"]], ids=["tp", "ep"])
def test_a_fused_shared_expert_does_not_get_the_routed_scale(in_sglang, written, flags):
    in_sglang(2, agree_with_a_fused_shared_expert, written("deepseek_v3", "bf16"), flags)


def agree_under_deep_ep(rank, folder, mode):
    functions = {"normal": ("experts", "experts"), "auto": ("experts", "grouped_experts")}[mode]
    with started(rank, folder, "--moe-a2a-backend=deepep", f"--deepep-mode={mode}") as runner:
        assert_close_to_transformers(folder, torch.tensor([TOKENS]), predict(runner, functions)[0])


@pytest.mark.parametrize(("name", "kind"), [case for case in CASES if case[0] != "gpt_oss"])
@pytest.mark.parametrize("mode", ["normal", "auto"])
def test_a_model_agrees_with_transformers_under_deep_ep(in_sglang, written, mode, name, kind):
    in_sglang(2, agree_under_deep_ep, written(name, kind), mode)

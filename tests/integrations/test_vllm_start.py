"""The switch, the errors at start-up, and `vllm serve` with a real model."""

import contextlib
import importlib.metadata
import os
import subprocess
import sys
from pydoc_data.topics import topics
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from huggingface_hub import snapshot_download

import expertway as ew
from support import engine_server, engines, granite

pytestmark = [pytest.mark.cpu, pytest.mark.slow]


def entry_point():
    (found,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="expertway")
    return found


@pytest.mark.parametrize("switch", [{}, {"EXPERTWAY_VLLM": ""}, {"EXPERTWAY_VLLM": "0"}])
def test_without_the_switch_nothing_is_imported(switch):
    program = f"import sys, {entry_point().module} as m; m.{entry_point().attr}(); print(*sys.modules)"
    variables = {"PYTHONPATH": os.pathsep.join(sys.path)} | switch
    modules = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).split()
    assert [name for name in modules if name.startswith(("torch", "vllm", "expertway.vllm"))] == ["expertway.vllm"]


def test_the_switch_has_no_other_values(monkeypatch):
    monkeypatch.setenv("EXPERTWAY_VLLM", "true")
    with pytest.raises(ValueError, match="`EXPERTWAY_VLLM` is 'true', but must be 1"):
        entry_point().load()()


def start_up(rank):
    import vllm
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.model_executor.layers.fused_moe import RoutedExperts, all2all_utils

    register, registered = entry_point().load(), dict(op_registry_oot)
    with mock.patch.object(vllm, "__version__", f"{vllm.__version__}+cu129"):
        register()
    assert op_registry_oot == registered and list(registered) == ["RoutedExperts"]
    assert vllm.envs.compile_factors()["EXPERTWAY_VLLM"] == ew.__version__

    @contextlib.contextmanager
    def without_dispatchers():
        with mock.patch.dict(vars(all2all_utils)):
            del all2all_utils.maybe_make_prepare_finalize
            yield

    changes = {
        r"vLLM is version 0\.27\.0; install vLLM 0\.26\.0 or 0\.36\.0": mock.patch.object(
            vllm, "__version__", "0.27.0"
        ),
        r"_get_quant_method` takes \(self name\)": mock.patch.object(
            RoutedExperts, "_get_quant_method", lambda self, name: None
        ),
        "has no `.*maybe_make_prepare_finalize`": without_dispatchers(),
        "another plugin has replaced vLLM's RoutedExperts": mock.patch.dict(op_registry_oot, RoutedExperts=dict),
    }
    if vllm.__version__ == engines.NEW:
        assert vllm.envs.VLLM_RELOAD_MODE == "layerwise"
        changes["`VLLM_RELOAD_MODE` is 'direct'"] = mock.patch.dict(os.environ, VLLM_RELOAD_MODE="direct")
    for message, change in changes.items():
        with change, pytest.raises(ew.Error, match=message):
            register()


def test_start_up_is_repeatable_and_refuses_another_vllm(in_vllm):
    in_vllm(1, start_up)


def ask_a_server(version, folder, switch):
    """Its reply in a chat, Expertway's calls for that, log-probabilities of the reply and of a text, and its log."""
    calls, log = folder / "calls", folder / "log"
    calls.touch()
    variables = engines.environment(version, folder) | {"EXPERTWAY_VLLM": switch, "CALLS_FILE": str(calls)}
    model = snapshot_download(granite.MODEL, allow_patterns=["*.json", "*.safetensors"])
    command = [sys.executable, engines.home(version) / "bin/vllm", "serve", model, "--host=127.0.0.1"]
    command += ["--enforce-eager", '--compilation-config={"custom_ops": ["none"]}', f"--kv-cache-memory-bytes={2**26}"]
    command += ["--max-model-len=128", "--max-num-batched-tokens=128", "--max-num-seqs=1"]
    chat = [("system", "You are a helpful assistant."), ("user", "What is the capital of France?")]
    question = {"messages": [{"role": role, "content": content} for role, content in chat], "logprobs": True}
    # The tokens of a chat's own prompt would not do: there bfloat16 alone moves a log-probability by 3.
    text = {"prompt": " ".join(topics["objects"].split()[:70]), "prompt_logprobs": 0, "max_tokens": 1}

    def post(path, request):
        response = client.post(f"/v1/{path}", json=request, timeout=200)
        assert response.is_success, response.text + log.read_text()
        return response.json()["choices"][0]

    with engine_server.served(command, variables, log, "Application startup complete", 400) as client:
        before = calls.stat().st_size
        answer = post("chat/completions", question | {"temperature": 0, "max_tokens": 8})
        count, scored = calls.stat().st_size - before, post("completions", text)
    tokens = answer["logprobs"]["content"], [each for place in scored["prompt_logprobs"][1:] for each in place.values()]
    logprobs = [torch.tensor([token["logprob"] for token in own]) for own in tokens]
    return SimpleNamespace(reply=answer["message"]["content"], calls=count, logprobs=logprobs, log=log.read_text())


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A server without the switch. Only the old release has experts in PyTorch, which need no stand-in."""
    served = ask_a_server(engines.OLD, tmp_path_factory.mktemp("stock"), "")
    assert served.calls == 0 and "Expertway" not in served.log
    return served


def test_a_server_answers_as_one_without_the_switch(vllm_version, stock, tmp_path):
    ours = ask_a_server(vllm_version, tmp_path, "1")
    assert "Paris" in ours.reply and ours.reply == stock.reply and ours.calls == 24 * len(ours.logprobs[0])
    assert ours.log.count("Expertway") == 1
    assert "Expertway runs model.layers.{0-23}.block_sparse_moe.experts (torch.bfloat16)." in ours.log
    reply, text = ((got - want).abs() for got, want in zip(ours.logprobs, stock.logprobs, strict=True))
    print(f"the reply differs by at most {reply.max():.4f}, {len(text)} tokens of text by {text.mean():.4f} on average")
    # The logits are bfloat16, whose step is 1/8 from 16 to 32.
    assert reply.max() <= 1 / 8 and text.mean() <= 1 / 8

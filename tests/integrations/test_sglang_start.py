"""The switch, the errors at start-up, and `python -m sglang.launch_server`."""

import os
import pkgutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import expertway as ew
from support import engine_server, sglang_engine
from support import sglang_layers as layers
from support.engine_models import assert_close_to_transformers, write
from support.sglang_engine import SWITCH, scheduler

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE"


def test_the_releases_can_be_read_without_sglang_or_pytorch():
    program = "import sys; from expertway.sglang._seams import RELEASES; print(*RELEASES); print(*sys.modules)"
    variables = {"PYTHONPATH": os.pathsep.join(sys.path)}
    releases, modules = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).splitlines()
    assert releases == sglang_engine.VERSION
    assert not [name for name in modules.split() if name.startswith(("torch", "sglang"))]


def switch_off_and_then_on(rank, config):
    """It must be the first body in its process."""
    from sglang.srt.arg_groups.overrides import resolved_view
    from sglang.srt.server_args import ServerArgs

    def settings(server_args):
        view, varying = resolved_view(server_args), ("random_seed",)
        return {name: getattr(view, name) for name in ServerArgs.__struct_fields__ if name not in varying}

    original = pkgutil.resolve_name(LAYER).__init__
    with scheduler(rank, config) as server_args:
        stock = settings(server_args)
        assert layers.build(layers.LOADED["bf16"]).runner_backend.is_triton()
        assert pkgutil.resolve_name(LAYER).__init__ is original and "expertway.sglang._layer" not in sys.modules

    from sglang.srt.plugins.hook_registry import HookRegistry

    with (
        mock.patch.object(HookRegistry, "_patched", {*HookRegistry._patched, f"{LAYER}.__init__"}),
        mock.patch.dict(HookRegistry._hooks),
        mock.patch.dict("sglang.srt.layers.moe.moe_runner.runner._CUSTOM_RUNNER_CORE_FACTORIES"),
        pytest.raises(ew.Error, match=r"FusedMoE\.__init__` cannot be hooked"),
        scheduler(rank, config, SWITCH),
    ):
        pass

    with scheduler(rank, config, SWITCH) as server_args:
        # SGLang has chosen all that it would without the switch, its own runner included.
        assert settings(server_args) == stock
        assert layers.build(layers.LOADED["bf16"]).runner_backend.value == "expertway"


def test_only_the_switch_changes_sglangs_layers(in_sglang, tmp_path):
    in_sglang.kill()
    in_sglang(1, switch_off_and_then_on, layers.write_config(tmp_path))


def start_up(rank, config):
    import sglang
    from sglang.srt.arg_groups.choices import MOE_RUNNER_BACKEND_CHOICES

    register = pkgutil.resolve_name(sglang_engine.entry_point())
    with mock.patch.object(sglang, "__version__", f"{sglang.__version__}+cu129"), mock.patch("sys.argv", [SWITCH]):
        register()
    assert MOE_RUNNER_BACKEND_CHOICES.count("expertway") == 1

    for message, change in {
        r"SGLang is version 0\.5\.23; install SGLang 1\.0\.1": lambda: mock.patch("sglang.__version__", "0.5.23"),
        r"publish` takes \(arguments\)": lambda: mock.patch("sglang.srt.runtime_context.publish", lambda arguments: 0),
    }.items():
        with change():
            register()
        for command in ([SWITCH], SWITCH.split("=")):
            with change(), mock.patch("sys.argv", command), pytest.raises(SystemExit, match=message):
                register()

    moved = mock.patch(f"{LAYER}.__init__", lambda self, scale: None)
    with moved, pytest.raises(ew.Error, match=r"__init__` takes \(self scale\)"), scheduler(rank, config, SWITCH):
        pass
    with pytest.raises(ew.Error, match="`--use-ray`"), scheduler(rank, config, SWITCH, "--use-ray"):
        pass


def test_start_up_is_repeatable_and_refuses_another_sglang(in_sglang, tmp_path):
    in_sglang(1, start_up, layers.write_config(tmp_path))


def served(model, folder):
    """A client of a server, which keeps its log and a byte for each of Expertway's calls in `folder`."""
    variables = sglang_engine.environment(folder) | {"CALLS_FILE": str(folder / "calls")}
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, "--moe-runner-backend", "expertway"]
    return engine_server.served(
        command + sglang_engine.ARGUMENTS, variables, folder / "log", "The server is fired up", 300
    )


@torch.no_grad()
def test_a_server_agrees_with_transformers(tmp_path):
    model, prompt, steps = write(tmp_path / "model", "qwen3_moe", "fp8"), list(range(5, 13)), 24
    sampling = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}
    request = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0}
    with served(model, tmp_path) as client:
        before = (tmp_path / "calls").stat().st_size
        response = client.post("/generate", json=request | {"token_ids_logprob": list(range(96))}, timeout=100)
    log = (tmp_path / "log").read_text()
    assert response.is_success, response.text + log
    assert (tmp_path / "calls").stat().st_size - before == 2 * steps
    assert log.count("Expertway") == 1 and "Expertway runs model.layers.{0-1}.mlp.experts (fp8)." in log
    answer = response.json()
    rows = [*answer["meta_info"]["input_token_ids_logprobs"][1:], *answer["meta_info"]["output_token_ids_logprobs"]]
    logprobs = torch.tensor([[each[0] for each in row] for row in rows])
    assert_close_to_transformers(model, torch.tensor([[*prompt, *answer["output_ids"][:-1]]]), logprobs)

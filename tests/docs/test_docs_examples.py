"""Runs the examples of the manual. A fenced block's language decides how.

- `python`: the blocks of one program run in order, in one namespace. A program that starts a process group runs as two
  ranks, and one that chooses its device runs on the GPU too. One that imports a training framework runs where that is.
- `python signature`: compared with the function's own.
- `sh`, `console`: each command is run, unless it matches NOT_RUN.
- `rust`: the doc tests of the crate.
- `text`: a diagram, with nothing to run.
"""

import ast
import functools
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from support import granite, manual, trainers
from support.manual import ROOT
from support.ranks import on_ranks

NOT_RUN = [
    # These install something, or run the tests themselves.
    r"pip install .*",
    r"export EXPERTWAY_NVSHMEM=.*",
    r"scripts/.*",
    # These need a GPU or several machines, or take minutes.
    r"python benches/.*",
    r"torchrun .*",
    r"cargo run .*",
    r"expertway (warm-up|check|bench --exchange --sms) .*",
    # These need an engine. test_vllm_start.py and test_sglang_start.py run them.
    r"EXPERTWAY_VLLM=1 vllm serve .*",
    r"python -m sglang.launch_server .*",
    # These go with `warm-up`.
    r"(export|chmod) .*EXPERTWAY_CACHE.*",
]


def commands():
    """Each distinct command of the shell blocks, without its comment and quotes, and its words."""
    lines = [line for block in manual.blocks("sh") for line in block.text.splitlines()]
    lines += [line[2:] for block in manual.blocks("console") for line in block.text.splitlines() if line[:2] == "$ "]
    return {" ".join(words): words for line in lines if (words := shlex.split(line, comments=True))}


def source(program):
    return "".join(block.text for block in program)


def framework_of(program):
    return next((name for name in trainers.NAMES if f"from {name}." in source(program)), None)


def programs_and_devices():
    for program in (program for program in manual.programs() if not framework_of(program)):
        place = f"{program[0].page}:{program[0].line}"
        yield pytest.param(program, "cpu", marks=pytest.mark.cpu, id=f"{place}-cpu")
        if "torch.cuda.is_available()" in source(program) and "init_process_group" not in source(program):
            yield pytest.param(program, "cuda", marks=pytest.mark.cuda, id=f"{place}-cuda")


@pytest.fixture(scope="module")
def small_granite(tmp_path_factory):
    """Stands in for the manual's model, with its hidden size, experts and top-k. test_granite.py runs the real one."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("granite")
    sizes = {"hidden_size": 1024, "num_local_experts": 32, "num_experts_per_tok": 8, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 1, "vocab_size": 8}
    config = transformers.GraniteMoeConfig(**sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("abcdefgh")}, "a"))
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return folder


@pytest.fixture
def enter(tmp_path, monkeypatch, request):
    """Moves to an empty folder. If `text` needs the model, a folder there has its hub id as its name, and so wins."""

    def enter(text):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        if granite.MODEL in text:
            (tmp_path / granite.MODEL).parent.mkdir()
            (tmp_path / granite.MODEL).symlink_to(request.getfixturevalue("small_granite"))
        return tmp_path

    return enter


def run_program(program, device):
    names = {"__name__": "__main__"}
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    for block in program:
        # The blank lines make a traceback point into the page.
        exec(compile("\n" * block.line + block.text, ROOT / block.page, "exec"), names)
    if "y" in names:
        assert names["y"].device.type == device and names["y"].isfinite().all() and names["y"].any()
    return names


def run_as_torchrun_would(rank, program, folder, port):
    dist.barrier()
    dist.destroy_process_group()
    os.chdir(folder)
    os.environ |= {"RANK": str(rank.number), "LOCAL_RANK": str(rank.number), "WORLD_SIZE": str(rank.count)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    run_program(program, "cpu")
    dist.barrier()


@pytest.mark.parametrize(("program", "device"), list(programs_and_devices()))
def test_a_python_example_runs(program, device, enter, monkeypatch):
    folder = enter(source(program))
    if "init_process_group" in source(program):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        on_ranks(2, "cpu", run_as_torchrun_would, program, folder, store.port)
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
        run_program(program, device)


def run_in_framework(rank, program):
    if framework_of(program) == "megatron":
        from support import megatron_models

        megatron_models.make_groups()
        megatron_models.seed(0)
    model = run_program(program, "cpu")["model"]
    assert any(type(module).__module__.startswith("expertway.") for module in model.modules())


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("program", list(filter(framework_of, manual.programs())), ids=framework_of)
def test_an_example_runs_in_its_framework(program, request):
    request.getfixturevalue(f"in_{framework_of(program)}")(1, run_in_framework, program)


@pytest.mark.cpu
@pytest.mark.parametrize("block", manual.blocks("python signature"), ids=lambda block: f"{block.page}:{block.line}")
def test_signatures_are_the_real_ones(block):
    def shape(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values() if p.name != "self"
        ]

    calls = re.split(r"^ew\.", re.sub(r"#.*", "", block.text), flags=re.M)
    assert calls[0] == "" and calls[1:], "each signature must start with `ew.`"
    for call in calls[1:]:
        name, _, arguments = call.strip().partition("(")
        exec(f"def documented({arguments}: ...", names := {"torch": torch})
        assert shape(names["documented"]) == shape(functools.reduce(getattr, name.split("."), ew)), name


@pytest.mark.cpu
@pytest.mark.parametrize("command", [c for c in commands() if not any(re.fullmatch(p, c) for p in NOT_RUN)])
def test_a_command_runs(command, enter, monkeypatch):
    program, *arguments = commands()[command]
    if program == "expertway":
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
        options = {"cwd": enter(command), "env": environment, "capture_output": True, "text": True, "timeout": 120}
        done = subprocess.run([sys.executable, "-m", "expertway", *arguments], **options)
        assert done.returncode == 0 and done.stdout, done.stdout + done.stderr
    elif program == "python" and arguments[0].startswith("examples/"):
        # In this process, which has imported PyTorch and transformers already.
        enter((ROOT / arguments[0]).read_text())
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
    else:
        pytest.fail("this command cannot be run here; add it to NOT_RUN")


@pytest.mark.cpu
@pytest.mark.parametrize("command", [command for command in commands() if command.startswith("python benches/")])
def test_a_benchmark_has_the_options_that_the_manual_gives_it(command):
    _, script, *arguments = commands()[command]
    strings = {getattr(node, "value", None) for node in ast.walk(ast.parse((ROOT / script).read_text()))}
    assert {word for word in arguments if word.startswith("--")} <= strings


@pytest.mark.cpu
def test_no_block_escapes():
    languages = {"python", "python signature", "sh", "console", "rust", "toml", "text"}
    assert {block.language for block in manual.blocks()} <= languages
    assert [page for page in manual.PAGES if re.search("```|~~~", manual.prose(page))] == [], "a fence is indented"


@pytest.mark.cpu
def test_rust_blocks_are_doc_tests():
    assert {block.page for block in manual.blocks("rust")} == {"docs/rust.md"}
    assert 'include_str!("../../../docs/rust.md")' in (ROOT / "crates/expertway/src/lib.rs").read_text()


@pytest.mark.cpu
def test_the_dependency_line_names_the_crate_and_its_features():
    """`scripts/check-install candle` builds with it."""
    (block,) = manual.blocks("toml")
    path, features = re.search(r'path = "expertway/(.*?)", features = (\[.*?\])', block.text).groups()
    declared = (ROOT / path / "Cargo.toml").read_text().partition("[features]")[2].partition("\n\n")[0]
    assert ast.literal_eval(features) == re.findall(r"^(\w+) =", declared, re.M)

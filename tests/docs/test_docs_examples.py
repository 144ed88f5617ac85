"""Every fenced block of the manual is run here, or is listed with what covers it.

- `python`: a page's blocks run in order, in one namespace. A page that starts a process group runs as two ranks, and
  one that chooses its device runs on the GPU too.
- `python signature`: compared with the function's own.
- `sh`, `console`: each command is run, or is in COVERED.
- `rust`: the doc tests of the crate.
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
from support import granite, manual
from support.manual import ROOT
from support.ranks import on_ranks

PACKAGING = "tests/packaging/test_packaging.py", "def test_the_wheel_installs_and_runs_with_no_compiler"
DEEP_EP_PACKAGE = "tests/packaging/test_deep_ep_package.py", "def test_install_and_uninstall_leave_the_other_alone"
FILLED_CACHE = "crates/expertway-cli/tests/mock_gpu.rs", "fn a_cache_filled_for_a_named_gpu_serves_it_with_no_compiler"
TOOLCHAINS = "crates/expertway-cli/tests/toolchains.rs"

# Commands that install, take minutes or need several machines: a pattern, then a file and the text in it that runs
# the same thing. A benchmark, and what is installed for it, is covered by the run that gave its results.
COVERED = {
    r"pip install \.": PACKAGING,
    r"pip install \. \./packages/expertway-deep-ep": DEEP_EP_PACKAGE,
    r"pip install torchao": ("scripts/requirements.txt", "torchao=="),
    r"pip install sgl-deep-gemm\S* .*": ("benches/peers.py", "import deep_gemm"),
    r"scripts/test": (".ci/run", "scripts/test"),
    r"scripts/test-full": ("scripts/test-full", "-m '(slow or huge) and not cuda'"),
    r"scripts/test-gpu": ("scripts/test-gpu", "-m cuda"),
    r"cargo run --release --example own_stream": ("crates/expertway/examples/own_stream.rs", "#[test]"),
    r"torchrun --standalone .* examples/expert_parallel\.py": (
        "tests/distributed/test_exchange.py",
        "def test_the_example_runs_under_torchrun",
    ),
    r"torchrun --nnodes 2 .* benches/cluster\.py": (
        "tests/distributed/test_internode.py",
        "def test_the_benchmark_runs_under_torchrun_on_two_nodes",
    ),
    r"export EXPERTWAY_CACHE=\S+": FILLED_CACHE,
    r"expertway warm-up --gpu .*": FILLED_CACHE,
    r"chmod -R a\+rX \$EXPERTWAY_CACHE": FILLED_CACHE,
    r"expertway check copy\.cu .*": (TOOLCHAINS, "fn a_bulk_copy_to_shared_cta_fails_before_nvrtc_12_8"),
    r"expertway check --all-archs .*": (TOOLCHAINS, "fn a_covering_sample_of_our_kernels_compiles_everywhere"),
    r"expertway bench --exchange --sms \S+": (
        "tests/packaging/test_command_line.py",
        "def test_bench_times_the_exchange",
    ),
    r"python benches/layer\.py.*": ("benches/results/layer-h100.json", "H100"),
    r"python benches/accuracy\.py.*": ("benches/results/accuracy-granite.json", granite.MODEL),
}


def commands():
    """Each distinct command of the shell blocks, without its comment and quotes, and its words."""
    lines = [line for block in manual.blocks("sh") for line in block.text.splitlines()]
    lines += [line[2:] for block in manual.blocks("console") for line in block.text.splitlines() if line[:2] == "$ "]
    return {" ".join(words): words for line in lines if (words := shlex.split(line, comments=True))}


def python_pages():
    for page in manual.PAGES:
        if text := "".join(block.text for block in manual.blocks("python", page=page)):
            yield pytest.param(page, "cpu", marks=pytest.mark.cpu)
            if "torch.cuda.is_available()" in text and "init_process_group" not in text:
                yield pytest.param(page, "cuda", marks=pytest.mark.cuda)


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


def run_page(page, device):
    names = {"__name__": "__main__"}
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    for block in manual.blocks("python", page=page):
        # The blank lines make a traceback point into the page.
        exec(compile("\n" * block.line + block.text, ROOT / page, "exec"), names)
    if "y" in names:
        assert names["y"].device.type == device and names["y"].isfinite().all() and names["y"].any()


def run_page_as_torchrun_would(rank, page, folder, port):
    dist.barrier()
    dist.destroy_process_group()
    os.chdir(folder)
    os.environ |= {"RANK": str(rank.number), "LOCAL_RANK": str(rank.number), "WORLD_SIZE": str(rank.count)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    run_page(page, "cpu")
    dist.barrier()


@pytest.mark.parametrize(("page", "device"), list(python_pages()))
def test_a_pages_python_runs(page, device, enter, monkeypatch):
    text = "".join(block.text for block in manual.blocks("python", page=page))
    folder = enter(text)
    if "init_process_group" in text:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        on_ranks(2, "cpu", run_page_as_torchrun_would, page, folder, store.port)
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
        run_page(page, device)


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
@pytest.mark.parametrize("command", [c for c in commands() if not any(re.fullmatch(p, c) for p in COVERED)])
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
        pytest.fail("this command cannot be run here; add it to COVERED, with what covers it")


@pytest.mark.cpu
@pytest.mark.parametrize("pattern", COVERED)
def test_a_command_that_is_not_run_here_is_covered(pattern):
    file, text = COVERED[pattern]
    assert text in (ROOT / file).read_text()
    matching = [words for command, words in commands().items() if re.fullmatch(pattern, command)]
    assert matching, "the manual no longer has such a command"
    for program, script, *arguments in (words for words in matching if words[0] == "python"):
        strings = {getattr(node, "value", None) for node in ast.walk(ast.parse((ROOT / script).read_text()))}
        assert {word for word in arguments if word.startswith("--")} <= strings, f"{program} {script}"


@pytest.mark.cpu
def test_no_block_escapes():
    assert {block.language for block in manual.blocks()} <= {
        "python",
        "python signature",
        "sh",
        "console",
        "rust",
        "toml",
    }
    assert [page for page in manual.PAGES if re.search("```|~~~", manual.prose(page))] == [], "a fence is indented"


@pytest.mark.cpu
def test_rust_blocks_are_doc_tests():
    hooked = re.findall(
        r'#\[doc = include_str!\("\.\./\.\./\.\./(.*)"\)\]', (ROOT / "crates/expertway/src/lib.rs").read_text()
    )
    assert {block.page for block in manual.blocks("rust")} == set(hooked)


@pytest.mark.cpu
def test_the_dependency_line_names_the_crate_and_its_features():
    """`scripts/check-install candle` builds with it."""
    (block,) = manual.blocks("toml")
    path, features = re.search(r'path = "expertway/(.*?)", features = (\[.*?\])', block.text).groups()
    declared = (ROOT / path / "Cargo.toml").read_text().partition("[features]")[2].partition("\n\n")[0]
    assert ast.literal_eval(features) == re.findall(r"^(\w+) =", declared, re.M)

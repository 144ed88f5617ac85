"""The manual's links resolve, its error messages are real, and it describes the public Python names.

Rust's reference is rustdoc, where the `missing_docs` lint makes the same check.
"""

import importlib
import inspect
import os
import posixpath
import re
import subprocess
import sys

import pytest
from torch import nn

import expertway as ew
from support import manual, trainers
from support.manual import PAGES, ROOT

pytestmark = pytest.mark.cpu


def sources(*patterns):
    return [path.read_text() for pattern in patterns for path in sorted(ROOT.glob(pattern))]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for link in manual.links(manual.prose(page)):
        path, _, anchor = link.partition("#")
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page), path)) if path else page
        if "://" not in link and not ((ROOT / target).exists() and (not anchor or anchor in manual.anchors(target))):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/exchange.md"])
def test_the_source_files_that_a_page_names_exist(page):
    roots = ROOT, ROOT / "python/expertway", ROOT / "crates/expertway/src", ROOT / "crates/expertway/src/exchange"
    paths = [span for span in manual.spans(manual.prose(page)) if re.fullmatch(r"[a-z0-9_/-]+(/|\.(rs|cuh?|py))", span)]
    assert paths and [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_readme_lists_every_page():
    listed = [link for row in manual.rows("README.md", "Group") for link in manual.links(row[1])]
    assert sorted(listed) == [page for page in PAGES if page.startswith("docs/")]


def test_troubleshooting_quotes_real_messages():
    # A line of a Rust string may end in a backslash.
    texts = [re.sub(r"\\\n\s*", "", text) for text in sources("crates/*/src/**/*.rs", "python/**/*.py")]
    lines = [line for text in texts for line in text.splitlines() if '"' in line and not line.lstrip().startswith("//")]
    messages = [message for row in manual.rows("docs/installation.md", "Message") for message in manual.spans(row[0])]
    patterns = {message: re.compile(".*".join(map(re.escape, message.strip("… ").split("…")))) for message in messages}
    assert messages and [message for message in messages if not any(map(patterns[message].search, lines))] == []


def described_on(name):
    """The words in code on the pages that the reference's index gives for `name`."""
    for names, pages in manual.rows("docs/api.md", "Names"):
        if name in manual.spans(names):
            files = [link.partition("#")[0] or "api.md" for link in manual.links(pages)]
            return manual.words_in_code(*(f"docs/{file}" for file in files or ["api.md"]))
    pytest.fail(f"the index in docs/api.md lacks {name}")


def surface(value):
    """The public arguments of a function, or those of a class with its members and their arguments."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return set()
    # Users get these from `shard`, and never call the class.
    names = set() if value is ew.ExpertTensor else set(inspect.signature(value).parameters)
    if inspect.isclass(value):
        own = [cls for cls in value.__mro__ if cls.__module__.startswith("expertway")]
        members = {name for cls in own for name in (*vars(cls), *inspect.get_annotations(cls))}
        # PyTorch calls these itself.
        members -= {"extra_repr", "get_extra_state", "set_extra_state"} if issubclass(value, nn.Module) else set()
        for member in (member for member in members if not member.startswith("_")):
            method = getattr(value, member, None)
            names |= (surface(method) if inspect.isroutine(method) else set()) | ({member} - {"forward"})
    return {name for name in names if not name.startswith("_") and name != "self"}


@pytest.mark.parametrize("name", ew.__all__)
def test_a_public_name_is_described(name):
    assert surface(getattr(ew, name)) - described_on(name) == set()


@pytest.mark.parametrize(
    ("owner", "result"), [("ExpertGroup", "distributed.group.Statistics"), ("MoE", "nn.moe.Routing")]
)
def test_the_fields_of_a_result_are_described(owner, result):
    module, name = result.rsplit(".", 1)
    fields = inspect.get_annotations(getattr(importlib.import_module(f"expertway.{module}"), name))
    assert fields and set(fields) - described_on(owner) == set()


def check_module_is_described(rank, name):
    module, described = importlib.import_module(f"expertway.{name}"), described_on(f"expertway.{name}")
    public = set(module.__all__)
    # The members and arguments of the drop-in are DeepEP's.
    if name != "deep_ep":
        public = public.union(*(surface(getattr(module, each)) for each in module.__all__))
    assert public - described == set(), name


def test_every_public_module_is_described():
    modules = {path.stem for path in (ROOT / "python/expertway").iterdir() if path.suffix in ("", ".py")}
    # These are only the homes of the names that `expertway` itself exports.
    modules -= {"distributed", "functional", "nn", "quantization"}
    for name in sorted(name for name in modules - set(trainers.NAMES) if not name.startswith("_")):
        check_module_is_described(None, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", trainers.NAMES)
def test_a_module_that_imports_its_framework_is_described(name, request):
    request.getfixturevalue(f"in_{name}")(1, check_module_is_described, name)


def test_the_commands_options_are_described():
    def help(*subcommand):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.check_output(
            [sys.executable, "-m", "expertway", "help", *subcommand], env=environment, text=True
        )

    page = "docs/command-line.md"
    subcommands = set(re.findall(r"^  ([a-z][\w-]*)  ", help(), re.M)) - {"help"}
    options = set(re.findall(r"--[a-z][\w-]*", "".join([help(), *map(help, subcommands)])))
    assert "warm-up" in subcommands and "--tokens" in options
    assert [name for name in subcommands if name not in manual.anchors(page)] == []
    assert options - manual.words_in_code(page) == set()


def test_the_environment_variables_are_those_listed():
    read = re.findall(r"EXPERTWAY_\w+", "".join(sources("crates/*/src/**/*.rs", "python/**/*.py", "packages/*/*.py")))
    listed = [name for row in manual.rows("docs/installation.md", "Variable") for name in manual.spans(row[0])]
    assert set(read) == set(listed)

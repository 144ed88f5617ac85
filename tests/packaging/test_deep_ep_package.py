"""Installs `expertway-deep-ep` with pip into a new environment, beside another `deep_ep`."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

import expertway

PACKAGE = Path(__file__).parents[2] / "packages/expertway-deep-ep"
OURS = Path(expertway.__file__).parent
OTHER = {
    "deep_ep/__init__.py": "FORK = True\n",
    "deep_ep/buffer.py": "FORK = True\n",
    "deep_ep/hybrid_ep_buffer.py": "FORK = True\n",
    "deep_ep-1.2.1.dist-info/METADATA": "Metadata-Version: 2.1\nName: deep_ep\nVersion: 1.2.1\n",
}
HAS_PIP = any(importlib.metadata.distributions(name="pip"))

pytestmark = [pytest.mark.cpu, pytest.mark.slow, pytest.mark.skipif(not HAS_PIP, reason="needs pip")]


class Environment:
    def __init__(self, home):
        self.home, self.python = home, home / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": home}))

    def run(self, *command, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "EXPERTWAY"))}
        options = {"cwd": self.home, "env": inherited | variables, "timeout": 300}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def pip(self, *args):
        self.run(sys.executable, "-m", "pip", "--python", self.python, *args)

    def script(self, source, **variables):
        (self.home / "script.py").write_text(textwrap.dedent(source))
        return self.run(self.python, "script.py", **variables).stdout

    def doctor(self, **variables):
        """The entry in the report, and the text."""
        command = [self.python, "-X", "importtime", "-m", "expertway", "doctor"]
        text, report = (self.run(*command, *more, CUDA_VISIBLE_DEVICES="", **variables) for more in ([], ["--json"]))
        assert "torch" not in text.stderr
        return json.loads(report.stdout)["deep_ep"], text.stdout

    def files(self):
        paths = [path for path in self.site.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        return {str(path.relative_to(self.site)): path.read_text() for path in paths}

    def remove_other(self):
        for folder in {Path(name).parts[0] for name in OTHER}:
            shutil.rmtree(self.site / folder)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("original"))
    environment.run(sys.executable, "-m", "venv", "--without-pip", environment.home)
    for name, text in OTHER.items():
        (environment.site / name).parent.mkdir(exist_ok=True)
        (environment.site / name).write_text(text)
    environment.pip("install", "--no-deps", PACKAGE)
    return environment


@pytest.fixture
def environment(original, tmp_path):
    """Holds the package, the other `deep_ep` and Expertway, but no PyTorch."""
    environment = Environment(shutil.copytree(original.home, tmp_path / "home", symlinks=True))
    (environment.site / "expertway").symlink_to(OURS)
    return environment


def test_the_package_has_the_version_of_expertway_and_needs_it(original):
    (package,) = importlib.metadata.distributions(name="expertway-deep-ep", path=[str(original.site)])
    assert (package.version, package.requires) == (expertway.__version__, ["expertway"])


def test_install_and_uninstall_leave_the_other_alone(environment):
    (environment.site / "expertway").unlink()
    files = environment.files()
    assert {name: text for name, text in files.items() if not name.startswith("expertway_deep_ep")} == OTHER
    environment.pip("uninstall", "--yes", "expertway-deep-ep")
    assert environment.files() == OTHER
    environment.script("import deep_ep; assert deep_ep.FORK")


def test_starting_python_imports_one_module_more(environment):
    source = "import sys; print(*sys.modules)"
    modules = set(environment.script(source).split())
    (environment.site / "expertway_deep_ep.pth").unlink()
    assert modules - set(environment.script(source).split()) == {"expertway_deep_ep"}


def test_find_spec_finds_ours_and_imports_nothing_of_it(environment):
    printed = environment.script("""
        import importlib.util, sys
        print(importlib.util.find_spec("deep_ep").origin)
        assert not {"deep_ep", "expertway", "torch"} & set(sys.modules)
    """)
    assert Path(printed.strip()).samefile(OURS / "deep_ep/__init__.py")


def test_install_keeps_one_finder_in_first_place(environment):
    environment.script("""
        import sys, expertway_deep_ep
        before = list(sys.meta_path)
        sys.meta_path.append(sys.meta_path.pop(0))
        expertway_deep_ep.install()
        expertway_deep_ep.install()
        assert sys.meta_path == before
    """)


USER = """
import importlib, importlib.machinery, importlib.util, multiprocessing, pickle, sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest, torch


class EditableInstall:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [sys.argv[1]]) if name.startswith("deep_ep.") else None


def check():
    # Even counting the GPUs starts the driver, which a forked process then cannot use.
    with (
        mock.patch("torch._C._cuda_getDeviceCount", create=True, return_value=0) as count,
        mock.patch("torch.cuda._lazy_init") as start,
    ):
        import deep_ep
    assert not (count.called or start.called or torch.cuda.is_initialized())

    for suffix in ["", ".buffer", ".buffers", ".buffers.legacy", ".buffers.elastic", ".utils", ".utils.event"]:
        name, real = "deep_ep" + suffix, "expertway.deep_ep" + suffix
        origin = importlib.util.find_spec(name).origin
        module = importlib.import_module(name)
        assert module is sys.modules[real] and module.__name__ == module.__spec__.name == real, name
        assert module.__loader__ is module.__spec__.loader and module.__package__ == module.__spec__.parent, name
        assert importlib.util.find_spec(name).origin == origin == module.__file__, name

    from deep_ep.buffer import Buffer
    from deep_ep.utils import EventOverlap
    assert Buffer is deep_ep.Buffer is deep_ep.buffers.legacy.Buffer and EventOverlap is deep_ep.EventOverlap
    assert pickle.loads(pickle.dumps(Buffer)) is Buffer is pickle.loads(b"cdeep_ep.buffer\\nBuffer\\n.")

    assert importlib.util.find_spec("deep_ep.hybrid_ep_buffer") is None
    for finders in ([], [EditableInstall]):
        sys.meta_path += finders
        with pytest.raises(ModuleNotFoundError) as caught:
            import deep_ep.hybrid_ep_buffer
        assert caught.value.name == "deep_ep.hybrid_ep_buffer"
    return Buffer


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        in_worker = pool.submit(check)
        assert check() is in_worker.result()
"""


def test_a_process_and_its_spawned_worker_get_the_modules_of_expertway(environment):
    (environment.site / "tools.pth").write_text("\n".join(filter(os.path.isabs, sys.path)))
    (environment.home / "user.py").write_text(USER)
    environment.run(environment.python, "user.py", environment.site / "deep_ep")


def test_the_switch_gives_all_of_the_other(environment):
    source = "import deep_ep.buffer, deep_ep.hybrid_ep_buffer; assert deep_ep.FORK and deep_ep.buffer.FORK"
    environment.script(source, EXPERTWAY_DEEP_EP="0")
    environment.remove_other()
    environment.script("import importlib.util; assert not importlib.util.find_spec('deep_ep')", EXPERTWAY_DEEP_EP="0")


def test_the_error_names_what_is_missing(environment):
    source = """
        try:
            import deep_ep
        except ModuleNotFoundError as error:
            print(error)
    """
    assert environment.script(source) == "No module named 'torch'\n"
    (environment.site / "expertway").unlink()
    assert "from `expertway`, which is not installed" in environment.script(source)
    (environment.site / "expertway").mkdir()
    assert "from `expertway.deep_ep`, which is not installed" in environment.script(source)


def test_doctor_says_that_ours_is_active_and_what_it_hides(environment):
    other = str(environment.site / "deep_ep")
    entry, text = environment.doctor()
    assert (entry["active"], entry["other"]) == ("expertway", other)
    assert f"deep_ep   Expertway's is active, and hides {other}\n" in text and "set EXPERTWAY_DEEP_EP=0" in text
    environment.remove_other()
    entry, text = environment.doctor()
    assert entry == {"active": "expertway", "other": None, "switch": None}
    assert "deep_ep   Expertway's is active\n" in text


@pytest.mark.parametrize(
    ("removed", "variables", "switch"),
    [
        ([], {"EXPERTWAY_DEEP_EP": "0"}, "unset EXPERTWAY_DEEP_EP"),
        (["pth"], {}, "expertway_deep_ep.install()"),
        (["pth", "py"], {}, "pip install ./packages/expertway-deep-ep"),
    ],
    ids=["turned off", "not started", "not installed"],
)
def test_doctor_says_that_another_is_active_and_how_to_switch(environment, removed, variables, switch):
    for ending in removed:
        (environment.site / f"expertway_deep_ep.{ending}").unlink()
    other = str(environment.site / "deep_ep")
    entry, text = environment.doctor(**variables)
    assert (entry["active"], entry["other"]) == ("other", other) and switch in entry["switch"]
    assert f"deep_ep   another is active: {other}\n" in text and switch in text


def test_doctor_says_that_none_is_installed_and_how_to_opt_in(environment):
    environment.remove_other()
    for ending in ("pth", "py"):
        (environment.site / f"expertway_deep_ep.{ending}").unlink()
    entry, text = environment.doctor()
    assert (entry["active"], entry["other"]) == (None, None)
    assert "deep_ep   none is installed\n" in text and "pip install ./packages/expertway-deep-ep" in text

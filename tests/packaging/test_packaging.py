"""Builds the wheel and the command with clang, and uses them where there is no toolchain.

`scripts/check-install` does the slower checks, on the release wheel.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MISSING = [tool for tool in ("cargo", "clang", "readelf") if not shutil.which(tool)]
# Looking for pip as a module would make setuptools withdraw its distutils, which torch.compile needs.
MISSING += [name for name in ("maturin", "pip") if not any(importlib.metadata.distributions(name=name))]
C_RUNTIME = r"(libc|libm|libdl|libpthread|librt|libutil|libgcc_s|ld-linux[\w-]*)\.so\.\d"

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.slow,
    pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}"),
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def target():
    return Path(json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=ROOT))["target_directory"])


@pytest.fixture(scope="module")
def built(tmp_path_factory, target):
    """A folder with the wheel, the extension from inside it, and the `expertway` binary."""
    folder = tmp_path_factory.mktemp("built")
    # A target folder of its own keeps this build and the usual one from undoing each other. Unoptimised, it is quick.
    settings = {"CC": "clang", "RUSTFLAGS": "-Clinker=clang", "CARGO_TARGET_DIR": str(target / "clang")}
    settings |= {"CARGO_PROFILE_DEV_OPT_LEVEL": "0", "CARGO_PROFILE_DEV_DEBUG": "false"}
    options = {"cwd": ROOT, "env": os.environ | settings}
    run(sys.executable, "-m", "maturin", "build", "--profile=dev", "--auditwheel=skip", "--out", folder, **options)
    run("cargo", "build", "--package=expertway-cli", **options)
    shutil.copy(target / "clang/debug/expertway", folder)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        (folder / "extension").write_bytes(wheel.read("expertway/_native.abi3.so"))
    return folder


@pytest.mark.parametrize("name", ["extension", "expertway"])
def test_a_binary_built_by_clang_needs_only_the_c_runtime(built, name):
    # The only C code is the command's TLS library.
    assert name == "extension" or "clang version" in run("readelf", "--string-dump=.comment", built / name)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "--dynamic", built / name))
    assert needed and [library for library in needed if not re.fullmatch(C_RUNTIME, library)] == []
    # What must be found at load time comes from those libraries, which version their symbols, or from Python.
    undefined = re.findall(r"GLOBAL +\w+ +UND (\S+)", run("readelf", "--dyn-syms", "--wide", built / name))
    assert undefined and [symbol for symbol in undefined if not re.match(r"_?Py|\w+@(GLIBC|GCC)_", symbol)] == []


def test_the_wheel_builds_no_http_client_and_no_c_code():
    crates = run("cargo", "tree", "--package=expertway-py", "--edges=normal,build", "--prefix=none", cwd=ROOT).split()
    assert "expertway-cli" in crates and not {"cc", "hf-hub", "tokio"} & set(crates)


@pytest.fixture(scope="module")
def installed(built):
    """Runs the wheel's command, in a new environment that holds nothing else, with no program on PATH."""
    home, wheel = built / "home", next(built.glob("*-cp310-abi3-*.whl"))
    run(sys.executable, "-m", "venv", "--without-pip", home)
    options = {"cwd": home, "env": {"HOME": str(home), "PATH": str(home / "nothing")}}
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", wheel, **options)
    return lambda *args: json.loads(run(home / "bin/expertway", *args, "--json", **options))


def test_the_wheel_installs_and_runs_with_no_compiler(installed):
    (point,) = installed("bench", "--device=cpu", "--model=64x32x4x2", "--tokens=5")["points"]
    assert point["check"]["matches"]


def test_the_wheel_compiles_its_kernels_with_no_compiler_or_header(installed, target):
    found = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/lib/libnvrtc.so.*")]
    if not found:
        pytest.skip("needs NVRTC from one of NVIDIA's wheels")
    # Only the libraries are copied, away from the headers that lie beside them.
    folder = target / "clang/nvrtc"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for library in (found[0], *found[0].parent.glob("libnvrtc-builtins.so.*")):
        shutil.copy2(library, folder)
    # A kernel is compiled again only if its text, a header, or the compiler's path or date has changed.
    remember = "--remember", target / "clang/passed-compiles"
    report = installed("check", "--nvrtc", folder / found[0].name, "--arch=sm_90", "--sample", *remember)
    assert report["ok"] and report["cells"][0]["kernels"]

"""Pickles name classes and functions by module. Those that users have stored must outlast a move of the code."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import expertway as ew
from expertway._pickles import MOVED

SAVED = Path(__file__).parents[1] / "saved" / "0.1.0"


def in_a_fresh_process(program):
    command = [sys.executable, "-c", f"import sys, torch\n{program}"]
    subprocess.run(command, check=True, cwd=SAVED, env=os.environ | {"PYTHONPATH": ":".join(sys.path)})


@pytest.mark.parametrize(("module", "name"), MOVED)
def test_every_moved_name_is_found(module, name):
    if "transformers" in MOVED[module, name]:
        pytest.importorskip("transformers")
    found = pickle.loads(f"c{module}\n{name}\n.".encode())
    assert callable(found) and found.__name__ == name


def test_a_pickle_opens_before_expertway_is_imported():
    in_a_fresh_process(
        "assert 'expertway' not in sys.modules\n"
        "layer = torch.load('layers/int4.pickle.pt', weights_only=False)\n"
        "assert type(layer) is sys.modules['expertway'].MoE and layer.down.weight.format == 'int4'"
    )


def test_allowing_a_class_opens_its_earlier_files_with_weights_only():
    in_a_fresh_process(
        "import expertway as ew\n"
        "with torch.serialization.safe_globals([ew.QuantizedWeight, ew.Activation, ew.Cast, ew.AmaxHistory]):\n"
        "    assert torch.load('weights.pt')['mxfp4'].format == 'mxfp4'\n"
        "    assert torch.load('activations.pickle.pt')[0] == ew.Activation('relu2')\n"
        "    assert torch.load('casts.pickle.pt')['nvfp4'].format == 'nvfp4'\n"
        "    assert len(torch.load('history.pickle.pt').amaxes) == 4"
    )


def test_new_files_hold_only_these_names():
    """A private name that leaves this list needs a line in `MOVED`."""
    files = ["layers/int4", "layers/delayed", "casts", "history", "te/single"]
    torch.save([torch.load(SAVED / f"{name}.pickle.pt", weights_only=False) for name in files], file := io.BytesIO())
    file.seek(0)
    public = [ew.Activation, ew.AmaxHistory, ew.Cast, ew.MoE, ew.QuantizedWeight, ew.Recipe]
    assert {name for name in torch.serialization.get_unsafe_globals_in_checkpoint(file) if "expertway" in name} == {
        *(f"expertway.{cls.__name__}" for cls in public),
        "expertway.nn._held.HeldWeight",
        "expertway.nn._recipe_state._load",
        "expertway.nn._recipe_state._save",
        "expertway.te._linear.GroupedLinear",
    }

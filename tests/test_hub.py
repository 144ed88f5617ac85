"""Loading by hub id, from a mock hub on this machine and from the Hugging Face cache."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import expertway as ew
from checkpoints import BLOCK, assert_holds_layer_1, make_tensors, write
from packed_checkpoints import gptq, make_int4

pytestmark = pytest.mark.cpu
COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.path, self.headers["Authorization"]))
        name = self.path.rsplit("/", 1)[1]
        if hub.statuses:
            return self.answer(hub.statuses.pop(0))
        if not re.match(r"/(owner/model/resolve/\w+|storage)/", self.path) or not (hub.folder / name).exists():
            return self.answer(404)
        if name.endswith(".safetensors") and not self.path.startswith("/storage/"):
            # The hub keeps weights on another host. This one is the same server, by another name.
            return self.answer(302, {"Location": f"http://localhost:{hub.server_port}/storage/{name}"})
        data, headers = (hub.folder / name).read_bytes(), {"X-Repo-Commit": COMMIT}
        if name.endswith(hub.sends_whole):
            return self.answer(200, headers, data)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        headers["Content-Range"] = f"bytes {first + hub.shift}-{last + hub.shift}/{len(data)}"
        self.answer(206, headers, data[first + hub.shift : last + hub.shift + 1])

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        sent = body[: self.server.breaks_off_after]
        self.server.sent.append(len(sent))
        self.wfile.write(sent)
        self.close_connection = sent != body

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGINGFACE_", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.sent, server.statuses = tmp_path / "hub", [], [], []
        server.sends_whole, server.breaks_off_after, server.shift = (), None, 0
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load():
    return ew.MoE.from_pretrained("owner/model", layer=1)


def fill_cache(cache):
    repository = cache / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    return write(repository / "snapshots" / COMMIT, sharded=True)


@pytest.mark.parametrize("sharded", [False, True])
def test_only_the_layers_bytes_are_fetched_and_all_from_one_commit(hub, sharded):
    write(hub.folder, sharded=sharded)
    assert_holds_layer_1(load())
    layer_bytes = sum(tensor.nbytes for name, tensor in make_tensors().items() if name.startswith(BLOCK))
    assert layer_bytes < sum(hub.sent) < layer_bytes + 6000  # settings, index and headers
    later = [path for path, _ in hub.requests if "/resolve/" in path and "config" not in path]
    assert later and all(COMMIT in path and "c.safetensors" not in path for path in later)


def test_gptqs_own_settings_are_fetched_when_nothing_else_would_show_its_version(hub):
    for settings in (gptq(), gptq(checkpoint_format="gptq_v2")):
        config, tensors, plain = make_int4(settings)
        write(hub.folder, config | {"quantization_config": gptq()}, tensors)
        if "checkpoint_format" in settings:
            (hub.folder / "quantize_config.json").write_text(json.dumps(settings))
        assert_holds_layer_1(ew.MoE.from_pretrained("owner/model", layer=1, dtype=torch.float32), plain)


def test_the_token_goes_to_the_hub_and_not_to_where_it_redirects(hub, tmp_path, monkeypatch):
    def tokens_sent():
        hub.requests.clear()
        load()
        return {(path.split("/")[1], token) for path, token in hub.requests}

    write(hub.folder)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text("saved\n")
    assert tokens_sent() == {("owner", "Bearer saved"), ("storage", None)}
    monkeypatch.setenv("HF_TOKEN", "given")
    assert tokens_sent() == {("owner", "Bearer given"), ("storage", None)}


def test_cached_files_are_used_and_only_the_rest_are_fetched(hub, tmp_path, monkeypatch):
    snapshot = fill_cache(tmp_path / "home/hub")
    assert_holds_layer_1(load())
    assert not hub.requests

    write(hub.folder, sharded=True)
    (snapshot / "b.safetensors").unlink()
    assert_holds_layer_1(load())
    assert {path for path, _ in hub.requests} == {
        f"/owner/model/resolve/{COMMIT}/b.safetensors",
        "/storage/b.safetensors",
    }

    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ew.Error, match=r"cache has no b\.safetensors .* HF_HUB_OFFLINE"):
        load()
    fill_cache(tmp_path / "elsewhere")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    assert_holds_layer_1(load())
    assert not hub.requests


@pytest.mark.parametrize(("fault", "value"), [("statuses", [503]), ("breaks_off_after", 701), ("sends_whole", ".json")])
def test_a_passing_fault_is_overcome(hub, fault, value):
    write(hub.folder, sharded=True)
    setattr(hub, fault, value)
    assert_holds_layer_1(load())


@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [
        ("statuses", [404], "no config.json for it, and neither has the hub"),
        ("statuses", [401], "HTTP 401.* set HF_TOKEN"),
        ("statuses", [503] * 3, "HTTP 503"),
        ("breaks_off_after", 0, "broke off"),
        ("sends_whole", ".safetensors", "does not serve parts of files"),
        ("shift", 1, 'sent "bytes 1-1/'),
    ],
)
def test_a_lasting_fault_is_explained(hub, fault, value, message):
    write(hub.folder)
    setattr(hub, fault, value)
    with pytest.raises(ew.Error, match=f"owner/model.*{message}"):
        load()


def test_a_silent_hub_is_given_up(hub, monkeypatch):
    hub.shutdown()
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.1")
    with pytest.raises(ew.Error, match=r"cannot reach .*timeout"):
        load()

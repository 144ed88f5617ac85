"""Loading by hub id, from a mock hub on this machine and from the Hugging Face cache.

There are four ways in. `layer` is `ew.MoE`, `model` is `expertway.transformers`, and `command` is the Python package's
command line: these use huggingface_hub. `binary` is the command line that cargo builds, which uses hf-hub.
"""

import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import expertway as ew
from expertway._runtime import _tensors
from expertway.nn import _loading
from support.checkpoints import BLOCK, CONFIG, assert_holds_layer_1, decoded_state, make_fp8, make_tensors, write
from support.mock_hub import COMMIT, NEXT_COMMIT, Proxy, serve, serve_hub
from support.packed_checkpoints import awq, compressed, gptq, int4_module, make_int4, make_mxfp4
from support.ranks import on_ranks

pytestmark = pytest.mark.cpu
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target")) / "debug/expertway"
SECRET = "hf_secret"

every_way = pytest.mark.parametrize("way", ["layer", "model", "command", "binary"], indirect=True)
each_library = pytest.mark.parametrize("way", ["layer", "binary"], indirect=True)


@pytest.fixture
def setting(tmp_path, monkeypatch):
    """Sets a variable for new processes, and the constants that huggingface_hub has made of it in this one."""

    def set_variable(name, value):
        monkeypatch.setenv(name, str(value))
        if hasattr(constants, name):
            monkeypatch.setattr(constants, name, value)
        if name == "HF_ENDPOINT":
            monkeypatch.setattr(constants, "ENDPOINT", value)
            template = value + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        huggingface_hub.close_session()

    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        monkeypatch.setattr(constants, name, False)
    for name, path in (("HF_HOME", "home"), ("HF_HUB_CACHE", "home/hub"), ("HF_TOKEN_PATH", "home/token")):
        set_variable(name, str(tmp_path / path))
    # Otherwise huggingface_hub asks the hub for a list of tools to name in its user agent.
    set_variable("HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    yield set_variable
    huggingface_hub.close_session()


@pytest.fixture
def hub(tmp_path, setting):
    with serve_hub(tmp_path / "hub") as hub:
        setting("HF_ENDPOINT", hub.url)
        yield hub


def load(**options):
    return ew.MoE.from_pretrained("owner/model", layer=1, **options)


def write_model(folder, experts=4, layers=1):
    import transformers

    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": experts, "num_experts_per_tok": 2}
    transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes)).save_pretrained(folder)


@pytest.fixture
def way(request):
    """`write(folder)` makes a checkpoint, and `load(revision=)` loads it from the hub or raises an `ew.Error`."""

    def run(model="owner/model", **options):
        """Gives the line with the layer's error, and does not wait for its timing."""
        program = [BINARY] if request.param == "binary" else [sys.executable, "-m", "expertway"]
        arguments = ["run", f"--model={model}", "--layer=1", "--device=cpu", "--tokens=1"]
        arguments += [f"--{name}={value}" for name, value in options.items()]
        with subprocess.Popen([*program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as ran:
            if line := next((line for line in ran.stdout if "matches float64" in line), None):
                ran.kill()
                return line
            printed = ran.stderr.read()
        assert ran.returncode == 1 and "Traceback" not in printed, printed
        raise ew.Error(printed)

    if request.param == "binary" and not BINARY.exists():
        pytest.skip("needs `cargo build --package expertway-cli`")
    if request.param == "model":
        from expertway.transformers import from_pretrained

        return SimpleNamespace(name="model", write=write_model, load=lambda **o: from_pretrained("owner/model", **o))
    loader = load if request.param == "layer" else run
    return SimpleNamespace(name=request.param, write=lambda folder: write(folder, sharded=True), load=loader)


def assert_loads_layer_1(way, hub):
    if way.name == "layer":
        assert_holds_layer_1(way.load())
    else:
        assert way.load() == way.load(model=hub.folder)


def tokens_sent(hub):
    return {(request.server, request.token) for request in hub.requests}


def downloads(hub):
    """The requests for bytes of weights, of which each file's header takes two."""
    return sum(request.method == "GET" and request.path.startswith("/storage/") for request in hub.requests)


def layer_bytes(tensors):
    return sum(tensor.nbytes for name, tensor in tensors.items() if name.startswith(BLOCK))


def header_bytes(folder):
    files = [path.read_bytes() for path in folder.glob("*.safetensors")]
    settings = sum(path.stat().st_size for path in folder.glob("*.json"))
    return settings + sum(8 + int.from_bytes(data[:8], "little") for data in files)


@every_way
def test_the_token_goes_to_the_hub_and_not_to_another_port(hub, way, setting):
    way.write(hub.folder)
    setting("HF_TOKEN", SECRET)
    way.load()
    assert tokens_sent(hub) == {("hub", f"Bearer {SECRET}"), ("storage", None)}


@every_way
@pytest.mark.parametrize("implicit", [True, False])
def test_a_saved_token_is_sent_unless_that_is_disabled(hub, way, setting, tmp_path, implicit):
    way.write(hub.folder)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text("saved\n")
    if not implicit:
        setting("HF_TOKEN", SECRET)
        setting("HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    way.load()
    assert tokens_sent(hub) == {("hub", "Bearer saved" if implicit else None), ("storage", None)}


@pytest.mark.parametrize("way", ["layer", "model"], indirect=True)
@pytest.mark.parametrize(("token", "sent"), [("given", "Bearer given"), (True, f"Bearer {SECRET}"), (False, None)])
def test_the_token_argument_wins(hub, way, setting, token, sent):
    way.write(hub.folder)
    setting("HF_TOKEN", SECRET)
    setting("HF_HUB_DISABLE_IMPLICIT_TOKEN", token is not False)
    way.load(token=token)
    assert tokens_sent(hub) == {("hub", sent), ("storage", None)}


@every_way
def test_a_refusal_is_explained_without_the_token(hub, way, setting):
    setting("HF_TOKEN", SECRET)
    hub.refuse = lambda request: (401, {"X-Error-Message": f"{request.token} is wrong"})
    with pytest.raises(ew.Error, match=r"owner/model.*HTTP 401.* set HF_TOKEN") as caught:
        way.load()
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("way", ["layer", "model"], indirect=True)
def test_a_malformed_token_is_refused_without_being_shown(hub, way):
    with pytest.raises(ValueError, match="`token` is empty or has a space") as caught:
        way.load(token=SECRET + "\n")
    assert SECRET not in "".join(traceback.format_exception(caught.value)) and not hub.requests


def test_bad_arguments_are_refused_before_any_request(hub, tmp_path):
    for options, error, message in (
        ({"token": SECRET.encode()}, TypeError, "`token` is of type bytes, but"),
        ({"token": True}, ValueError, "there is no token"),
        ({"revision": 3}, TypeError, "`revision` is 3"),
        ({"revision": ""}, ValueError, '`revision` is ""'),
        ({"revision": "../main"}, ValueError, "must be a branch, tag or commit"),
    ):
        with pytest.raises(error, match=message):
            load(**options)
    with pytest.raises(ValueError, match="is a folder, which has no revisions"):
        ew.MoE.from_pretrained(write(tmp_path / "folder"), layer=1, revision="v2")
    assert not hub.requests


@every_way
def test_a_commit_during_a_load_changes_nothing(hub, way):
    way.write(hub.folder)
    way.write(hub.root / NEXT_COMMIT)
    hub.refuse = lambda request: hub.refs.update(main=NEXT_COMMIT) if len(hub.requests) > 1 else None
    way.load()
    assert hub.commits_sent == {COMMIT}


def load_in_turn(rank, url, home):
    constants.ENDPOINT, constants.HF_HUB_CACHE, constants.HF_TOKEN_PATH = url, home, f"{home}/token"
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    with rank.group(4, 8, 32, 2) as ep:
        for turn in range(rank.count):
            if turn == rank.number:
                router = load(ep=ep).router
            torch.distributed.barrier()
    assert router.any()


def test_ranks_load_one_commit_although_another_arrives_between_them(hub, tmp_path):
    write(hub.folder)
    write(hub.root / NEXT_COMMIT, tensors={name: torch.zeros_like(tensor) for name, tensor in make_tensors().items()})
    hub.refuse = lambda request: hub.refs.update(main=NEXT_COMMIT) if len(hub.requests) > 1 else None
    on_ranks(2, "cpu", load_in_turn, hub.url, str(tmp_path))
    assert hub.commits_sent == {COMMIT, NEXT_COMMIT}


@every_way
def test_a_revision_is_loaded(hub, way):
    way.write(hub.root / NEXT_COMMIT)
    hub.refs["refs/pr/1"] = NEXT_COMMIT
    way.load(revision="refs/pr/1")
    assert hub.commits_sent == {NEXT_COMMIT}
    with pytest.raises(ew.Error, match=r"owner/model.*revision"):
        way.load(revision="absent")


@pytest.mark.slow
@every_way
def test_a_rate_limit_is_waited_out(hub, way):
    way.write(hub.folder)
    hub.refuse = lambda request: (429, {"Retry-After": 3}) if len(hub.requests) == 1 else None
    way.load()
    assert hub.requests[1].time - hub.requests[0].time >= 3


@pytest.mark.parametrize("way", ["layer", "model", "binary"], indirect=True)
def test_a_rate_limit_on_the_weights_is_waited_out(hub, way):
    way.write(hub.folder)
    asked = []

    def refuse(request):
        if request.method == "GET" and request.path.startswith("/storage/"):
            asked.append(request.time)
            return (429, {"Retry-After": 2}) if len(asked) == 1 else None

    hub.refuse = refuse
    way.load()
    assert asked[1] - asked[0] >= 2


@every_way
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_proxy_is_used_beside_a_socks_proxy_for_the_rest(way, setting, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=hub"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with (
        serve_hub(tmp_path / "hub", tls) as hub,
        serve(Proxy, allowed=hub.ports, ports=set()) as proxy,
        serve(Proxy, allowed=(), ports=set()) as unused,
    ):
        way.write(hub.folder)
        setting("HF_ENDPOINT", hub.url)
        setting("SSL_CERT_FILE", certificate)
        setting("HTTPS_PROXY", proxy.url)
        setting("ALL_PROXY", unused.url.replace("http", "socks5"))
        way.load()
    assert hub.requests and {request.from_port for request in hub.requests} <= proxy.ports


def make_kimi(hidden=32, inner=32, experts=384):
    """Kimi K2's int4 layer: three tensors for each routed matrix, which a file groups by type, and 3,463 in all."""
    generator, settings = torch.Generator().manual_seed(0), compressed()
    tensors = {BLOCK + "gate.weight": torch.randn(experts, hidden, generator=generator).bfloat16()}
    tensors[BLOCK + "gate.e_score_correction_bias"] = torch.zeros(experts)
    tensors |= {f"model.layers.1.{name}_layernorm.weight": torch.ones(hidden) for name in ("input", "post_attention")}
    for projection, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
        own, values = int4_module(generator, settings, shape)
        tensors[f"{BLOCK}shared_experts.{projection}_proj.weight"] = values.half()
        for expert in range(experts):
            for end, tensor in own.items():
                tensors[f"{BLOCK}experts.{expert}.{projection}_proj.{end}"] = (
                    tensor.clone() if end == "weight_shape" else tensor.roll(expert)
                )
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "n_routed_experts": experts}
    return CONFIG | sizes | {"quantization_config": settings}, tensors


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    config, tensors = make_kimi()
    assert len(tensors) == 3463
    return write(tmp_path_factory.mktemp("kimi"), config, tensors), tensors


@every_way
def test_thousands_of_tensors_take_few_requests(hub, way, kimi):
    if way.name == "model":
        write_model(hub.folder, experts=384, layers=3)
    else:
        shutil.copytree(kimi[0], hub.folder)
    loaded = way.load()
    assert downloads(hub) <= 16 and sum(request.server == "hub" for request in hub.requests) <= 40
    if way.name == "layer":
        torch.testing.assert_close(
            loaded.state_dict(), ew.MoE.from_pretrained(kimi[0], layer=1).state_dict(), rtol=0, atol=0
        )


def test_a_rank_fetches_only_its_own_experts(hub, kimi):
    """In alphabetical order, experts 48 to 95 lie among those of other ranks."""
    shutil.copytree(kimi[0], hub.folder)
    own, models = range(48, 96), ("owner/model", kimi[0])
    remote, local = (_loading.open_layer(model, 1, revision=None, token=None) for model in models)
    assert (remote.commit, local.commit) == (COMMIT, None)
    hub.sent.clear()
    for name in ("gate_up", "down"):
        got, want = (
            _loading.read_weight(stored, name, _loading.AS_STORED, torch.float16, experts=own)
            for stored in (remote, local)
        )
        assert torch.equal(got.dequantize(), want.dequantize())
    needed = sum(tensor.nbytes for name, tensor in kimi[1].items() if any(f".experts.{e}." in name for e in own))
    assert sum(hub.sent) == needed and len(hub.sent) <= 48


def test_a_rank_fetches_only_its_share_of_stacked_experts(hub):
    config, tensors, plain = make_mxfp4()
    write(hub.folder, config, tensors)
    stored = _loading.open_layer("owner/model", 1, revision=None, token=None)
    hub.sent.clear()
    want = plain[BLOCK + "experts.down_proj"][1:3].mT
    got = torch.empty(want.shape)
    stored.read("down", 1, _tensors.view_of("down", got, -1))
    assert torch.equal(got, want)
    assert hub.sent and sorted(hub.sent) == [
        tensors[f"{BLOCK}experts.down_proj_{end}"][1:3].nbytes for end in ("scales", "blocks")
    ]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        pytest.param(lambda: (CONFIG, make_tensors()), {}, id="bf16"),
        pytest.param(lambda: (CONFIG, make_tensors()), {"quantize": "fp6"}, id="quantised"),
        pytest.param(make_fp8, {}, id="fp8"),
        pytest.param(lambda: make_fp8(1024, 128), {"quantize": "int4"}, id="fp8-requantised"),
        pytest.param(lambda: make_int4(gptq(desc_act=True)), {}, id="gptq"),
        pytest.param(lambda: make_int4(awq()), {}, id="awq"),
        pytest.param(make_mxfp4, {}, id="mxfp4"),
    ],
)
def test_only_the_layers_bytes_are_fetched_and_each_once(hub, make, options, sharded):
    config, tensors, *_ = make()
    write(hub.folder, config, tensors, sharded)
    got, want = load(**options), ew.MoE.from_pretrained(hub.folder, layer=1, **options)
    torch.testing.assert_close(decoded_state(got), decoded_state(want), rtol=0, atol=0)
    assert layer_bytes(tensors) < sum(hub.sent) <= layer_bytes(tensors) + header_bytes(hub.folder)
    assert downloads(hub) <= 16 and not any("c.safetensors" in request.path for request in hub.requests)


def test_gptqs_own_settings_are_fetched_when_nothing_else_would_show_its_version(hub):
    for settings in (gptq(), gptq(checkpoint_format="gptq_v2")):
        config, tensors, plain = make_int4(settings)
        write(hub.folder, config | {"quantization_config": gptq()}, tensors)
        if "checkpoint_format" in settings:
            (hub.folder / "quantize_config.json").write_text(json.dumps(settings))
        assert_holds_layer_1(load(dtype=torch.float32), plain)


@each_library
def test_cached_files_are_used_and_only_the_rest_are_fetched(hub, way, setting, tmp_path):
    repository = tmp_path / "home/hub/models--owner--model"
    snapshot = write(repository / "snapshots" / COMMIT, sharded=True)
    (repository / "refs").mkdir()
    for branch in ("main", "v1"):
        (repository / "refs" / branch).write_text(COMMIT)
    for options in ({}, {"revision": "v1"}, {"revision": COMMIT}):
        way.load(**options)
    assert not hub.requests

    shutil.copytree(snapshot, hub.folder)
    hub.refs["main"] = NEXT_COMMIT
    (snapshot / "b.safetensors").unlink()
    assert_loads_layer_1(way, hub)
    assert {request.path for request in hub.requests if request.server == "storage"} == {
        f"/{place}/{COMMIT}/b.safetensors" for place in ("moved", "storage")
    }

    hub.requests.clear()
    setting("HF_HUB_OFFLINE", True)
    with pytest.raises(ew.Error, match=r"cache has no b\.safetensors .* HF_HUB_OFFLINE"):
        way.load()
    shutil.copy(hub.folder / "b.safetensors", snapshot)
    setting("HF_HUB_CACHE", str(shutil.move(repository.parent, tmp_path / "elsewhere")))
    way.load()
    assert not hub.requests


@each_library
@pytest.mark.parametrize("fault", ["refuse", "breaks_off_after", "sends_whole"])
def test_a_passing_fault_is_overcome(hub, way, fault):
    way.write(hub.folder)
    faults = {
        "refuse": lambda request: (503,) * (len(hub.requests) == 1),
        "breaks_off_after": 701,
        "sends_whole": ".json",
    }
    setattr(hub, fault, faults[fault])
    hub.storage_names_commit = False
    assert_loads_layer_1(way, hub)
    assert sum(hub.sent) <= layer_bytes(make_tensors()) + header_bytes(hub.folder)


@each_library
@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [
        ("refuse", lambda request: (404,), "no config.json for it, and neither has the hub"),
        ("refuse", lambda request: (429, {"Retry-After": 0}), "HTTP 429"),
        ("refuse", lambda request: (200,), "does not answer as a hub does"),
        ("breaks_off_after", 0, "broke off"),
        ("sends_whole", ".safetensors", "does not serve parts of files"),
    ],
)
def test_a_lasting_fault_is_explained(hub, way, fault, value, message, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    way.write(hub.folder)
    setattr(hub, fault, value)
    with pytest.raises(ew.Error, match=f"owner/model.*{message}"):
        way.load()


def test_other_bytes_than_those_asked_for_are_refused(hub):
    write(hub.folder)
    hub.shift = 1
    with pytest.raises(ew.Error, match="does not serve parts of files"):
        load()


@each_library
def test_a_silent_hub_is_asked_again(hub, way, setting):
    way.write(hub.folder)
    setting("HF_HUB_DOWNLOAD_TIMEOUT", 1)
    hub.refuse = lambda request: len(hub.requests) == 1 and time.sleep(8)
    way.load()
    assert hub.requests[1].path == hub.requests[0].path and hub.requests[1].time - hub.requests[0].time < 8


def test_a_silent_hub_is_given_up(hub, setting, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    setting("HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    hub.refuse = lambda request: threading.Event().wait(1)
    with pytest.raises(ew.Error, match="cannot reach the hub: timed out"):
        load()


@pytest.mark.parametrize("downloads_before", [0, 2], ids=["header", "weights"])
def test_ctrl_c_ends_a_download_that_hangs(hub, downloads_before, request):
    # A shell's background jobs start with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    write(hub.folder)
    done = threading.Event()

    def refuse(request):
        if request.path.startswith("/storage/") and downloads(hub) == downloads_before + 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            done.wait(30)

    hub.refuse = refuse
    with pytest.raises(KeyboardInterrupt):
        load()
    assert time.monotonic() - hub.requests[-1].time < 5
    done.set()

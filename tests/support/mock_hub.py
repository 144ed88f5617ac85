"""A Hugging Face hub that has the model `owner/model`, its storage, and a proxy, all on this machine."""

import hashlib
import json
import re
import select
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

COMMIT, NEXT_COMMIT = "c0ffee" + "0" * 34, "decade" + "0" * 34


class Request(NamedTuple):
    server: str
    method: str
    path: str
    token: str | None
    time: float
    from_port: int


class Hub:
    """What the servers hold, how they misbehave, and what they were asked."""

    def __init__(self, root):
        self.root, self.folder, self.refs = root, root / COMMIT, {"main": COMMIT}
        self.requests, self.sent, self.commits_sent = [], [], set()
        # Gives a status and headers to answer a request with, or None.
        self.refuse = lambda request: None
        self.sends_whole, self.breaks_off_after, self.shift = (), None, 0
        # `snapshot_download` needs this of any port of the hub's host. The real hub's storage does not do it.
        self.storage_names_commit = True


class Quiet(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()


class Files(Quiet):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        token = self.headers["Authorization"]
        request = Request(self.server.role, self.command, path, token, time.monotonic(), self.client_address[1])
        hub.requests.append(request)
        if refusal := hub.refuse(request):
            return self.answer(*refusal)
        if path.startswith("/moved/"):
            return self.answer(302, {"Location": path.replace("/moved/", "/storage/")})
        found = re.fullmatch(r"/(storage|owner/model/resolve)/([^/]+)/(.+)", path)
        found = found or re.fullmatch(r"/api/models/owner/model/(revision|tree|paths-info)/([^/]+)()", path)
        if not found:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = map(unquote, found.groups())
        commit = hub.refs.get(revision, revision)
        if not (hub.root / commit).exists():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if name:
            return self.file(commit, name, is_hub=kind != "storage")
        files = [
            {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"}
            for f in (hub.root / commit).iterdir()
        ]
        if kind == "paths-info":
            asked = json.loads(body) if body.startswith("{") else parse_qs(body)
            files = [file for file in files if file["path"] in asked["paths"]]
        self.answer(200, {}, json.dumps({"id": "owner/model", "sha": commit} if kind == "revision" else files).encode())

    do_HEAD = do_POST = do_GET

    def file(self, commit, name, is_hub):
        hub, path = self.server.hub, self.server.hub.root / commit / name
        headers = {"X-Repo-Commit": commit} if is_hub or hub.storage_names_commit else {}
        if not path.exists():
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        size, tag = path.stat().st_size, f'"{hashlib.sha1(bytes(path)).hexdigest()}"'
        if is_hub and name.endswith(".safetensors"):
            # The storage is another port of the same host, and redirects once more.
            headers |= {"X-Linked-Size": size, "X-Linked-ETag": tag, "Location": f"{hub.storage}/moved/{commit}/{name}"}
            return self.answer(302, headers)
        headers["ETag"] = tag
        hub.commits_sent.add(commit)
        if not self.headers["Range"] or name.endswith(hub.sends_whole):
            return self.answer(200, headers, path.read_bytes(), is_file=True)
        first, last = (int(end or size - 1) + hub.shift for end in self.headers["Range"][6:].split("-"))
        with path.open("rb") as file:
            file.seek(first)
            data = file.read(last + 1 - first)
        self.answer(206, headers | {"Content-Range": f"bytes {first}-{last}/{size}"}, data, is_file=True)

    def answer(self, status, headers=None, body=b"", is_file=False):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            sent = body[: self.server.hub.breaks_off_after] if is_file else body
            self.server.hub.sent += [len(sent)] * is_file
            self.wfile.write(sent)
            self.close_connection = sent != body


class Proxy(Quiet):
    """Tunnels to the ports in `allowed`, and notes the ports that it connects from."""

    def do_CONNECT(self):
        port, self.close_connection = int(self.path.rpartition(":")[2]), True
        assert port in self.server.allowed
        with socket.create_connection(("127.0.0.1", port)) as onward:
            self.server.ports.add(onward.getsockname()[1])
            self.send_response(200)
            self.end_headers()
            other = {self.connection: onward, onward: self.connection}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)


@contextmanager
def serve(handler, tls=None, **attributes):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes, url=f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}")
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serve_hub(root, tls=None):
    hub = Hub(root)
    with serve(Files, tls, hub=hub, role="hub") as front, serve(Files, tls, hub=hub, role="storage") as storage:
        hub.url, hub.storage, hub.ports = front.url, storage.url, (front.server_port, storage.server_port)
        yield hub

"""Runs an engine's server on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import httpx


@contextlib.contextmanager
def served(command, variables, log, ready, seconds):
    """A client of the server that `command` starts on a free port. Its `log` must say `ready` within `seconds`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with log.open("w") as file, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        options = {"env": os.environ | variables, "stdout": file, "stderr": file, "start_new_session": True}
        server = subprocess.Popen([*command, f"--port={port}"], **options)
        try:
            deadline = time.monotonic() + seconds
            while ready not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield client
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()

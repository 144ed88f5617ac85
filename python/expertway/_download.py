"""Downloads from the Hugging Face hub with `huggingface_hub`: byte ranges for one layer, or a model's whole files.

The errors of requests quote no URL and nothing that a server sent, since either may hold a secret.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_url, set_client_factory, snapshot_download
from huggingface_hub.errors import LocalTokenNotFoundError
from huggingface_hub.utils import _http, build_hf_headers, http_backoff, http_stream_backoff, httpx

from ._native import Error, __version__

_LIBRARY: dict[str, Any] = {"library_name": "expertway", "library_version": __version__}
# As in huggingface_hub.
_RETRIES = 5


class Repository:
    """The requests that the native loader makes for one model. `Client`, in the crate, describes them."""

    def __init__(self, hub_id: str, token: str | bool | None) -> None:
        self._id = hub_id
        # Sizes and ranges count the bytes of a file, and not of a compressed answer.
        self._headers = _headers(token) | {"accept-encoding": "identity"}

    def commit(self, revision: str, name: str) -> str | None:
        headers = self._head(revision, name)
        return None if headers is None else headers.get("x-repo-commit", "")

    def size(self, commit: str, name: str) -> int | None:
        if (headers := self._head(commit, name)) is None:
            return None
        size = headers.get("x-linked-size") or headers.get("content-length", "")
        if not size.isdecimal():
            raise Error(f"HF_ENDPOINT does not answer as a hub does: it gives no size for {name}")
        return int(size)

    def read(self, commit: str, ranges: Sequence[tuple[str, int, int]]) -> list[bytearray]:
        # Unlike an executor, this pool does not wait for its threads after Ctrl-C.
        with _explained(), ThreadPool(len(ranges)) as pool:
            return pool.starmap(self._read_range, [(commit, *each) for each in ranges])

    def _head(self, revision: str, name: str) -> dict[str, str] | None:
        """The headers of a file's last answer, with the hub's own from before any redirect."""
        with _explained():
            url, timeout = hf_hub_url(self._id, name, revision=revision), constants.HF_HUB_DOWNLOAD_TIMEOUT
            response = http_backoff("HEAD", url, headers=self._headers, timeout=timeout, follow_redirects=True)
            if response.status_code == 404:
                return None
            response.raise_for_status()
        own = {key: value for hop in response.history for key, value in hop.headers.items() if key.startswith("x-")}
        return dict(response.headers) | own

    def _read_range(self, commit: str, name: str, start: int, end: int) -> bytearray:
        url, timeout = hf_hub_url(self._id, name, revision=commit), constants.HF_HUB_DOWNLOAD_TIMEOUT
        headers, data = self._headers | {"range": f"bytes={start}-{end - 1}"}, bytearray()
        with http_stream_backoff("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
            response.raise_for_status()
            is_range = response.headers.get("content-range", "").startswith(f"bytes {start}-{end - 1}/")
            # Some servers take ranges only for large files, and send a small one whole.
            is_whole = response.status_code == 200 and start == 0
            with suppress(httpx.TransportError):
                for chunk in response.iter_bytes() if is_range or is_whole else ():
                    data += chunk
                    if len(data) > end - start:
                        break
        if not (is_range or is_whole) or len(data) > end - start:
            raise Error("the hub does not serve parts of files; fetch the model with `hf download` first")
        return data


def snapshot(hub_id: str, **options: Any) -> str:
    """`snapshot_download`, which by itself sends the token to other ports and gives up on the API's first HTTP 429."""
    _headers(options.get("token"))
    retries = _RETRIES
    with _explained():
        if _keep_token_on_hub not in get_session().event_hooks["request"]:
            _add_request_hook()
        while True:
            try:
                return snapshot_download(hub_id, **_LIBRARY, **options)
            except OSError as error:
                response = _response(error)
                pause = response.headers.get("retry-after", "") if response and response.status_code == 429 else ""
                if not retries or not pause.isdecimal():
                    raise
            retries -= 1
            time.sleep(int(pause))


def _add_request_hook() -> None:
    """Adds it to the factory, the user's or the default, since the session is made anew after a refused connection."""
    make = _http._GLOBAL_CLIENT_FACTORY

    def make_with_hook() -> httpx.Client:
        client = make()
        client.event_hooks["request"].append(_keep_token_on_hub)
        return client

    set_client_factory(make_with_hook)


def _keep_token_on_hub(request: httpx.Request) -> None:
    """huggingface_hub takes any port of the hub's host for the hub. The requests of other libraries are left alone."""
    hub, url = httpx.URL(constants.ENDPOINT), request.url
    is_elsewhere = url.scheme not in (hub.scheme, "https") or (url.host == hub.host and url.port != hub.port)
    if is_elsewhere and request.headers.get("user-agent", "").startswith("expertway/"):
        request.headers.pop("authorization", None)


def _headers(token: str | bool | None) -> dict[str, str]:
    try:
        headers = build_hf_headers(token=token, **_LIBRARY)
    except LocalTokenNotFoundError:
        raise ValueError("`token` is True, but there is no token; set HF_TOKEN or run `hf auth login`") from None
    # httpx would refuse such a header, and quote it.
    sent = headers.get("authorization", "none").removeprefix("Bearer ")
    if not sent or not all("!" <= character <= "~" for character in sent):
        raise ValueError("`token` is empty or has a space or a character that is not printable ASCII; copy it again")
    return headers


def _response(error: BaseException) -> httpx.Response | None:
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        if (response := _response(error)) is None:
            reason = error.__cause__ if isinstance(error.__cause__, httpx.TransportError) else error
            raise Error(f"cannot reach the hub: {reason}" if isinstance(reason, httpx.HTTPError) else reason) from None
        if (status := response.status_code) in (401, 403):
            advice = "check the name, and for a private or gated model set HF_TOKEN"
            raise Error(f"the hub refused access (HTTP {status}); {advice}") from None
        advice = "; check the name and the revision" if status == 404 else ""
        raise Error(f"the hub answered HTTP {status}{advice}") from None

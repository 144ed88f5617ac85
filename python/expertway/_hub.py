"""Opens a layer of a model in a folder or on the Hugging Face hub."""

from __future__ import annotations

import os

from . import _native


def open_layer(
    folder_or_hub_id: str | os.PathLike[str], layer: int, *, revision: str | None, token: str | bool | None
) -> _native.StoredLayer:
    if not isinstance(revision, str | None):
        raise TypeError(f"`revision` is {revision!r}, but must be a string: a branch, tag or commit")
    if not isinstance(token, str | bool | None):
        raise TypeError(f"`token` is of type {type(token).__name__}, but must be a string, True, False or None")
    return _native.StoredLayer(os.path.expanduser(folder_or_hub_id), layer, revision, token)

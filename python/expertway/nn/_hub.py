"""Opens a layer of a model in a folder or on the Hugging Face hub."""

from __future__ import annotations

import os
from collections.abc import Callable

from .. import _native


def open_layer(
    folder_or_hub_id: str | os.PathLike[str],
    layer: int,
    *,
    revision: str | None,
    token: str | bool | None,
    agree: Callable[[str, str], str] | None = None,
) -> _native.StoredLayer:
    """`agree` takes a name for the revision, and the commit that this rank has found. It gives all ranks' commit."""
    if not isinstance(revision, str | None):
        raise TypeError(f"`revision` is {revision!r}, but must be a string: a branch, tag or commit")
    if not isinstance(token, str | bool | None):
        raise TypeError(f"`token` is of type {type(token).__name__}, but must be a string, True, False or None")
    source = os.path.expanduser(folder_or_hub_id)
    stored = _native.StoredLayer(source, layer, revision, token)
    commit = agree(f"{source}@{revision or 'main'}", stored.commit) if agree and stored.commit else stored.commit
    return stored if commit == stored.commit else _native.StoredLayer(source, layer, commit, token)

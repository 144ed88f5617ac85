"""Makes `deep_ep` another name for `expertway.deep_ep`.

A .pth file runs this whenever Python starts, so at the top it imports only what is loaded by then.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def install() -> None:
    """Puts the finder first on `sys.meta_path`, once. A `deep_ep` that is imported already stays."""
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)
    sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        if name == "deep_ep":
            return None if os.environ.get("EXPERTWAY_DEEP_EP") == "0" else _alias(name, _find_package())
        if name.startswith("deep_ep.") and getattr(sys.modules.get("deep_ep"), "__name__", "") == "expertway.deep_ep":
            return _find_submodule(name, path)
        return None


def _find_package() -> "ModuleSpec | None":
    """Finds `expertway.deep_ep` without importing `expertway`."""
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    parent = find_spec("expertway")
    folders = parent and parent.submodule_search_locations
    return PathFinder.find_spec("expertway.deep_ep", list(folders)) if folders else None


def _find_submodule(name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
    from importlib.util import find_spec

    if real := find_spec(f"expertway.{name}"):
        return _alias(name, real)
    # Returning None passes the question on, and the finder of an editable install would answer it from its own copy.
    later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
    if any(hasattr(finder, "find_spec") and finder.find_spec(name, path) for finder in later):
        raise ModuleNotFoundError(f"No module named {name!r} in Expertway's deep_ep", name=name)
    return None


def _alias(name: str, real: "ModuleSpec | None") -> "ModuleSpec":
    from importlib.machinery import ModuleSpec

    # Deriving from importlib.abc.Loader would import it at start-up.
    spec = ModuleSpec(name, _Loader())  # type: ignore[arg-type]
    if real:
        spec.origin, spec.has_location = real.origin, real.has_location
        spec.submodule_search_locations = real.submodule_search_locations
    return spec


class _Loader:
    """Hands over the real module itself: another thread could be left holding a placeholder."""

    def create_module(self, spec: "ModuleSpec") -> "ModuleType":
        from importlib import import_module

        try:
            module = import_module(f"expertway.{spec.name}")
        except ModuleNotFoundError as error:
            if error.name not in ("expertway", "expertway.deep_ep"):
                raise
            raise ModuleNotFoundError(
                f"expertway-deep-ep takes `deep_ep` from `{error.name}`, which is not installed. Install or upgrade "
                "expertway, or set EXPERTWAY_DEEP_EP=0 to use another deep_ep.",
                name=spec.name,
            ) from error
        self.real_spec = module.__spec__
        return module

    def exec_module(self, module: "ModuleType") -> None:
        # The import system has just replaced it with the alias's.
        module.__spec__ = self.real_spec

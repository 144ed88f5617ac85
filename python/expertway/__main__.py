"""The `expertway` command. It does not import PyTorch."""

import importlib.util
import signal
import sys

from . import _native


def _find_deep_ep() -> tuple[bool, bool, str | None]:
    """Whether expertway-deep-ep is installed, whether `import deep_ep` goes through it, and where another copy is."""
    installed, ours = importlib.util.find_spec("expertway_deep_ep") is not None, False
    for finder in sys.meta_path:
        spec = finder.find_spec("deep_ep", None) if hasattr(finder, "find_spec") else None
        if spec is None:
            continue
        if type(spec.loader).__module__ != "expertway_deep_ep":
            return installed, ours, next(iter(spec.submodule_search_locations or ()), spec.origin or repr(finder))
        ours = True
    return installed, ours, None


def _find_engines() -> list[tuple[str, str | None, list[str], bool, str]]:
    # Only `doctor` needs these, and they would slow the start of every command.
    from importlib import metadata

    from .sglang._seams import RELEASES as SGLANG_RELEASES
    from .vllm._seams import RELEASES as VLLM_RELEASES

    found = []
    for name, releases, plugin_group, switch in (
        ("vllm", list(VLLM_RELEASES), "vllm.general_plugins", "EXPERTWAY_VLLM=1"),
        ("sglang", list(SGLANG_RELEASES), "sglang.srt.plugins", "--moe-runner-backend expertway"),
    ):
        version = next((each.version for each in metadata.distributions(name=name)), None)
        has_entry_point = bool(metadata.entry_points(group=plugin_group, name="expertway"))
        found.append((name, version, releases, has_entry_point, switch))
    return found


def main() -> int:
    # Python's own handler would not act on Ctrl-C until the native code had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv, (_find_deep_ep(), _find_engines()) if "doctor" in sys.argv else None)


if __name__ == "__main__":
    sys.exit(main())

"""The `expertway` command. It does not import PyTorch."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would not act on Ctrl-C until the native code had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv)


if __name__ == "__main__":
    sys.exit(main())

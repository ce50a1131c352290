"""What the operating system offers."""

import os
import sys


def require_posix() -> None:
    if os.name != "posix":
        raise OSError(
            "Yatta needs fork, process groups and signals, which Windows does not have. "
            "Run it under WSL or in a Linux container."
        )


def has_linux_extras() -> bool:
    """Whether to use what only Linux has. The variable lets the tests take the portable path."""
    return sys.platform == "linux" and "_YATTA_PORTABLE" not in os.environ

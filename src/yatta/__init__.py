"""Yatta runs a service's risky work in supervised worker processes.

Every call ends, exactly once, with a result or an error that says why, and nothing is left behind.
"""

from yatta._platform import require_posix as _require_posix

_require_posix()

from yatta.runtime import *  # noqa: E402, F403
from yatta.runtime import __all__ as __all__  # noqa: E402

"""The limit on open descriptors, of which each connection and each worker takes some."""

from __future__ import annotations

import resource
from contextlib import suppress

# The hard limit can be a billion, and some programs close every possible descriptor as they start.
_ENOUGH = 65_536


def raise_descriptor_limit() -> None:
    """Raise the soft limit towards the hard one. Members and their workers inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # a sandbox may forbid it
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def connection_limit(other_descriptors: int) -> int:
    """How many connections a process may hold, if it has so many descriptors open besides.

    A quarter of what is free is kept for the app's files, and for replacing workers and members.
    """
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _ENOUGH if soft == resource.RLIM_INFINITY else soft
    return max((limit - other_descriptors) * 3 // 4, 1)

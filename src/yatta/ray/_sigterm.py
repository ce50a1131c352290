"""Keeps SIGTERM from Ray's native crash handler, which would abort a drain after three seconds."""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH = "RAY_DISABLE_FAILURE_SIGNAL_HANDLER"
_SIGACTION_BYTES = 512  # more than any platform's `struct sigaction`


@contextmanager
def crash_handler_disabled() -> Iterator[None]:
    """Import Ray inside this. It reads the switch once, as it is imported."""
    was_set = _SWITCH in os.environ
    os.environ.setdefault(_SWITCH, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_SWITCH]


@contextmanager
def sigterm_preserved() -> Iterator[None]:
    """Call `ray.init` inside this, in case the program imported Ray before the switch was set.

    It uses `sigaction`, because `signal.signal` works only on the main thread.
    """
    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    handler = signal.getsignal(signal.SIGTERM)
    sigaction(signal.SIGTERM, None, action)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is handler:  # or the program has set a new one since
            sigaction(signal.SIGTERM, action, None)

"""Gives each task `ContextVar`s of its own, which start as the worker's set-up left them."""

from __future__ import annotations

import threading
from contextvars import Context, copy_context

_UNSET = object()


class BaseVariables:
    """The values that imports and `setup` hooks have set. Each task runs in a copy of `context`."""

    def __init__(self) -> None:
        # It is replaced and never changed, so any thread may copy it.
        self.context = copy_context()
        self._lock = threading.RLock()

    def keep_changes(self, before: Context, after: Context) -> None:
        """Let every later task see what was set between these two snapshots."""
        with self._lock:
            context = self.context.copy()
            for variable, value in after.items():
                if before.get(variable, _UNSET) is not value:
                    context.run(variable.set, value)
            self.context = context

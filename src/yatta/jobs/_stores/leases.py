"""Which hosts are alive, and what each of them can run."""

from __future__ import annotations

import json
from typing import Protocol

from yatta.jobs._rows import Name, parsed

# A host's handlers. One maps to True while every place that could run it is waiting for a job.
Handlers = dict[Name, bool]


class Leases(Protocol):
    """One host's entry among those that are alive. One thread uses it at a time."""

    def register(self, host: str, lease_ms: float, handlers: Handlers) -> None: ...

    def renew(self, host: str, lease_ms: float, handlers: Handlers) -> bool:
        """False if the others have already taken this host for dead."""

    def unregister(self, host: str) -> None: ...

    def close(self) -> None: ...


def handlers_to_json(handlers: Handlers) -> str:
    return json.dumps([[*name, is_blocked] for name, is_blocked in handlers.items()])


def handlers_from_json(text: str | None) -> Handlers | None:
    """None if the text is corrupt, or was read while its host was writing it."""
    try:
        return {(graph_id, name): is_blocked for graph_id, name, is_blocked in parsed(text)}  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        return None

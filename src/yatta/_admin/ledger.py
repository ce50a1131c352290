"""The totals of a service. They only grow: a member that goes leaves its last report behind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from operator import itemgetter
from time import time

from yatta._admin.report import Data, total
from yatta.runtime._control import MAX_INCIDENTS, OTHER

MAX_NAMES = 2048  # of handlers. Each member has a limit, but every new one may add more


class Ledger:
    def __init__(self) -> None:
        self._names: set[tuple[str, str]] = set()
        self._living: dict[Hashable, Data] = {}
        self._departed = _combine([])

    def record(self, pid: int, report: Data) -> None:
        self._living[pid] = {
            "handlers": [self._named(each) for each in report["handlers"]],
            "incidents": [each | {"member": pid} for each in report["incidents"]],
            "incident_counts": report["incident_counts"],
        }

    def close(self, pid: int) -> None:
        if last := self._living.pop(pid, None):
            self._departed = _combine([self._departed, last])

    def note(self, kind: str, pid: int, cause: str) -> None:
        """Record an incident of a member itself, which is in no report that it sends."""
        incident = {"time": time(), "kind": kind, "member": pid, "worker_id": None}
        incident |= {"cause": cause, "stack": None}
        report = {"handlers": [], "incidents": [incident], "incident_counts": {kind: 1}}
        self._departed = _combine([self._departed, report])

    def totals(self) -> Data:
        return _combine([self._departed, *self._living.values()])

    def _named(self, handler: Data) -> Data:
        name = handler["subsystem"], handler["handler"]
        if len(self._names) < MAX_NAMES:
            self._names.add(name)
        return handler if name in self._names else handler | {"subsystem": OTHER, "handler": OTHER}


def _combine(accounts: Iterable[Data]) -> Data:
    handlers, incidents, counts = [], [], Counter[str]()
    for account in accounts:
        handlers += account["handlers"]
        incidents += account["incidents"]
        counts.update(account["incident_counts"])
    return {
        "handlers": total(handlers),
        "incidents": sorted(incidents, key=itemgetter("time"))[-MAX_INCIDENTS:],
        "incident_counts": dict(counts),
    }

"""The totals of a service. They only grow: a member that goes leaves its last report behind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from time import time

from yatta._admin import events
from yatta._admin.report import Data, combine_totals
from yatta._admin.timeline import Timeline
from yatta.runtime._control import OTHER

# Of handlers, and of their exceptions. Each member has a limit, but every new one may add more.
MAX_NAMES = 2048


@dataclass
class _Account:
    """What has been taken from the reports of one living member."""

    totals: Data = field(default_factory=lambda: combine_totals([]))
    noted: Counter[str] = field(default_factory=Counter)  # incidents in the timeline, by kind
    pools: dict[str, str] = field(default_factory=dict)  # by worker id
    restarts: Counter[str] = field(default_factory=Counter)  # by worker id
    cut_short: dict[str, int] = field(default_factory=dict)


class Ledger:
    """Keeps the totals, and puts each incident in `timeline` once."""

    def __init__(self, clock: Callable[[], float] = time) -> None:
        self._clock = clock
        self.timeline = Timeline()
        self.memory_kills = 0
        self.restarts = Counter[str]()  # of workers, by pool
        self._handler_names: set[tuple[str, ...]] = set()
        self._exception_names: set[tuple[str, ...]] = set()
        self._living: dict[int, _Account] = {}
        self._departed = combine_totals([])

    def record(self, pid: int, report: Data) -> None:
        totals = {
            "handlers": [self._bounded(each) for each in report["handlers"]],
            "incidents": [each | {"member": pid} for each in report["incidents"]],
            "incident_counts": report["incident_counts"],
        }
        account = self._living.setdefault(pid, _Account())
        self._count_restarts(account, report["workers"])
        self._note_incidents(account, totals)
        account.totals, account.cut_short = totals, report.get("cut_short", {})

    def close(self, pid: int) -> None:
        if account := self._living.pop(pid, None):
            self._departed = combine_totals([self._departed, account.totals])
            if account.cut_short:
                self.timeline.note(self._clock(), events.of_drain(pid, account.cut_short))

    def note(self, kind: str, pid: int, cause: str) -> None:
        """Record an incident of a member itself, which is in no report that it sends."""
        now = self._clock()
        incident = {"time": now, "kind": kind, "member": pid, "worker_id": None}
        incident |= {"cause": cause, "stack": None}
        incident |= {"subsystem": None, "handler": None, "is_over_memory": False}
        report = {"handlers": [], "incidents": [incident], "incident_counts": {kind: 1}}
        self._departed = combine_totals([self._departed, report])
        self.timeline.note(now, events.of_member(kind, cause))

    def totals(self) -> Data:
        return combine_totals([self._departed, *(each.totals for each in self._living.values())])

    def _bounded(self, handler: Data) -> Data:
        name = handler["subsystem"], handler["handler"]
        if not _admit(self._handler_names, name):
            name = OTHER, OTHER
        exceptions = Counter[str]()
        for type_name, count in handler["exceptions"].items():
            is_known = _admit(self._exception_names, (*name, type_name))
            exceptions[type_name if is_known else OTHER] += count
        return handler | {"subsystem": name[0], "handler": name[1], "exceptions": dict(exceptions)}

    def _count_restarts(self, account: _Account, workers: Iterable[Data]) -> None:
        for worker in workers:
            account.pools[worker["id"]] = pool = worker["pool"]
            more = max(worker["restarts"] - account.restarts[worker["id"]], 0)
            account.restarts[worker["id"]] += more
            if pool in self.restarts or len(self.restarts) < MAX_NAMES:
                self.restarts[pool] += more

    def _note_incidents(self, account: _Account, totals: Data) -> None:
        identify = itemgetter("time", "worker_id")
        known = set(map(identify, account.totals["incidents"]))
        for incident in totals["incidents"]:
            if identify(incident) not in known:
                pool = account.pools.get(incident["worker_id"], incident["worker_id"])
                self.timeline.note(incident["time"], events.of_incident(incident, pool))
                self.memory_kills += incident["is_over_memory"]
                account.noted[incident["kind"]] += 1
        # A report lists only the latest incidents, but it counts them all.
        for kind, missed in (Counter[str](totals["incident_counts"]) - account.noted).items():
            self.timeline.note(self._clock(), events.of_unlisted_incidents(kind), missed)
            account.noted[kind] += missed


def _admit(names: set[tuple[str, ...]], name: tuple[str, ...]) -> bool:
    if len(names) < MAX_NAMES:
        names.add(name)
    return name in names

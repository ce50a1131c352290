"""A runtime's metrics, for `prometheus_client`."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from prometheus_client import registry
from prometheus_client.core import Metric

from yatta._admin import families, report
from yatta._admin.ledger import Ledger
from yatta.runtime import Runtime
from yatta.runtime._control import documented

__all__ = ["Collector"]


class Collector(registry.Collector):
    """Exposes a runtime's metrics to `prometheus_client`.

    Register it with `REGISTRY.register(Collector(runtime))`. Any thread may scrape it.
    """

    def __init__(self, runtime: Runtime) -> None:
        if not isinstance(runtime, Runtime):
            raise TypeError(f"runtime must be made by create_runtime(), and {runtime!r} was not")
        self._runtime = runtime
        self._ledger = Ledger()  # counts memory kills and restarts, which a report does not
        self._lock = threading.Lock()

    def collect(self) -> Iterable[Metric]:
        return self._families([self._runtime])

    def describe(self) -> Iterable[Metric]:
        """Name the metrics, so that a registry refuses a second collector that would clash."""
        return self._families([])

    def _families(self, runtimes: list[Runtime]) -> Iterable[Metric]:
        with self._lock:
            latest = report.describe(runtimes)
            if runtimes:
                self._ledger.record(0, latest)
            pools = report.combine_pools([latest], self._ledger.restarts)
            counted = {"pools": pools, "memory_kills": self._ledger.memory_kills}
        latest["handlers"] = list(map(documented, latest["handlers"]))
        return families.of_runtime(latest | counted)

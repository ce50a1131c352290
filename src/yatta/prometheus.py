"""A runtime's metrics, for `prometheus_client`."""

from __future__ import annotations

from collections.abc import Iterable

from prometheus_client import registry
from prometheus_client.core import Metric

from yatta._admin import families, report
from yatta.runtime import Runtime

__all__ = ["Collector"]


class Collector(registry.Collector):
    """Exposes a runtime's metrics to `prometheus_client`.

    Register it with `REGISTRY.register(Collector(runtime))`. Any thread may scrape it.
    """

    def __init__(self, runtime: Runtime) -> None:
        if not isinstance(runtime, Runtime):
            raise TypeError(f"runtime must be made by create_runtime(), and {runtime!r} was not")
        self._runtime = runtime

    def collect(self) -> Iterable[Metric]:
        return families.of_runtime(report.describe([self._runtime]))

    def describe(self) -> Iterable[Metric]:
        """Name the metrics, so that a registry refuses a second collector that would clash."""
        return families.of_runtime(report.describe([]))

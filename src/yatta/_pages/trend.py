"""Whether each handler's backlog is growing. It is told the time."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

_WINDOW_S = 60.0
_MIN_SPAN_S = 1.0


class Trends:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, Mapping[str, int]]] = deque()

    def note(self, time: float, due: Mapping[str, int]) -> dict[str, float | None]:
        """How many more jobs are due each minute, over the last one. None until that is known."""
        self._readings.append((time, due))
        while self._readings[0][0] < time - _WINDOW_S:
            self._readings.popleft()
        began, before = self._readings[0]
        if time - began < _MIN_SPAN_S:
            return dict.fromkeys(due)
        return {name: (due[name] - before.get(name, 0)) * 60 / (time - began) for name in due}

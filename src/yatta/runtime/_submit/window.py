"""How many calls a caller that has endless work should keep in flight."""

from __future__ import annotations

from yatta._core.task import Route

_AHEAD_S = 0.02  # of queued work for each worker
_MOST_AHEAD = 512


def window(route: Route, finished: int) -> int:
    """One for each place in the pool, and more as calls finish and turn out to be quick."""
    pool = route.subsystem.pool
    workers = len(pool.slots)
    places = min(workers * pool.concurrency, route.subsystem.policy.max_concurrency)
    ahead = min(int(_AHEAD_S / route.cost_s), _MOST_AHEAD) * workers
    return places + min(ahead, finished)

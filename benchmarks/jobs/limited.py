"""Yatta's jobs that have limits."""

from benchmarks.jobs import handlers
from yatta.jobs import Limit, job


@job(limit=Limit("naps", running=handlers.LIMITED_NAPS))
async def nap(number: int) -> None:
    await handlers.nap(number)


@job(limit=Limit("rare", rate=1, per_ms=3_600_000))
def rare(number: int) -> None:
    """All but the first of its jobs are held."""

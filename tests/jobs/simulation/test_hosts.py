"""Seeded runs of several hosts under faults, with the invariants checked after every step."""

import os
from collections import Counter

import pytest

from jobs.simulation.world import World
from yatta.db import DatabaseError
from yatta.jobs import _lease, _passes, _rounds, _upkeep, _writer


@pytest.fixture
def simulate(monkeypatch):
    note_failure = _passes.Passes._note_failure

    def survive_only_the_databases_errors(passes, error):
        if not isinstance(error, DatabaseError):
            raise error
        note_failure(passes, error)

    monkeypatch.setattr(_passes.Passes, "_note_failure", survive_only_the_databases_errors)
    monkeypatch.setattr(_passes._log, "disabled", True)

    def simulate(seeds):
        seen = Counter()
        for seed in seeds:
            world = World(seed)
            for module in _lease, _passes, _rounds, _upkeep, _writer:
                monkeypatch.setattr(module, "monotonic", world.monotonic)
            monkeypatch.setattr(_rounds, "_jitter", world.random.random)
            try:
                for _ in range(2_000):
                    world.step()
                    world.check()
                world.settle()
                world.check()
            except Exception as error:
                error.add_note(f"The seed is {seed}.")
                raise
            seen += world.seen
        return seen

    return simulate


def test_the_promises_hold_under_faults(simulate):
    seen = simulate(range(12))
    assert seen.keys() >= {
        "deleted", "tick", "host lost", "overlap after a freeze", "running to waiting",
        "running to failed", "running to cancelled", "cancelled to waiting", "waiting to done",
    }  # fmt: skip


@pytest.mark.skipif("YATTA_SOAK" not in os.environ, reason="set YATTA_SOAK=1")
@pytest.mark.timeout(0)
def test_soak_the_promises_hold_for_many_seeds(simulate):
    print(simulate(range(12, 2_000)))

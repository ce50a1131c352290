"""Seeded runs of several hosts under faults, with the invariants checked after every step."""

import os
from collections import Counter
from contextlib import closing

import pytest

from jobs.simulation.world import World
from jobs.tools import is_postgres
from yatta.db import DatabaseError
from yatta.jobs import _loop


@pytest.fixture
def simulate(monkeypatch, database):
    note_failure = _loop.DatabaseLoop._note_failure

    def survive_only_the_simulated_errors(loop, error):
        if not isinstance(error, DatabaseError) or "Cannot use" in str(error):
            raise error
        note_failure(loop, error)

    monkeypatch.setattr(_loop.DatabaseLoop, "_note_failure", survive_only_the_simulated_errors)
    monkeypatch.setattr(_loop._log, "disabled", True)

    def simulate(seeds):
        seen = Counter()
        for seed in seeds:
            world = World(seed, database)
            try:
                with closing(world.database):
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


@pytest.mark.timeout(600)  # on PostgreSQL it waits for very many round trips
def test_the_promises_hold_under_faults(simulate):
    assert simulate(range(6)).keys() >= {
        "deleted", "tick", "host lost", "running to waiting", "running to failed",
        "running to cancelled", "cancelled to waiting", "suspect", "bystander", "poison charged",
        "held", "duplicate under follow", "duplicate under replace", "parked", "expired",
        "on_failure", "at the cap", "at the rate", "in order", "workflow done", "revived", "final",
    }  # fmt: skip


@pytest.mark.skipif("YATTA_SOAK" not in os.environ, reason="set YATTA_SOAK=1")
@pytest.mark.timeout(0)
def test_soak_the_promises_hold_for_many_seeds(simulate, database):
    seen = simulate(range(6, 40 if is_postgres(database) else 200))
    print(seen)
    assert seen.keys() >= {"overlap after a freeze", "waiting to done"}

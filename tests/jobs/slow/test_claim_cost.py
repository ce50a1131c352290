"""What a host does for each job costs the same, however many others there are.

The cost is counted, not timed: in steps of SQLite's machine, and in pages that PostgreSQL reads.
"""

from contextlib import closing, contextmanager

import pytest

from jobs.tools import ECHO, connect, is_postgres, sql
from yatta.jobs._filter import Filter
from yatta.jobs._options import JobOptions
from yatta.jobs._rows import AttemptReport, Verdict, head_of
from yatta.jobs._stores.location import store_maker

FEW, MANY = 1_000, 100_000
DAY_MS = 86_400_000
CROWDS = {
    "waiting behind": {},
    "waiting, all due at once": {"run_at": 10},
    "waiting for another handler": {"handler": "'a'", "run_at": 0},
    "waiting with a lower priority": {"priority": -1, "run_at": 0},
    "delayed with a higher priority": {"priority": 1, "run_at": 2**61},
    "held behind their keys": {"run_at": 0, "hold": "'unique'", "unique_key": "'key ' || n"},
    "done": {"state": "'done'", "run_at": 0, "ended_at": 2**61},
    "failed": {"state": "'failed'", "run_at": 0, "ended_at": 2**61},
}
PAGES = (
    "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class "
    "WHERE relnamespace = current_schema::regnamespace"
)


@pytest.fixture
def store(database):
    with closing(store_maker(database)()) as store:
        with store.transaction(writes=True):
            pass
        yield store


def add(database, count, first=1, **changes):
    values = {
        "state": "'waiting'", "claims": 0, "attempt": 0, "attempts_left": 4, "run_at": "10 + n",
        "graph_id": "'work'", "handler": "'echo'", "priority": 0, "max_attempts": 4,
        "backoff_ms": 0, "enqueued_at": 0, "arguments": "'[[],{}]'",
    } | changes  # fmt: skip
    sql(
        database,
        f"INSERT INTO yatta_jobs ({', '.join(values)}) WITH RECURSIVE numbers (n) AS "
        f"(SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {first + count - 1}) "
        f"SELECT {', '.join(map(str, values.values()))} FROM numbers",
    )


@contextmanager
def counted(store, database, costs, name):
    if is_postgres(database):
        [(before,)] = store._connection.execute(PAGES)
        yield
        costs[name] = int(store._connection.execute(PAGES).fetchone()[0] - before)
    else:
        steps = []
        store._db.set_progress_handler(lambda: steps.append(None), 1)
        yield
        store._db.set_progress_handler(None, 1)
        costs[name] = len(steps)


def costs_of_a_round(store, database):
    costs = {}
    with store.transaction(writes=True):
        with counted(store, database, costs, "poll"):
            [head] = (each for each in store.heads() if each[:3] == (*ECHO, 0))
        with counted(store, database, costs, "claim"):
            claimed, _ = store.claim(head, "host", 10, 10)
        assert len(claimed) == 10
        with counted(store, database, costs, "upkeep"):
            assert (store.survey()[0], len(store.held_by("host"))) == ({"host"}, 10)
            assert store.prunable(DAY_MS, 1000) == []
        for name, verdict, jobs in (
            ("success", Verdict.SUCCEEDED, claimed[:5]),
            ("failure", Verdict.GAVE_UP, claimed[5:]),
        ):
            with counted(store, database, costs, name):
                store.settle([AttemptReport(*job[:2], verdict) for job in jobs], lambda: 0)
        assert store.held_by("host") == {}
        unique = JobOptions().overridden(unique=str(store.time)).new_job(ECHO, [], {})
        with counted(store, database, costs, "enqueue"):
            [front] = store.insert([unique]).rows
        store.claim(head_of(front), "other", 1, 1)
        [behind] = store.insert([unique]).rows
        with counted(store, database, costs, "release"):
            store.settle([AttemptReport(front.id, 1, Verdict.SUCCEEDED)], lambda: 0)
            store.admit_by_key()
        assert (behind.hold, store.get([behind.id])[behind.id].hold) == ("unique", None)
        with counted(store, database, costs, "list"):
            assert store.newest(Filter(("cancelled",)), 2**62, 50) == []
    return costs


@pytest.mark.parametrize("crowd", CROWDS)
def test_a_round_costs_the_same_among_many_jobs(store, database, crowd):
    add(database, 100, run_at=10)
    add(database, FEW, **CROWDS[crowd])
    few = costs_of_a_round(store, database)
    add(database, MANY - FEW, first=FEW + 1, **CROWDS[crowd])
    for _ in "without statistics", "with them":
        many = costs_of_a_round(store, database)
        print(crowd, few, many)
        # An index that is a level deeper costs PostgreSQL one page more for each search, and with
        # statistics its planner reads a few at the ends of one. A scan would read thousands.
        factor, extra = (2, 30) if is_postgres(database) else (1.1, 0)
        assert {n for n in few if not 0 < many[n] <= factor * few[n] + extra} == set()
        sql(database, "ANALYZE yatta_jobs")


def test_an_old_snapshot_does_not_slow_claims(postgres):
    """It keeps PostgreSQL from removing the index entries of jobs that have long been claimed."""
    costs = {}
    with closing(store_maker(postgres)()) as store, connect(postgres) as elsewhere:
        with store.transaction(writes=True):
            pass
        add(postgres, MANY // 2)
        elsewhere.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        elsewhere.execute("SELECT 1")
        for name, ended in ("few", 10), ("many", MANY // 2 - 100):
            sql(postgres, f"UPDATE yatta_jobs SET state = 'done' WHERE id <= {ended}")
            with store.transaction(writes=True):
                [head] = store.heads()
                with counted(store, postgres, costs, name):
                    assert len(store.claim(head, "host", 10, 10)[0]) == 10
    assert costs["many"] <= 2 * costs["few"]

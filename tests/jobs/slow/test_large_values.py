"""Arguments and results of the greatest size, and more of them than a statement could carry."""

import yatta
from jobs.tools import ECHO, connect, is_postgres, sql, until

SAME = yatta.ref("work", "same")
COUNT = 300  # a `jsonb` array stops at 256 MiB
COLUMNS = (
    "state, claims, attempt, attempts_left, run_at, graph_id, handler, priority, "
    "max_attempts, backoff_ms, enqueued_at, arguments"
)
STATES = "SELECT state, attempt, count(*) FROM yatta_jobs GROUP BY 1, 2"


def copy_the_job(database, count):
    """The same as more calls of `enqueue`, but sooner."""
    sql(
        database,
        f"INSERT INTO yatta_jobs ({COLUMNS}) WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL "
        f"SELECT n + 1 FROM numbers WHERE n < {count}) SELECT {COLUMNS} FROM yatta_jobs, numbers",
    )


async def test_arguments_that_are_slow_to_parse_stop_nothing(database, client, host, caplog):
    """To parse them all inside the claim would outlast `idle_in_transaction_session_timeout`."""
    large = await client.enqueue(SAME, value := [1.2345678901234567e-300] * 43_000)
    copy_the_job(database, 199)
    small = await client.options(priority=100).enqueue(ECHO)
    await host()
    await client.wait(small.id)
    assert await client.wait(large.id) == value
    assert "keep trying" not in caplog.text


async def test_large_results_that_have_piled_up_are_all_stored(
    database, client, host, start, tmp_path, caplog
):
    large = yatta.define_subsystem("large", "jobs.slow.large_handlers", workload="io")
    runtime = await start(large, cpu_workers=0, io_workers=1)
    go = tmp_path / "go"
    made = await client.enqueue_many(yatta.ref("large", "large_result"), [str(go)] * COUNT)
    jobs = await host(runtime)
    await until(lambda: sql(database, STATES) == [("running", 1, COUNT)])
    producer = jobs._shared.thread.loop().host.producer
    with connect(database) as db:
        db.execute("LOCK yatta_jobs IN SHARE MODE" if is_postgres(database) else "BEGIN IMMEDIATE")
        go.touch()
        await until(lambda: not producer.held)
    await until(lambda: not sql(database, "SELECT 1 FROM yatta_jobs WHERE state = 'running'"))
    assert sql(database, STATES) == [("done", 1, COUNT)]
    assert len(await client.wait(made[-1].id)) == 2**20 - 100
    assert len(await client.list(limit=1000)) == COUNT
    assert "keep trying" not in caplog.text

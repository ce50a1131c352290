"""Workers that each hold something scarce. A lock file stands in for a GPU."""

import asyncio

import pytest

import yatta
from support import batching
from support.batching import whoami


def on_devices(folder, count=1, **options):
    return yatta.define_subsystem(
        "model",
        "support.batching",
        workload="dedicated",
        setup="take_the_device",
        workers=count,
        env=[{"DEVICE": str(folder / f"gpu{index}")} for index in range(count)],
        **options,
    )


async def test_each_worker_has_its_own_env_and_knows_its_place(start, tmp_path):
    runtime = await start(on_devices(tmp_path, 2), cpu_workers=0)
    assert [each[:4] for each in await runtime.broadcast(whoami)] == [
        ("model-1", 0, "dedicated", str(tmp_path / "gpu0")),
        ("model-2", 1, "dedicated", str(tmp_path / "gpu1")),
    ]
    with pytest.raises(RuntimeError, match="only in a worker"):
        yatta.current_worker()


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_an_exclusive_successor_never_meets_its_predecessor(
    start, tmp_path, door, concurrency
):
    options = {"max_tasks_per_worker": 2, "kill_grace_ms": 10, "concurrency": concurrency}
    runtime = await start(on_devices(tmp_path, exclusive=True, **options), cpu_workers=0)
    answers = await asyncio.gather(*(runtime.submit(whoami) for _ in range(6)))
    assert len({each[-1] for each in answers}) == 3
    stuck = runtime.submit(batching.hold_stubbornly, door.path)
    visitor = await door.arrival()
    stuck.cancel()
    await visitor.leaves()
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.run(batching.segfault)
    await runtime.run(whoami)
    assert [each.kind for each in runtime.get_metrics().incidents] == ["kill", "crash"]


async def test_a_reader_who_leaves_costs_no_reload_but_the_deadline_still_holds(
    start, tmp_path, door
):
    model = on_devices(tmp_path, on_timeout="kill", on_cancel="abandon", kill_grace_ms=0)
    runtime = await start(model, cpu_workers=0)
    async with runtime.stream(batching.tokens, door.path) as tokens:
        pid = await anext(tokens)
        visitor = await door.arrival()
        visitor.release()
    assert (await runtime.run(whoami))[-1] == pid
    stuck = runtime.options(timeout_ms=500).submit(batching.hold_stubbornly, door.path)
    visitor = await door.arrival()
    stuck.cancel()
    await visitor.leaves()
    assert (await runtime.run(whoami))[-1] != pid

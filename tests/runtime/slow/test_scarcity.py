"""Workers that run short of memory, or that are slow to let go of it."""

import asyncio

import pytest

import yatta
from support import batching


def dedicated(name="model", **options):
    return yatta.define_subsystem(name, "support.batching", workload="dedicated", **options)


@pytest.mark.parametrize("more_mb", [100, 130, 160])
async def test_a_batch_that_runs_out_of_memory_leaves_no_result_for_a_later_call(start, more_mb):
    runtime = await start(dedicated(), cpu_workers=0)
    await runtime.run(batching.limit_address_space, more_mb)
    calls = [runtime.submit(batching.large, number) for number in range(256)]
    for number, outcome in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
        assert isinstance(outcome, Exception) or outcome[0] == number
    assert [(await runtime.run(batching.large, number))[0] for number in (200, 201)] == [200, 201]


async def test_an_exclusive_successor_waits_for_the_children_of_the_last_worker(start, tmp_path):
    options = {
        "setup": "take_the_device_with_an_engine",
        "env": {"DEVICE": str(tmp_path / "gpu")},
        "exclusive": True,
    }
    runtime = await start(dedicated(**options), cpu_workers=0)
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.execute("model", "segfault")
    await runtime.execute("model", "whoami")
    await runtime.unregister_subsystem("model")
    await runtime.register_subsystem(dedicated("other", **options))
    assert [each.kind for each in runtime.get_metrics().incidents] == ["crash"]
    await runtime.shutdown()
    await start(dedicated(**options), cpu_workers=0)

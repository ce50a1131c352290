"""Imports: no deadline cuts one short, none stalls the loop, and all workers get one version."""

import asyncio
import sys

import pytest

import yatta
from support import jobs, scripts, tenants


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # edits here come within one second
    before = set(sys.modules)
    yield lambda name, source: scripts.write(tmp_path, source, name)
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


@pytest.mark.parametrize("workload", ["cpu", "io"])
@pytest.mark.parametrize("on_timeout", ["interrupt", "kill"])
async def test_an_import_outlasts_its_call_and_the_grace(start, write, door, workload, on_timeout):
    write("atlas/tables.py", "SIZE = 42")
    write(
        "atlas/__init__.py",
        f"""
        import atlas.tables
        from support import jobs
        PID = jobs.hold({door.path!r}) if atlas.tables.SIZE else None
    """,
    )
    subsystem = yatta.define_subsystem("jobs", jobs, workload=workload, on_timeout=on_timeout)
    runtime = await start(subsystem, io_workers=1, kill_grace_ms=50)
    call = runtime.submit(jobs.import_and_get, "atlas", "PID")
    visitor = await door.arrival()
    call.cancel()
    with pytest.raises(yatta.TaskTimeoutError):  # well past the grace
        await runtime.options(timeout_ms=300).run(jobs.import_and_get, "atlas", "PID")
    visitor.release()
    assert await runtime.run(jobs.import_and_get, "atlas", "PID") == visitor.pid


async def test_an_endless_import_is_killed_in_the_end(start, write, door):
    write("stuck.py", f"from support import jobs; jobs.hold({door.path!r})")
    runtime = await start(kill_grace_ms=0, mount_timeout_ms=1000)
    call, visitor = runtime.submit(jobs.import_and_get, "stuck", "x"), await door.arrival()
    call.cancel()
    assert await runtime.run(jobs.pid) != visitor.pid


@pytest.mark.parametrize("how", ["result", "error", "item", "cancelled"])
async def test_the_host_imports_an_outcomes_class_off_the_loop(start, write, door, how):
    write(
        "driver.py",
        f"""
        import os
        from support import jobs
        if os.getpid() == {jobs.pid()}:
            jobs.hold({door.path!r})  # only a loop that still turns can answer this
        class DriverError(Exception):
            pass
        def fail():
            raise DriverError
    """,
    )
    runtime = await start()

    async def call():
        if how == "item":
            async with runtime.stream(jobs.import_and_yield, "driver", "DriverError") as items:
                return await anext(items)
        name = "fail" if how == "error" else "DriverError"
        return await runtime.run(jobs.import_and_call, "driver", name)

    task = asyncio.create_task(call())
    visitor = await door.arrival()
    if how == "cancelled":
        assert not await runtime.drain(0)
        task.cancel()
        assert await runtime.drain(0)
    visitor.release()
    await visitor.leaves()
    (outcome,) = await asyncio.gather(task, return_exceptions=True)
    assert type(outcome).__name__ == ("CancelledError" if how == "cancelled" else "DriverError")


def write_app(write, version):
    write("shop/__init__.py", "")
    write("shop/prices.py", f"VERSION = {version!r}")
    return write(
        "shop/work.py",
        f"""
        import os
        from shop import prices
        def versions():
            return {version!r}, prices.VERSION
        def crash():
            os._exit(1)
    """,
    )


async def versions_after_a_crash(runtime, name="shop"):
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.execute(name, "crash")
    return set(await runtime.broadcast(yatta.ref(name, "versions")))


@pytest.mark.parametrize("workload", ["cpu", "io", "dedicated"])
async def test_a_replacement_mounts_the_code_that_was_first_mounted(start, write, workload):
    work = write_app(write, "old")
    subsystem = yatta.define_subsystem("shop", "shop.work", workload=workload)
    runtime = await start(subsystem, cpu_workers=2, io_workers=1)
    write_app(write, "edited")
    assert await versions_after_a_crash(runtime) == {("old", "old")}
    work.unlink()
    write("shop/prices.py", "a bad deploy")
    assert await versions_after_a_crash(runtime) == {("old", "old")}

    await runtime.unregister_subsystem("shop")
    with pytest.raises(yatta.MountError):
        await runtime.register_subsystem(subsystem)
    write_app(write, "new")
    await runtime.register_subsystem(subsystem)
    write_app(write, "edited")
    assert await versions_after_a_crash(runtime) == {("new", "new")}


async def test_registering_again_leaves_other_subsystems_their_code(start, write):
    write_app(write, "old")
    write(
        "till.py",
        """
        from shop.work import crash, versions
        __all__ = ["crash", "versions"]
    """,
    )
    shop = yatta.define_subsystem("shop", "shop.work")
    runtime = await start(shop, yatta.define_subsystem("till", "till"), cpu_workers=2)
    await runtime.unregister_subsystem("shop")
    write_app(write, "new")
    await runtime.register_subsystem(shop)
    assert await versions_after_a_crash(runtime, "till") == {("old", "old")}
    assert await versions_after_a_crash(runtime, "shop") == {("new", "new")}


async def test_a_function_of_no_subsystem_keeps_its_code_too(start, write):
    write_app(write, "old")
    from shop.work import versions

    runtime = await start(max_tasks_per_worker=1)
    assert await runtime.run(versions) == ("old", "old")
    write_app(write, "edited")
    assert await runtime.run(versions) == ("old", "old")


async def test_what_an_import_sets_is_seen_by_later_tasks(start, write):
    write("precise.py", "from support import tenants; tenants.region.set('west'); x = 1")
    runtime = await start()
    await runtime.run(jobs.import_and_get, "precise", "x")
    assert await runtime.run(tenants.enter, "acme") == (None, "west")


async def test_a_lazy_import_is_not_cut_short_either(start, write, door):
    write("lazy.py", f"from support import jobs; PID = jobs.hold({door.path!r})")
    runtime = await start()
    call, visitor = runtime.submit(jobs.import_lazily, "lazy"), await door.arrival()
    call.cancel()
    visitor.release()
    assert await runtime.run(jobs.import_and_get, "lazy", "PID") == visitor.pid


async def test_trying_an_optional_import_puts_off_no_kill(start, door):
    runtime = await start(on_timeout="kill", kill_grace_ms=50)
    call, visitor = runtime.submit(jobs.try_imports_for_ever, door.path), await door.arrival()
    call.cancel()
    assert await runtime.run(jobs.pid) != visitor.pid


async def test_a_package_that_is_imported_anew_keeps_its_other_submodules(start, write):
    write_app(write, "old")
    write("shop/till.py", "import shop.tax\ndef rate(): import shop.tax; return shop.tax.RATE")
    write("shop/tax.py", "RATE = 20")
    shop = yatta.define_subsystem("shop", "shop.work")
    runtime = await start(shop, yatta.define_subsystem("till", "shop.till"))
    await runtime.unregister_subsystem("shop")
    write("shop/__init__.py", "EDITED = True")
    await runtime.register_subsystem(shop)
    assert await runtime.execute("till", "rate") == 20

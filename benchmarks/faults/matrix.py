"""The faults, each written once for every pool. One that returns without raising has passed."""

import asyncio
import os
import signal
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.faults import marks, processes, tasks
from benchmarks.faults.marks import RESPONSE_S, START_S
from benchmarks.faults.pools import Function
from benchmarks.faults.rig import PASS, Failed, Rig, ends, error_of, require

DEADLINE_S = 0.5
STOP_S = 5.0  # for work to stop; Pebble waits 3 s between SIGTERM and SIGKILL
STORM = 10  # more runs of a failing set-up than this, on one worker, is a respawn storm


@dataclass(frozen=True)
class Fault:
    what: str
    right: str
    in_host: Callable[[Rig], Awaitable[None]]
    # What a host cannot do to itself. It is given the host's id, once the mark "cue" appears.
    in_watchdog: Callable[[int], None] | None = None


async def killed_worker(rig: Rig) -> None:
    await rig.warm(2)
    victim = await rig.begin(tasks.hold, "victim")
    os.kill(victim.pid, signal.SIGKILL)
    await error_of(victim.call)


async def killed_neighbour(rig: Rig) -> None:
    await rig.warm(2)
    bystander = await rig.begin(tasks.hold, "bystander")
    victim = await rig.begin(tasks.hold, "victim")
    os.kill(victim.pid, signal.SIGKILL)
    await ends(victim.call)  # the pool must have had time to react
    require(await bystander.finishes(), "task lost")


async def size_after_kill(rig: Rig) -> None:
    await rig.warm(2)
    victim = await rig.begin(tasks.hold, "victim")
    os.kill(victim.pid, signal.SIGKILL)
    await ends(victim.call)
    require(await rig.serves(), "pool broken")
    require(await rig.runs_at_once(2), "pool shrinks")


async def overrun(function: Function, rig: Rig) -> None:
    await rig.warm(1)
    runaway = await rig.begin(function, "runaway", DEADLINE_S)
    await error_of(runaway.call, DEADLINE_S + RESPONSE_S)
    require(await asyncio.to_thread(_comes_to_rest, runaway.pid), "runs on")


async def deadline_in_queue(rig: Rig) -> None:
    await rig.warm(1)
    blocker = await rig.begin(tasks.hold, "blocker")
    await error_of(rig.submit(tasks.announce, "late", deadline=DEADLINE_S), 2 * DEADLINE_S)
    require(await blocker.finishes(), "task lost")
    serves = await rig.serves()  # this call queues behind the late one, if that is still there
    require(not marks.exists("late"), "runs anyway")
    require(serves, "pool broken")


async def awkward_exception(rig: Rig) -> None:
    error = await _fails_alone(rig, tasks.exceed_quota)
    require("ada is over 3" in _report(error), "message lost")


async def unpicklable_result(rig: Rig) -> None:
    await _fails_alone(rig, tasks.return_lock)


async def busy_host(rig: Rig) -> None:
    await rig.warm(2)
    await rig.begin(tasks.spin, "python")
    await rig.begin(tasks.spin_in_c, "c")
    marks.put("cue")
    await asyncio.Event().wait()


def kill_host(host: int) -> None:
    os.kill(host, signal.SIGKILL)
    clean = marks.block_until(lambda: not processes.descendants(), RESPONSE_S)
    marks.put("verdict", PASS if clean else "orphans")


async def group_interrupt(rig: Rig) -> None:
    # Before the pool opens, as a service would do it. Forked workers thus inherit the handler.
    signal.signal(signal.SIGINT, lambda *_: None)
    await rig.warm(2)
    running = [await rig.begin(tasks.hold, name) for name in ("first", "second")]
    os.killpg(os.getpid(), signal.SIGINT)  # the host leads a group of its own
    await asyncio.wait([each.call for each in running], timeout=DEADLINE_S)
    require(all([await each.finishes() for each in running]), "tasks lost")


async def torn_result(rig: Rig) -> None:
    await rig.warm(1)
    writer = await rig.begin(tasks.return_200_mb, "writer")
    marks.put("cue")
    if not await marks.until(lambda: marks.exists("killed"), 2 * START_S):
        raise RuntimeError("the writer was never killed")
    await error_of(writer.call)
    require(await rig.serves(), "pool broken")


def kill_writer(host: int) -> None:
    # With its reader stopped, a worker that writes to a pipe blocks part of the way through.
    writer = int(marks.read("writer"))
    os.kill(host, signal.SIGSTOP)
    marks.put("writer.release")
    if not (marks.block_until(lambda: marks.exists("pickled"), START_S) and _comes_to_rest(writer)):
        raise RuntimeError("the writer never blocked")
    if processes.is_alive(writer):
        os.kill(writer, signal.SIGKILL)
    marks.put("killed")
    os.kill(host, signal.SIGCONT)


async def abandoned_child(rig: Rig) -> None:
    await rig.warm(1)
    child = await rig.begin(tasks.wait_for_child, "child", DEADLINE_S)
    await error_of(child.call, DEADLINE_S + RESPONSE_S)
    require(await marks.until(lambda: not processes.is_alive(child.pid), STOP_S), "child lives")


async def cancellation(rig: Rig) -> None:
    await rig.warm(1)
    runaway = await rig.begin(tasks.spin, "runaway")
    runaway.call.cancel()
    require(await asyncio.to_thread(_comes_to_rest, runaway.pid), "runs on")


async def failing_setup(rig: Rig) -> None:
    async def first_call() -> None:  # the error may come from either step
        await rig.open(1, tasks.broken_setup)
        await rig.submit(os.getpid)

    call = asyncio.create_task(first_call())
    if not await marks.until(lambda: marks.exists("attempts"), START_S):
        raise RuntimeError("the set-up never ran")
    storm = await marks.until(lambda: len(marks.read("attempts")) > STORM, RESPONSE_S)
    require(not storm, "respawn storm")
    report = _report(await error_of(call))
    frame = f"in {tasks.broken_setup.__name__}"
    if not (frame in report and tasks.SETUP_MESSAGE in report):
        raise Failed("only logged" if frame in marks.read("log") else "no traceback")


async def _fails_alone(rig: Rig, function: Function) -> BaseException:
    await rig.warm(2)
    bystander = await rig.begin(tasks.hold, "bystander")
    error = await error_of(rig.submit(function))
    require(await bystander.finishes() and await rig.serves(), "pool broken")
    return error


def _comes_to_rest(pid: int) -> bool:
    return marks.block_until(lambda: not processes.is_busy(pid), STOP_S)


def _report(error: BaseException) -> str:
    """All that the caller can learn from an error, its causes included."""
    return "".join(traceback.format_exception(error))


FAULTS = [
    Fault("worker killed mid-task", "its caller gets an error", killed_worker),
    Fault("the same, beside another task", "that task finishes", killed_neighbour),
    Fault("the same, afterwards", "pool back at full size", size_after_kill),
    Fault("`while True` past its deadline", "core freed", partial(overrun, tasks.spin)),
    Fault("stuck in C past its deadline", "core freed", partial(overrun, tasks.spin_in_c)),
    Fault("deadline passes in the queue", "timely error; never runs", deadline_in_queue),
    Fault("exception with two arguments", "message arrives; pool intact", awkward_exception),
    Fault("unpicklable result", "only that call fails", unpicklable_result),
    Fault("host killed, workers busy", "no orphan after 2 s", busy_host, kill_host),
    Fault("handled SIGINT to the group", "running tasks finish", group_interrupt),
    Fault("worker killed sending 200 MB", "error, then pool serves", torn_result, kill_writer),
    Fault("task with a child times out", "child gone", abandoned_child),
    Fault("running task cancelled", "work stops", cancellation),
    Fault("set-up always fails", "real traceback; no storm", failing_setup),
]

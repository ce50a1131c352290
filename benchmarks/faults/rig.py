"""The moves that the faults are written in, the same for every pool."""

import asyncio
import itertools
import os
from dataclasses import dataclass
from typing import Any

from benchmarks.faults import marks, tasks
from benchmarks.faults.marks import RESPONSE_S, START_S
from benchmarks.faults.pools import Call, Function, OpenPool, Setup

PASS = "pass"
NO_VERDICT = "no verdict"  # the case itself went wrong, which says nothing about the pool
Pending = asyncio.Task[Any]


class Failed(Exception):
    """The pool did not do the right thing. The message is the table's cell."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


async def ends(call: Pending, seconds: float = RESPONSE_S) -> bool:
    await asyncio.wait([call], timeout=seconds)
    return call.done()


async def succeeds(call: Pending, seconds: float = RESPONSE_S) -> bool:
    return await ends(call, seconds) and call.exception() is None


async def error_of(call: Pending, seconds: float = RESPONSE_S) -> BaseException:
    require(await ends(call, seconds), "hangs")
    if (error := call.exception()) is None:
        raise Failed("no error")
    return error


@dataclass
class Running:
    """A task that has begun, and the process that it announced."""

    name: str
    call: Pending
    pid: int

    async def finishes(self) -> bool:
        """Release a task that is holding, and say whether its result arrives."""
        marks.put(f"{self.name}.release")
        return await succeeds(self.call)


class Rig:
    _call: Call

    def __init__(self, open_pool: OpenPool) -> None:
        self._open_pool = open_pool
        self._names = (f"task-{number}" for number in itertools.count())

    async def open(self, workers: int, setup: Setup = None) -> None:
        self._call = await self._open_pool(workers, setup)

    async def warm(self, workers: int) -> None:
        """Open the pool and use every worker, so that no deadline is spent on starting one."""
        await self.open(workers)
        if not await self.runs_at_once(workers):
            raise RuntimeError("the pool did not start")

    def submit(self, function: Function, *args: object, deadline: float | None = None) -> Pending:
        async def call() -> Any:  # so that a refusal is an outcome like any other
            try:
                return await self._call(function, args, deadline)
            except KeyboardInterrupt as error:  # a worker's, which would stop the host's loop
                raise RuntimeError("the task was interrupted") from error

        return asyncio.create_task(call())

    async def begin(self, function: Function, name: str, deadline: float | None = None) -> Running:
        call = self.submit(function, name, deadline=deadline)
        if not await marks.until(lambda: marks.exists(name), START_S):
            raise RuntimeError(f"{function.__name__} never began")
        return Running(name, call, int(marks.read(name)))

    async def serves(self) -> bool:
        return await succeeds(self.submit(os.getpid), START_S)

    async def runs_at_once(self, count: int) -> bool:
        names = list(itertools.islice(self._names, count))
        calls = [self.submit(tasks.hold, name) for name in names]
        await marks.until(
            lambda: all(map(marks.exists, names)) or any(call.done() for call in calls), START_S
        )
        together = all(map(marks.exists, names))
        for name in names:
            marks.put(f"{name}.release")
        return together and all([await succeeds(call) for call in calls])

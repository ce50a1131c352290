"""Makes calls of every kind, and notes what each caller was told."""

import asyncio
from collections import Counter
from enum import IntEnum

import yatta
from chaos import work
from yatta.runtime import ref

HANG_S = 90
BATCH = 100
NEVER_END = ("freeze", "spin", "spin_in_c")
FAULTS = ("segfault", "hoard", "starve", *NEVER_END)
EVERYDAY = {"echo": 600, "echo_async": 370, "throw": 24, "large": 3, "items": 3}


class Told(IntEnum):
    NOTHING = 0
    ANSWER = 1
    CRASH = 2
    TIMEOUT = 3
    NOT_STARTED = 4
    CANCELLED = 5
    NO_WORKER = 6
    NO_RESOURCES = 7


class Callers:
    def __init__(self, runtime, random, most_calls):
        self._runtime = runtime
        self._random = random
        # Filled now, so that the host's memory does not grow with them.
        self.told = bytearray([Told.NOTHING]) * most_calls
        self.retries = bytearray([0]) * most_calls
        self.calls = 0
        self.answers = 0
        self.faults = Counter()  # only those that began
        self.progress = asyncio.Event()
        self.over = False

    async def keep_calling(self, graph_id):
        while not self.over:
            names = self._random.choices(list(EVERYDAY), list(EVERYDAY.values()), k=BATCH)
            async with asyncio.timeout(HANG_S), asyncio.TaskGroup() as group:
                calls = [group.create_task(self._call_somehow(graph_id, name)) for name in names]
            self.progress.set()
            if any(call.result() is Told.NO_WORKER for call in calls):
                await asyncio.sleep(0.02)  # refusals are instant, and would use up the ledger

    async def misbehave(self, graph_id, name):
        """Calls a handler that does harm, until it has had its chance to."""
        timeout_ms = 40 if name in NEVER_END else 0
        async with asyncio.timeout(HANG_S):
            while True:
                told = await self._call(graph_id, name, timeout_ms, self._random.randrange(2))
                if told not in (Told.NOT_STARTED, Told.NO_WORKER):
                    break
                await asyncio.sleep(0.02)
        self.faults[name] += 1

    async def _call_somehow(self, graph_id, name):
        # Most have no deadline, which would turn a call that was lost into a mere timeout.
        random = self._random
        timeout_ms = random.uniform(0.1, 20) if random.random() < 0.005 else 0
        cancel_after_s = random.uniform(0, 0.01) if random.random() < 0.005 else None
        return await self._call(
            graph_id, name, timeout_ms, random.choice((0, 0, 1, 2)), cancel_after_s
        )

    async def _call(self, graph_id, name, timeout_ms, retries, cancel_after_s=None):
        number = self.calls
        self.calls += 1
        self.retries[number] = retries
        caller = self._runtime.options(timeout_ms=timeout_ms, retries=retries)
        try:
            async with asyncio.timeout(cancel_after_s):
                await _check_the_answer(caller, graph_id, name, number)
            told = Told.ANSWER
        except TimeoutError:
            told = Told.CANCELLED
        except yatta.WorkerCrashError as error:
            told = Told.CRASH if error.started else Told.NOT_STARTED
        except yatta.TaskTimeoutError as error:
            assert timeout_ms
            told = Told.TIMEOUT if error.started else Told.NOT_STARTED
        except yatta.MountError:
            told = Told.NO_WORKER
        except Exception as error:
            if not _is_a_shortage(error):
                raise
            told = Told.NO_RESOURCES
        self.told[number] = told
        self.answers += told is Told.ANSWER
        return told


async def _check_the_answer(caller, graph_id, name, number):
    if name == "large":
        value = work.stamped(number)
        assert await caller.execute(graph_id, name, number, value) == value
    elif name == "items":
        count = 0
        async with caller.stream(ref(graph_id, name), number) as items:
            async for item in items:
                assert item == (number, count, work.stamped(number) if count % 2 else b"")
                count += 1
        assert count == work.ITEMS
    elif name == "throw":
        try:
            answer = await caller.execute(graph_id, name, number)
        except LookupError as error:
            answer = error.args
        assert answer == (number,)
    else:
        assert await caller.execute(graph_id, name, number) == number


def _is_a_shortage(error):
    signs = ("MemoryError", "Cannot allocate memory", "can't start new thread", "many open files")
    return any(sign in f"{type(error).__name__}: {error}" for sign in signs)

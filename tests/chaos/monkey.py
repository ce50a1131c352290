"""Harms a runtime from outside."""

import asyncio
import os
import resource
import signal
from collections import Counter, deque
from contextlib import ExitStack, suppress

import psutil


class Monkey:
    """Signals only descendants of this test, through psutil, which notices a reused pid."""

    def __init__(self, runtime, random):
        self._runtime = runtime
        self._random = random
        self._host = psutil.Process()
        self._earlier = set(self._host.children(recursive=True))  # make it before `start`
        self._killed = deque(maxlen=32)  # they take a moment to die, and must not count twice
        self.faults = Counter()

    async def kill_worker(self):
        await self._strike("worker", signal.SIGKILL)

    async def kill_fork_server(self):
        await self._strike("fork server", signal.SIGKILL)

    async def stop_worker(self):
        await self._freeze("worker")

    async def stop_fork_server(self):
        await self._freeze("fork server")

    async def use_up_descriptors(self):
        """A death meanwhile means a replacement that cannot be started, or only half."""
        victim = await self._choose(self._random.choice(("worker", "worker", "fork server")))
        self._killed.append(victim)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        highest = max(map(int, os.listdir("/dev/fd")))
        with ExitStack() as stack:
            with suppress(psutil.NoSuchProcess):
                victim.kill()  # first, since psutil needs a descriptor; the host has yet to hear
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 16, limits[1]))
            hogs = []
            stack.callback(lambda: [os.close(each) for each in hogs])
            spare = self._random.choice((0, 0, 1, 3, 7))
            for _ in range(20):
                with suppress(OSError):  # again and again, to take what the death set free
                    while True:
                        hogs.append(os.open(os.devnull, os.O_RDONLY))
                for _ in range(min(spare, len(hogs))):
                    os.close(hogs.pop())
                await asyncio.sleep(0.002)
        self.faults["out of descriptors"] += 1

    def survivors(self):
        """This process is a subreaper, so it has to reap the workers of dead fork servers."""
        strays = set(self._host.children(recursive=True)) - self._earlier
        return psutil.wait_procs(strays, timeout=30)[1]

    async def _freeze(self, what):
        victim = await self._strike(what, signal.SIGSTOP)
        await asyncio.sleep(self._random.uniform(0, 0.15))
        with suppress(psutil.NoSuchProcess):
            victim.resume()

    async def _strike(self, what, number):
        while True:
            victim = await self._choose(what)
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
                if number is signal.SIGKILL:
                    self._killed.append(victim)
                self.faults[f"{number.name} of a {what}"] += 1
                return victim

    async def _choose(self, what):
        while not (found := [each for each in self._living(what) if each not in self._killed]):
            if what == "fork server":  # one that is killed early is replaced only when needed
                await self.kill_worker()
            await asyncio.sleep(0.005)
        return self._random.choice(found)

    def _living(self, what):
        if what == "worker":
            pids = [each.pid for each in self._runtime.get_health().workers if each.pid]
        else:  # from outside, a worker that was orphaned looks just like a fork server
            fork_servers = self._runtime._lifecycle.session.launcher._fork_servers.values()
            pids = [each._popen.pid for each in fork_servers]
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                if self._host in process.parents() and process.status() != psutil.STATUS_ZOMBIE:
                    yield process

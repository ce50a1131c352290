"""The core that ships, with fake workers and a clock that is only a number."""

from concurrent.futures import Future
from math import inf

from yatta._core.core import Core
from yatta._core.interface import Exit
from yatta._core.model import Pool, Route, SubsystemState, Task
from yatta._core.policy import FROM_CALL, Policy
from yatta._core.states import CAUGHT_UP
from yatta._wire.specs import WorkerNeeds


class FakeLink:
    lag_s = 0.0

    def __init__(self, pid):
        self.pid = pid
        self.unclaimed = []
        self.requests = []

    def send(self, tasks):
        self.unclaimed += tasks

    def revoke(self):
        count, self.unclaimed = len(self.unclaimed), []
        return count

    def ping(self):
        self.requests.append("ping")

    def mount(self, subsystem):
        self.requests.append(f"mount {subsystem.name}")

    def unmount(self, subsystem):
        self.requests.append(f"unmount {subsystem.name}")

    def interrupt(self, task):
        self.requests.append(f"interrupt {task.id}")

    def request_stack(self):
        self.requests.append("stack")

    def stop(self):
        self.requests.append("stop")

    def kill(self):
        self.requests.append("kill")


class Rig:
    """One pool with one subsystem, booted. It is also the core's host."""

    def __init__(self, size=1, concurrency=1, max_queue=1000, max_queue_bytes=inf, **policy):
        self.now = 0.0
        self.wakes_at = inf
        self.spawned = []
        self.incidents = []
        self.core = Core(
            self,
            max_queue=max_queue,
            max_queue_bytes=max_queue_bytes,
            mount_timeout_s=60,
            drain_timeout_s=10,
        )
        self.pool = Pool("w", "dedicated", [WorkerNeeds()] * size, concurrency)
        self.subsystem, mounted = self.add("jobs", **policy)
        self.boot()
        assert mounted.result(0) is None
        self.route = Route(self.subsystem, "work")

    def spawn(self, worker):
        self.spawned.append(worker)
        return FakeLink(100 + len(self.spawned))

    def wake_at(self, when):
        self.wakes_at = when

    def defer(self):
        pass

    def idle(self):
        pass

    def report(self, incident):
        self.incidents.append(incident)

    @property
    def worker(self):
        return self.pool.slots[0].worker

    def add(self, name, **policy):
        subsystem, done = SubsystemState(name, Policy(**policy), self.pool, spec=name), Future()
        self.core.add(subsystem, done, self.now)
        return subsystem, done

    def after_replies(self, worker):
        self.core.after_replies(worker, self.now)
        self.core.dispatch(self.now)

    def pong(self, worker):
        self.core.pong(worker)
        self.after_replies(worker)

    def mounted(self, worker, error=None):
        self.core.mounted(worker, error or {"work": None}, self.now)
        self.after_replies(worker)

    def boot(self):
        for worker in list(self.pool.workers):
            if CAUGHT_UP not in worker.history:
                self.pong(worker)
            while worker.mounts.in_progress:
                self.mounted(worker)

    def quick(self, route=None):
        (route or self.route).cost_s = 1e-5

    def call(
        self,
        route=None,
        timeout_ms=0,
        retries=0,
        timing=FROM_CALL,
        slot=None,
        priority=None,
        key=0,
        queue_timeout_ms=0,
        size_bytes=0,
    ):
        future = Future()
        future.may_begin = lambda: True
        future.task = Task(route or self.route, b"", future)
        future.task.timeout_ms, future.task.retries = timeout_ms, retries
        future.task.timing = timing
        future.task.queue = future.task.route.subsystem.queue(slot, priority)
        future.task.key, future.task.size_bytes = key, size_bytes
        future.task.queue_timeout_ms = queue_timeout_ms
        self.core.admission.check_not_paused()
        self.core.scheduler.make_room(future.task.route, size_bytes, self.now)
        self.core.scheduler.accept(future.task, self.now)
        self.core.dispatch(self.now)
        return future

    def begin(self, worker=None):
        return (worker or self.worker).link.unclaimed.pop(0)

    def finish(self, task, result="done"):
        worker = task.worker
        if self.core.scheduler.finish(worker, task, self.now, 1e-6):
            self.core.scheduler.settle(task, "ok", result)
        self.after_replies(worker)

    def die(self, worker=None, signal=9):
        self.core.exited(worker or self.worker, Exit(signal=signal), self.now)

    def advance(self, seconds):
        until = self.now + seconds
        while self.wakes_at <= until:
            self.now, self.wakes_at = self.wakes_at, inf
            self.core.tick(self.now)
        self.now = until

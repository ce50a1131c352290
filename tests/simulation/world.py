"""The core that ships, in a world where one seed decides everything that happens."""

from concurrent.futures import Future
from math import inf
from random import Random

from simulation.checks import Checks
from simulation.process import Process
from yatta._core.admission import Window
from yatta._core.batches import Batch
from yatta._core.core import Core
from yatta._core.interface import Exit
from yatta._core.model import Pool, Route, SubsystemState, Task
from yatta._core.policy import FROM_CALL, FROM_SEND, IN_SERIES, Batching, Policy, Timing
from yatta._errors import MountError, QueueFullError, WorkPausedError
from yatta._wire.specs import WorkerNeeds

STEPS = 250
MAX_STOP_S = 3  # the longest grace, then `drain_timeout_s`, and a little more
FAULTS = (
    "failed_spawn",
    "failed_mount",
    "deadly_mount",
    "over_memory_limit",
    "late_cancel",
    "slow_load",
)
BEHAVIOURS = ("plain", "stream", "endless", "stubborn", "poison", "importing")


class Call:
    """A caller's future, and what really happened to its task."""

    def __init__(self, world, behaviour, quick, retries):
        self.world, self.behaviour, self.quick, self.retries = world, behaviour, quick, retries
        self.outcomes, self.begins, self.items, self.reruns = [], 0, 0, 0
        self.process, self.promised_unstarted = None, False

    def done(self):
        return self.outcomes == ["cancelled"]

    def set_result(self, outcome):
        self.outcomes.append(outcome)
        self.world.checks.on_outcome(self, outcome)

    set_exception = set_result

    def may_begin(self):
        """As it is about to be sent, it may turn out to have been cancelled on another thread."""
        if not self.begins and self.world.injects("late_cancel"):
            self.outcomes.append("cancelled")
        return not self.outcomes


class Producer:
    def __init__(self, route):
        self.route, self.window, self.calls = route, Window(), []
        self.window.route = route

    def has_room(self):
        in_flight = [call for call in self.calls if not call.outcomes]
        self.window.finished += len(self.calls) - len(in_flight)
        self.calls = in_flight
        self.window.resize()
        return not self.window.is_full(len(in_flight), 0)


class World:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.now, self.wakes_at = 0.0, inf
        self.deferred = self.draining = self.paused = self.closed = False
        self.faults_are_on = self.work_is_endless = True
        self.distant = random.random() < 0.25
        self.checks = Checks(self)
        self.processes, self.open_calls, self.routes, self.pending = [], [], [], []
        self.names, self.removed, self.loading = 0, set(), []
        # Each world has its own few kinds of trouble, since all at once would mask each other.
        self.odds = {name: random.choice([0, 0, 0, 0.1, 0.5]) for name in FAULTS}
        self.behaviours = [20, *(random.choice([0, 0, 1, 4]) for _ in BEHAVIOURS[1:])]
        self.actions = {
            self.call: 12, self.step_process: 40, self.deliver: 20, self.run_deferred: 8,
            self.pass_time: 4, self.drain: 1, self.end_loading: 1,
            **{
                action: random.choice([0, weight])
                for action, weight in {
                    self.cancel: 4, self.produce: 3,
                    self.crash: 1.5, self.garble: 0.3, self.register: 0.7,
                    self.unregister: 0.5, self.pause: 0.3, self.shut_down: 0.1,
                }.items()
            },
        }  # fmt: skip
        self.max_queue, self.producer = random.choice([5, 1000]), None
        self.max_queue_bytes = random.choice([2**40, 2**40, 300])
        self.priorities = random.choice([[0], [0, 0, 5, -5]])
        self.has_batches, self.has_suspects = random.random() < 0.5, random.random() < 0.3
        self.core = Core(
            self,
            max_queue=self.max_queue,
            max_queue_bytes=self.max_queue_bytes,
            mount_timeout_s=5,
            drain_timeout_s=2,
        )
        self.shared = self._new_pool()
        self._add(self.shared, permanent=True)

    def run(self):
        self.register()
        self.faults_are_on = False
        self._settle()
        self.faults_are_on = True
        actions, weights = list(self.actions), list(self.actions.values())
        for action in self.random.choices(actions, weights, k=STEPS):
            action()
            self._after_step()
        self.faults_are_on = False
        if self.random.random() < 0.5:  # else the work that should stop answers late instead
            runs = [run for each in self.processes for run in each.running.values()]
            ended = [run for run in runs if all(call.outcomes for call in run.calls)]
            self.grace_began_at = self.now
            self._settle(until=self.now + MAX_STOP_S)
            self.checks.after_grace(ended)
        self.work_is_endless = False
        self._settle()
        self.checks.when_calm()
        self.shut_down()
        self._settle()
        self.checks.when_calm()
        assert not self.core.pools, "a shutdown ends"

    def waiting_tasks(self):
        unended = [call for call in self.open_calls if not call.outcomes]
        return [call.task for call in unended if not call.task.worker and call not in self.loading]

    def injects(self, name):
        return self.faults_are_on and self.random.random() < self.odds[name]

    # The core's host.

    def spawn(self, worker):
        self.checks.on_spawn(worker)
        self.processes.append(process := Process(self, worker, len(self.processes) + 1))
        if self.injects("failed_spawn"):
            process.die(Exit(trouble="could not be started"))
        return process

    def wake_at(self, when):
        self.wakes_at = when

    def defer(self):
        self.deferred = True

    def idle(self):
        self.draining = False

    def report(self, incident):
        pass

    # What callers do.

    def call(self):
        if self.routes:
            route = self.random.choice(self.routes)
            for _ in range(self.random.choice([1, 1, 1, 6])):
                (timing,) = self.random.choices(list(Timing), [8, 1, 1])
                if not self._submit(route, timing):
                    return

    def produce(self):
        """Fill a window, as `map` does."""
        if not self.routes:
            return
        if self.producer is None or self.producer.route not in self.routes:
            self.producer = Producer(self.random.choice(self.routes))
        producer = self.producer
        while producer.has_room() and (call := self._submit(producer.route, IN_SERIES)):
            producer.calls.append(call)
        self.checks.on_window(producer)

    def _submit(self, route, timing):
        random, pool = self.random, route.subsystem.pool
        (behaviour,) = random.choices(BEHAVIOURS, self.behaviours)
        if route.batching and behaviour in ("stream", "importing"):
            behaviour = "raises"
        call = Call(self, behaviour, route.handler == "quick", random.choice([0, 0, 0, 2]))
        own_route = Route(route.subsystem, "stream") if behaviour == "stream" else route
        timeout_ms = random.choice([0, 5, 300, 30_000])
        call.task = Task(own_route, b"", call)
        call.task.timeout_ms, call.task.retries = timeout_ms, call.retries
        call.task.timing = timing
        call.task.size_bytes = random.choice([0, 10, 200])
        if timing is FROM_CALL:
            call.task.queue_timeout_ms = random.choice([0, 0, 0, 4, 200])
        slot, priority = None, random.choice([None, *self.priorities])
        if random.random() < 0.15:
            slots, call.task.key = route.subsystem.pool.slots, random.randrange(4)
            slot = slots[call.task.key % len(slots)]
        call.task.queue = route.subsystem.queue(slot, priority, route.batching)
        if self.has_suspects and timing is FROM_SEND and (route.batching or pool.multitask):
            most = random.choice([1, 2])
            call.task.queue = route.subsystem.queue(None, None, route.batching, True, most)
        waiting = None
        try:
            self.core.admission.check_not_paused()
            self.core.scheduler.make_room(route, call.task.size_bytes, self.now)
            waiting = self.waiting_tasks()  # making room may have sent some of them
            self.open_calls.append(call)
            self.core.scheduler.accept(call.task, self.now)
        except (QueueFullError, MountError, WorkPausedError) as error:
            if waiting is not None:
                self.open_calls.pop()
            self.checks.on_admission(call.task, error, self.waiting_tasks())
            return None
        self.checks.on_admission(call.task, None, waiting)
        return call

    def cancel(self):
        if self.open_calls:
            call = self.random.choice(self.open_calls)
            call.outcomes.append("cancelled")
            self.core.cancel(call.task, self.now)

    def pause(self):
        self.paused = not self.paused
        self.core.admission.set_paused(self.paused)

    def drain(self):
        self.draining = bool(self.core.scheduler.active)

    def register(self):
        if not self.closed and len(self.core.pools) < 4:
            self._add(self.random.choice([self.shared, self._new_pool()]))

    def unregister(self):
        """Or cancel a registration, which comes to the same."""
        hosted = [each for pool in self.core.pools for each in pool.subsystems if each.spec]
        if hosted:
            self._remove(self.random.choice(hosted))

    def shut_down(self):
        self.closed, self.routes = True, []
        self.core.shutdown(self.now)

    # What the world does.

    def step_process(self):
        if self.processes:
            self.random.choice(self.processes).step()

    def crash(self):
        if self.processes:
            process = self.random.choice(self.processes)
            if process.distant and self.random.random() < 0.5:
                process.vanish()
            else:
                process.die(Exit(signal=9))

    def garble(self):
        if self.processes:
            self.core.protocol_error(
                self.random.choice(self.processes).worker, "nonsense", self.now
            )
            self.core.dispatch(self.now)

    def deliver(self):
        if speaking := [each for each in self.processes if each.replies or each.signs]:
            self._read_from(self.random.choice(speaking))

    def end_loading(self):
        while self.loading:
            call = self.loading.pop()
            self.core.scheduler.stop_holding(call.task)
            self.core.scheduler.settle(call.task, "ok", call)

    def run_deferred(self):
        if self.deferred:
            self.deferred = False
            self.core.dispatch(self.now)

    def pass_time(self):
        self.now += self.random.choice([0.001, 0.001, 0.007, 0.007, 0.1, 0.6, 3])
        if self.wakes_at <= self.now and self.random.random() < 0.8:  # else the loop is late
            self._tick()

    def _tick(self):
        self.now, self.wakes_at = max(self.now, self.wakes_at), inf
        self.core.tick(self.now)

    def _read_from(self, process):
        worker = process.worker
        if process.replies:
            for _ in range(self.random.randint(1, len(process.replies))):
                if process.replies:
                    self._on_reply(process, *process.replies.popleft())
            self.core.after_replies(worker, self.now)
            self.core.dispatch(self.now)
        elif process.signs.pop(0) == "channel":
            self.core.channel_closed(worker, self.now)
        else:
            process.exit_seen = True
            self.checks.before_exit(worker)
            self.core.exited(worker, process.exit, self.now)
            self.checks.on_exit(worker)
        if process.exit_seen and not process.signs:
            self.processes.remove(process)

    def _on_reply(self, process, kind, subject=None, *times):
        core, worker = self.core, process.worker
        if kind == "result":
            assert subject.task.worker is worker, "a reply is for a task that its worker holds"
            assert worker.may_answer(subject.task), "a one-task worker's replies are in turn"
            if not core.scheduler.finish(worker, subject.task, *times):
                pass
            elif self.injects("slow_load"):
                self.loading.append(subject)
                core.scheduler.hold(subject.task, lambda: self.loading.remove(subject))
            else:
                core.scheduler.settle(subject.task, "ok", subject)
        elif kind == "batch":
            self._on_batch_reply(worker, subject, *times)
        elif kind == "import_began":
            core.import_began(worker, subject, self.now)
        elif kind == "import_ended":
            core.import_ended(worker, subject, self.now)
        elif kind == "item":
            core.item_sent(subject.task)
            subject.items += 1
        elif kind == "revoked":
            process.unaccounted = max(process.unaccounted - subject, 0)
            core.revoked(worker, subject, self.now)
        elif kind == "mounted":
            core.mounted(worker, subject or {}, self.now)
        elif kind == "over_memory_limit":
            core.retire(worker, self.now)
        else:
            core.pong(worker)

    def _on_batch_reply(self, worker, batch, began_at, has_failed):
        assert isinstance(batch, Batch)
        assert batch.worker is worker, "a reply is for a task that its worker holds"
        for task in self.core.scheduler.finish_batch(worker, batch, began_at, 0.01, has_failed):
            self.checks.on_batch_outcome(task.future, batch, has_failed)
            self.core.scheduler.settle(task, "ok", task.future)

    def _settle(self, until=inf):
        """Let everything that can happen do so, with time passing only when nothing else can."""
        for _ in range(5000):
            busy = self.deferred
            self.run_deferred()
            self.end_loading()
            for process in list(self.processes):
                while process.step():
                    busy = True
                if process.replies or process.signs:
                    busy = True
                    self._read_from(process)
            busy |= self._after_step()
            if not busy:
                if self.wakes_at >= until:
                    return
                self._tick()
        raise AssertionError("it comes to rest")

    def _after_step(self):
        ended = [entry for entry in self.pending if entry[1].done()]
        for entry in ended:
            self.pending.remove(entry)
            subsystem, done, is_arrival = entry
            if not is_arrival or self.closed or subsystem in self.removed:
                continue
            if done.exception():
                self._remove(subsystem)
            else:
                self.routes += [Route(subsystem, "quick"), Route(subsystem, "slow")]
                self.routes[-2].cost_s = 1e-5
                if self.has_batches:
                    choice = self.random.choice
                    batching = Batching(choice([1, 4]), choice([0, 0, 5]), choice([True, False]))
                    self.routes += [Route(subsystem, "model", batching=batching)] * 2
        self.checks.after_step()
        return bool(ended)

    def _new_pool(self):
        choice = self.random.choice
        size, concurrency, most = choice([1, 1, 2, 3]), choice([1, 1, 3]), choice([0, 0, 0, 1, 4])
        has_live_stacks, is_exclusive = choice([False, True]), choice([False, False, True])
        needs = WorkerNeeds(has_live_stacks=has_live_stacks, is_exclusive=is_exclusive)
        return Pool("w", "dedicated", [needs] * size, concurrency, max_tasks=most)

    def _add(self, pool, permanent=False):
        choice = self.random.choice
        policy = Policy(
            on_timeout=choice(["interrupt", "kill", "abandon"]),
            on_cancel=choice([None, None, "interrupt", "kill", "abandon"]),
            kill_grace_ms=choice([0, 500]),
            on_crash=choice(["reject", "requeue"]),
            max_concurrency=choice([1, 2, 2**30, 2**30]),
            order=choice(["adaptive", "adaptive", "fifo"]),
            priority=choice(self.priorities),
            max_queue=choice([None, None, 3]),
        )
        self.names += 1
        subsystem, done = SubsystemState(f"s{self.names}", policy, pool, not permanent), Future()
        self.pending.append((subsystem, done, True))
        self.core.add(subsystem, done, self.now)

    def _remove(self, subsystem):
        self.removed.add(subsystem)
        done = Future()
        self.routes = [route for route in self.routes if route.subsystem is not subsystem]
        self.pending.append((subsystem, done, False))
        self.core.remove(subsystem, done, self.now)

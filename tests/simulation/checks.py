"""What must be true after every step, and once the faults have stopped."""

from collections import Counter
from math import inf

from yatta._core.states import HELD, QUARANTINED, QUEUED, READY, RETIRING, UNWANTED
from yatta._errors import MountError, QueueFullError, WorkPausedError


class Checks:
    def __init__(self, world):
        self.world = world
        self.ever_sent = set()

    def on_spawn(self, worker):
        if worker.pool.is_exclusive:
            others = [each for each in self.world.processes if each.worker.slot is worker.slot]
            assert all(each.exit for each in others), "an exclusive slot has one process at a time"

    def on_begin(self, run, process):
        batching = run.task.route.batching
        assert len(run.calls) <= (batching.max_size if batching else 1), "max_size holds"
        assert len({call.task.route.batching for call in run.calls}) == 1, "a batch has one handler"
        for call in run.calls:
            if batching and batching.split_on_failure and getattr(call, "batch_size", 1) > 1:
                call.reruns += 1
                assert len(run.calls) < call.batch_size, "a batch runs again only in smaller ones"
            elif batching and batching.split_on_failure and getattr(call, "had_company", False):
                call.reruns += 1
            call.batch_size, call.had_company = len(run.calls), False
            self._check_begin(call, process)

    def on_batch_outcome(self, call, batch, has_failed):
        if has_failed and batch.route.batching.split_on_failure:
            assert call.behaviour == "raises", "with split_on_failure, only those at fault fail"

    def _check_begin(self, call, process):
        subsystem = call.task.route.subsystem
        call.begins += 1
        assert not call.promised_unstarted, "started=False is never a lie"
        assert call.begins <= 1 + call.retries + call.reruns, (
            "no task begins more often than it may"
        )
        assert call.process is None or call.process.exit, "no task runs in two places"
        assert not call.items, "a stream that has delivered an item never begins again"
        assert process.distant or not call.outcomes, "a call that has ended never begins"
        assert subsystem in process.mounted, "a task runs only where it is mounted"
        assert call.task.queue.slot in (None, process.worker.slot), "a key keeps to its slot"
        assert process.begun <= process.worker.pool.max_tasks, "max_tasks_per_worker holds"
        call.process = process

    def on_outcome(self, call, outcome):
        assert len(call.outcomes) == 1, "each task has at most one outcome"
        if not isinstance(outcome, BaseException):
            assert outcome is call, "no call gets another's result"
        elif isinstance(outcome, QueueFullError) or getattr(outcome, "started", True) is False:
            assert not call.begins, "started=False is never a lie"
            call.promised_unstarted = True

    def on_send(self, worker, tasks):
        world = self.world
        held = [call for task in worker.tasks.values() for call in task.calls()]
        if limits := [call.queue.max_company for call in held if call.queue.max_company]:
            is_apart = len(limits) == len(held) <= min(limits)
            assert is_apart, "suspects share a worker only with a few like them"
            if worker.multitask:
                assert len(tasks) == len(worker.tasks), "a worker with suspects takes nothing else"
                return
        rivals = [
            task
            for task in world.waiting_tasks()
            if task.route.subsystem.pool is worker.pool
            and task.queue.slot in (None, worker.slot)
            and task.route.subsystem.capacity
            and not _is_isolated(task)
        ]
        for index, task in enumerate(tasks):
            if (batching := task.route.batching) and task.members[0].membership.is_suspect:
                alike = [each for each in worker.tasks.values() if each.route.batching is batching]
                assert alike == [task], "a batch that is rerun after a crash runs alone"
            if task.route.batching and not worker.multitask:
                assert (index, len(worker.tasks)) == (0, 1), "a batch is never prefetched"
        for first, task in ((each.calls()[0], call) for each in tasks for call in each.calls()):
            queue = task.queue
            assert not (task.attempt == 1 and _is_past_queue_timeout(task, world.now)), (
                "no overdue task is sent"
            )
            for rival in rivals:
                is_outranked = rival.queue.priority > first.queue.priority
                assert not is_outranked or self._is_lingering(rival), "a higher priority goes first"
                if (
                    rival.attempt > 1
                    or task.attempt > 1
                    or rival.route.subsystem is not queue.subsystem
                ):
                    continue  # a retry goes to the head of its queue
                if (
                    queue.slot is not None
                    and rival.queue.slot is not None
                    and rival.key == task.key
                ):
                    assert task.id < rival.id, "equal keys keep their order"
                elif rival.queue is queue and queue.slot is None:
                    self._check_order(task, rival)
        self.ever_sent.update(call for task in tasks for call in task.calls())

    def _is_lingering(self, task):
        """Whether its queue may be waiting for a batch to fill, or for a suspect one to end."""
        return not task.queue.has_turn and any(
            (batching := each.route.batching) and (batching.linger_ms or batching.split_on_failure)
            for each in task.queue.order.waiting()
        )

    def _check_order(self, task, rival):
        subsystem, now = task.route.subsystem, self.world.now
        if subsystem.overloaded_until == -inf:
            # A task that one of several workers gave back may be newer than one from another.
            assert task.id < rival.id or rival in self.ever_sent, (
                "without overload, the oldest goes first"
            )
        elif now < subsystem.overloaded_until:
            assert subsystem.policy.order == "adaptive", "fifo passes nothing over"
            assert rival.is_stale(now) or not task.is_stale(now), (
                "a stale task waits for fresh ones"
            )
            is_in_turn = task.id < rival.id or rival in self.ever_sent
            assert is_in_turn or rival.is_stale(now), "only a stale task is passed over"

    def on_admission(self, task, error, waiting):
        world, subsystem = self.world, task.route.subsystem
        if isinstance(error, WorkPausedError) or world.paused:
            assert isinstance(error, WorkPausedError) == world.paused, "a pause refuses every call"
        elif not isinstance(error, MountError):
            own = sum(each.route.subsystem is subsystem for each in waiting)
            size_bytes = sum(each.size_bytes for each in (task, *waiting))
            is_full = own > 0 and (
                len(waiting) >= world.max_queue
                or own >= (subsystem.policy.max_queue or inf)
                or size_bytes > world.max_queue_bytes
            )
            is_exempt = error is None and not task.size_bytes and size_bytes > world.max_queue_bytes
            is_refused = isinstance(error, QueueFullError)
            assert is_refused == is_full or is_exempt, "only a full queue refuses a call"

    def on_window(self, producer):
        pool, in_flight = producer.route.subsystem.pool, len(producer.calls)
        assert in_flight <= len(pool.slots) * (8 * pool.concurrency + 512), "a window is bounded"
        assert not producer.window.is_full(0, 0), "a producer with nothing in flight may go on"

    def before_exit(self, worker):
        """Note the calls that cannot be blamed for this exit, since others of a handler ran too."""
        held = Counter(call.route.batching for t in worker.tasks.values() for call in t.calls())
        for task in worker.tasks.values():
            for call in task.calls():
                if call.future is not None:
                    call.future.had_company = held[call.route.batching] > 1

    def on_exit(self, worker):
        alarms = self.world.core._timers.alarms
        assert not alarms.keys() & {worker, (worker, "pong")}, "no alarm outlives its worker"

    def after_step(self):
        world = self.world
        world.open_calls = calls = [call for call in world.open_calls if not call.outcomes]
        assert world.core.scheduler.active == len(calls), "the active count matches"
        assert not world.draining or calls, "drain wakes on the last completion"
        deadlines = [call.task.deadline for call in calls if call.task.deadline]
        assert not deadlines or world.wakes_at <= min(deadlines), "the timer covers every deadline"
        waiting = world.waiting_tasks()
        for pool in world.core.pools:
            self._check_pool(pool, [task for task in waiting if task.route.subsystem.pool is pool])

    def _check_pool(self, pool, waiting):
        assert pool.waiting == len(waiting), "the waiting count matches"
        assert pool.waiting_bytes == sum(t.size_bytes for t in waiting), "the bytes match"
        assert all(task.state is QUEUED for task in waiting), "a task's state says where it is"
        for worker in pool.workers:
            for call in (call for task in worker.tasks.values() for call in task.calls()):
                assert (call.worker, call.state) == (worker, HELD if call.future else UNWANTED)
        held = Counter(t.route.subsystem for worker in pool.workers for t in worker.tasks.values())
        for subsystem in pool.subsystems:
            most = subsystem.policy.max_concurrency
            assert subsystem.capacity == most - held[subsystem], "the running count matches"
            own = sum(task.route.subsystem is subsystem for task in waiting)
            assert subsystem.waiting == own, "each subsystem's waiting count matches"
            assert subsystem.capacity >= 0, "max_concurrency holds"
        isolated = sum(map(_has_suspects, pool.workers))
        assert isolated <= 2 * len(pool.slots), "few workers have suspects"
        stuck = [w for w in pool.workers if w.state is QUARANTINED and _has_ended_calls(w)]
        assert len(stuck) <= 2, "a pool keeps two stuck workers at most"
        for slot in pool.slots:
            held_by_retirees = sum(
                len(each.tasks) for each in slot.retirees if each.state is RETIRING
            )
            suspects = sum(len(each.tasks) for each in slot.retirees if _has_suspects(each))
            worker = slot.worker
            if worker is None:
                continue
            if pool.multitask:
                assert (
                    _has_suspects(worker)
                    or len(worker.tasks) + held_by_retirees - suspects <= pool.concurrency
                ), "no worker holds too much"
            else:
                assert len(worker.tasks) <= 257, "no worker holds too much"
            if _is_idle(worker, held_by_retirees) and not self.world.deferred:
                for task in waiting:
                    could_take = task.queue.slot in (None, slot) and task.route.subsystem.capacity
                    if _is_isolated(task) and isolated >= 2 * len(pool.slots):
                        continue
                    if could_take and task.queue in self.world.core._timers.alarms:
                        assert self.world.wakes_at <= self.world.now + 0.005, "a linger ends"
                    else:
                        assert not could_take, "no task waits while a worker could take it"
        in_service = Counter(each.slot for each in pool.workers if each.in_service)
        assert max(in_service.values(), default=0) <= 1, "a worker is replaced once"

    def after_grace(self, ended):
        for run in ended:
            policy, deadline = run.task.route.subsystem.policy, run.task.deadline
            is_due = 0 < deadline <= self.world.grace_began_at
            worker = run.process.worker
            if worker.state is QUARANTINED and any(
                not t.is_settled and t.deadline for t in worker.tasks.values()
            ):
                continue  # its other tasks have until their own deadlines
            if policy.on_timeout != "abandon" and (policy.on_cancel != "abandon" or is_due):
                assert run not in run.process.running.values(), "the work of an ended call stops"

    def when_calm(self):
        world = self.world
        assert not world.open_calls, "every task has an outcome"
        assert not world.pending, "every registration and removal ends"
        for pool in world.core.pools:
            states = [worker.state for worker in pool.workers]
            assert states == [READY] * len(pool.slots), "each pool is at exactly its size"
            assert pool.outage is None, "an outage ends"
            for worker in pool.workers:
                assert worker.link.mounted == set(pool.subsystems), "workers host what they should"
        living = {each for each in world.processes if each.exit is None}
        assert living == {w.link for p in world.core.pools for w in p.workers}, "nothing is left"


def _is_isolated(task):
    return task.queue.max_company and task.route.subsystem.pool.multitask


def _has_suspects(worker):
    return any(map(_is_isolated, worker.tasks.values()))


def _has_ended_calls(worker):
    return any(task.is_settled for task in worker.tasks.values())


def _is_past_queue_timeout(task, now):
    return task.queue_timeout_ms and now >= task.accepted_at + task.queue_timeout_ms / 1000


def _is_idle(worker, held_by_retirees):
    has_room = not worker.multitask or held_by_retirees < worker.pool.concurrency
    has_answered = worker.pinged_at is None and worker.revoking is None
    return (
        worker.state is READY
        and not worker.tasks
        and worker.tasks_left
        and has_room
        and has_answered
    )

"""A set of identical workers, and the choice of which worker gets the next task."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil
from typing import TYPE_CHECKING, Literal

from yatta._core import batches
from yatta._core.queue import KeyOrder, TaskQueue, Turns
from yatta._core.task import FROM_CALL, PREFETCH_S, Batching, SubsystemState, Task
from yatta._core.worker import READY, RETIRING, Worker

if TYPE_CHECKING:
    from yatta._wire.specs import WorkerNeeds

Role = Literal["cpu-pool", "io-pool", "dedicated"]
# Gets a task ready to be sent, at the given time. False means that it was settled instead.
Prepare = Callable[[Task, float], bool]

_ISOLATED_PER_SLOT = 2  # workers at a time, so that both halves of a crash can run side by side


@dataclass(eq=False)
class WorkerSlot:
    """A place in a pool. Workers come and go, while the slot keeps its name and its record."""

    name: str
    index: int
    needs: WorkerNeeds
    worker: Worker | None = None
    retirees: list[Worker] = field(default_factory=list)  # earlier workers that have yet to exit
    turns: Turns = field(default_factory=Turns)  # queues with tasks for this slot alone
    owes_turn: bool = False  # its last tasks were its own, so the shared queues come next
    outage: BaseException | None = None  # why its worker cannot be started
    was_ever_ready: bool = False
    starts: int = 0
    failed_starts: int = 0  # in a row
    early_deaths: int = 0  # in a row, with no task to blame

    def held_by_retirees(self) -> int:
        """Tasks that count against the slot's concurrency, although an earlier worker has them.

        Otherwise each retirement would add capacity, and processes could pile up. A quarantined
        worker is left out, because its stuck tasks must not hold up its successor.
        """
        return sum(len(each.tasks) for each in self.retirees if each.state is RETIRING)


class Pool:
    def __init__(
        self,
        name: str,
        role: Role,
        needs: WorkerNeeds,
        size: int,
        concurrency: int = 1,
        max_tasks: int | None = None,
    ) -> None:
        self.name = name
        self.role = role
        self.concurrency = concurrency
        self.multitask = role == "io-pool" or concurrency > 1
        self.max_tasks = max_tasks or sys.maxsize  # in the life of one worker
        self.is_exclusive = False  # if so, a slot's worker starts only when the last has exited
        self.slots = [WorkerSlot(f"{name}-{index + 1}", index, needs) for index in range(size)]
        self.workers: list[Worker] = []  # including those that are on their way out
        self.subsystems: dict[SubsystemState, None] = {}  # in the order in which they were added
        self.outage: BaseException | None = None  # why no worker at all can be started
        self.closed = False
        self.waiting = 0  # tasks, in all of its queues
        self.waiting_bytes = 0  # of their arguments
        self.turns = Turns()  # queues with tasks for any worker
        # Queues of crash suspects, by their `max_company` and batching. See `_dispatch_suspects`.
        self.isolated: dict[tuple[int, Batching | None], Turns] = {}
        self.has_priorities = False  # whether any queue has had a priority other than 0
        # These are ordered sets, so that finding a worker costs the same in a pool of any size.
        self.idle: dict[Worker, None] = {}
        self.has_capacity: dict[Worker, None] = {}  # busy, but able to take more
        self.slots_with_tasks: dict[WorkerSlot, None] = {}  # those whose own `turns` are not empty
        self.used_up: list[Worker] = []  # many-task workers that have been sent their last task
        self.lingering: list[tuple[TaskQueue, float]] = []  # queues that need a turn at that time

    def offer(self, worker: Worker) -> None:
        """Put the worker in `idle`, in `has_capacity` or in neither, as it now deserves."""
        self.idle.pop(worker, None)
        self.has_capacity.pop(worker, None)
        awaited = worker.awaited
        if worker.state is READY and awaited.pong_since is None and not awaited.revoke_count:
            if not worker.tasks_left:
                pass
            elif not worker.tasks:
                self.idle[worker] = None
            elif self.multitask or len(worker.tasks) * worker.last_cost_s < PREFETCH_S:
                self.has_capacity[worker] = None

    def offer_successor(self, worker: Worker) -> None:
        """If the worker has retired, whatever it no longer holds is capacity for its successor."""
        successor = worker.slot.worker
        if successor is not None and successor is not worker:
            self.offer(successor)

    def give_turn(self, queue: TaskQueue) -> None:
        """Let the queue compete for workers, if it has a task that could begin."""
        if not queue.has_turn and (queue.tasks or queue.stale) and queue.subsystem.capacity:
            queue.has_turn = True
            (queue.turns.join if self.has_priorities else queue.turns.append)(queue)
            if queue.slot is not None:
                self.slots_with_tasks[queue.slot] = None

    def release(self, task: Task) -> None:
        """The task, already out of `worker.tasks`, no longer counts against `max_concurrency`."""
        task.release()
        self.add_capacity(task.route.subsystem, 1)

    def add_capacity(self, subsystem: SubsystemState, count: int) -> None:
        subsystem.capacity += count
        if subsystem.capacity == count:
            # Oldest first, or under `max_concurrency` one slot's tasks could starve another's.
            for queue in sorted(subsystem.queues.values(), key=TaskQueue.oldest_id):
                self.give_turn(queue)

    def requeue(self, task: Task, calls: list[Task]) -> None:
        """Release a task, and put these of its calls back at the heads of their queues."""
        for call in reversed(calls):
            call.queue.tasks.appendleft(call)
            self._count(call, +1)
        self.release(task)
        for call in calls:
            self.give_turn(call.queue)

    def drop(self, task: Task) -> None:
        """Forget a task that was settled while it was queued."""
        self._count(task, -1)
        task.queue.note_dropped()
        if task.route.batching is not None:
            self.give_turn(task.queue)  # it may have been lingering for this task's sake

    def keep_key_order(self, task: Task) -> None:
        """Before a task for one slot is queued, raise earlier ones of its key to its priority."""
        queue, subsystem = task.queue, task.route.subsystem
        if subsystem.key_order is None:
            subsystem.key_order = KeyOrder(subsystem.tasks())
        for earlier in subsystem.key_order.add(task):
            old_queue, earlier.queue = earlier.queue, queue
            if earlier.worker is None and earlier not in subsystem.loading:
                queue.tasks.append(earlier)
                old_queue.note_dropped()

    def queued(self, slot: WorkerSlot | None) -> list[Task]:
        """The tasks that wait for this slot alone or, given None, for any."""
        queues = (queue for each in self.subsystems for queue in each.queues.values())
        return [task for queue in queues if queue.slot is slot for task in queue.waiting()]

    def outranked_workers(self) -> list[Worker]:
        """Those that hold prefetched tasks, while one of a higher priority waits for them."""
        if self.multitask or (len(self.idle) >= self.waiting and not self.slots_with_tasks):
            return []
        outranked = []
        for worker in self.workers:
            heads = [turns[0].priority for turns in (self.turns, worker.slot.turns) if turns]
            if len(worker.tasks) > 1 and heads and worker.state is READY:
                _, *prefetched = worker.tasks.values()
                if min(task.queue.priority for task in prefetched) < max(heads):
                    outranked.append(worker)
        return outranked

    def dispatch(self, now: float, prepare: Prepare) -> bool:
        """Share the waiting tasks out. Says whether any was prefetched behind another."""
        idle, has_capacity = self.idle, self.has_capacity
        if self.isolated:
            self._dispatch_suspects(now, prepare)
        prefetched = bool(self.slots_with_tasks) and self._dispatch_keyed(now, prepare, fair=True)
        share = -(-self.waiting // (len(idle) + len(has_capacity) or 1)) or 1
        while self.turns and (idle or has_capacity):
            # The worker that fell idle last has the warmest caches. Busy ones take turns.
            worker = next(reversed(idle)) if idle else next(iter(has_capacity))
            turns = self.turns
            if self.has_priorities and worker.slot.turns.outranks(turns):
                turns = worker.slot.turns
            prefetched |= self._fill(worker, turns, share, now, prepare)
        if self.slots_with_tasks:
            prefetched |= self._dispatch_keyed(now, prepare, fair=False)
        return prefetched

    def _dispatch_suspects(self, now: float, prepare: Prepare) -> None:
        """Give each group of suspects an empty worker, which then retires and takes nothing else.

        Its successor serves the other tasks meanwhile. If no worker is empty, the least busy one
        retires, and its successor is the one.
        """
        for (max_company, batching), turns in sorted(self.isolated.items(), key=lambda x: x[0][0]):
            while turns:
                # One whose tasks all wait for jobs does not count: they may be waiting for these.
                in_use = sum(
                    each.is_isolated and bool(each.tasks.keys() - each.job_waits.keys())
                    for each in self.workers
                )
                if in_use >= _ISOLATED_PER_SLOT * len(self.slots):
                    return
                if not self.idle:
                    serving = [slot.worker for slot in self.slots if slot.worker]
                    if serving and all(
                        w.state is READY and w.tasks and w.tasks_left for w in serving
                    ):
                        self._use_up(min(serving, key=lambda each: len(each.tasks)))
                    return
                worker = next(iter(self.idle))
                worker.is_isolated = True
                limit = 1 if batching else max_company
                if taken := self._take(worker, turns, Turns(), limit, now, prepare):
                    self._send(worker, taken)
                    self._use_up(worker)
                worker.is_isolated = bool(taken)

    def _use_up(self, worker: Worker) -> None:
        worker.tasks_left = 0
        self.used_up.append(worker)
        self.offer(worker)

    def _dispatch_keyed(self, now: float, prepare: Prepare, *, fair: bool) -> bool:
        """Send the tasks that only one slot can take.

        With `fair`, a slot that served its own queues last time is left for the shared ones, unless
        another worker is idle. That way neither kind of task starves the other.
        """
        prefetched = False
        slots = list(self.slots_with_tasks)
        if self.has_priorities:  # they may be competing for a subsystem's `max_concurrency`
            slots.sort(key=lambda slot: -slot.turns[0].priority if slot.turns else 0)
        for slot in slots:
            worker = slot.worker
            if worker is not None and (worker in self.idle or worker in self.has_capacity):
                others_are_idle = len(self.idle) > (worker in self.idle)
                is_next = others_are_idle or not (slot.owes_turn and self.turns)
                if (
                    not fair
                    or slot.turns.outranks(self.turns)
                    or (is_next and not self.turns.outranks(slot.turns))
                ):
                    prefetched |= self._fill(worker, slot.turns, self.waiting + 1, now, prepare)
            if not slot.turns:
                del self.slots_with_tasks[slot]
        return prefetched

    def _fill(self, worker: Worker, turns: Turns, limit: int, now: float, prepare: Prepare) -> bool:
        """Send the worker up to `limit` tasks in one write. Says whether any was prefetched."""
        rival = worker.slot.turns if turns is self.turns else self.turns
        taken = self._take(worker, turns, rival, limit, now, prepare)
        if not taken:
            if turns and not rival.outranks(turns):
                self._withhold(worker)  # it cannot take the next task; its next reply offers it
            return False
        worker.slot.owes_turn = turns is not self.turns
        self._send(worker, taken)
        if self.multitask and not worker.tasks_left:
            self.used_up.append(worker)
        self.offer(worker)
        return len(worker.tasks) > 1 and not self.multitask

    def _send(self, worker: Worker, tasks: list[Task]) -> None:
        if self.waiting_bytes:
            self.waiting_bytes -= sum(call.size_bytes for task in tasks for call in task.calls())
        worker.link.send(tasks)

    def _count(self, task: Task, sign: int) -> None:
        self.waiting += sign
        task.route.subsystem.waiting += sign
        self.waiting_bytes += sign * task.size_bytes

    def _withhold(self, worker: Worker) -> None:
        self.idle.pop(worker, None)
        self.has_capacity.pop(worker, None)

    def _take(
        self, worker: Worker, turns: Turns, rival: Turns, limit: int, now: float, prepare: Prepare
    ) -> list[Task]:
        """Move tasks to the worker, from each queue in turn, until `rival` outranks them."""
        held, serial, has_priorities = worker.tasks, not self.multitask, self.has_priorities
        limit = len(held) + (limit if limit < worker.tasks_left else worker.tasks_left)
        if not serial:
            in_use = 0 if worker.is_isolated else worker.slot.held_by_retirees()
            limit = min(limit, self.concurrency - in_use)
        taken: list[Task] = []
        while turns and len(held) < limit and not (has_priorities and rival.outranks(turns)):
            queue = turns[0]
            subsystem = queue.subsystem
            is_in_order = not (queue.dropped or queue.stale or now < subsystem.overloaded_until)
            task = queue.tasks[0] if is_in_order else queue.head(now)
            if task is not None and subsystem.capacity:
                route, count = task.route, len(held)
                # Only a quick task is prefetched, and only behind quick ones.
                slower_s = route.cost_s if route.cost_s > worker.last_cost_s else worker.last_cost_s
                if serial and count * slower_s >= PREFETCH_S:
                    break
                if route.batching is not None:
                    if serial and count:
                        break
                    taken += self._take_batch(worker, task, now, prepare)
                    continue
                if task.timing is not FROM_CALL and not prepare(task, now):
                    continue
                most = 1
                if limit > count + 1 and is_in_order and len(turns) == 1:  # it has every turn
                    fitting = ceil(PREFETCH_S / route.cost_s) if serial else limit
                    most = min(limit - count, fitting - count, subsystem.capacity)
                taken += _take_run(queue.tasks, worker, most, now)
                worker.last_cost_s = route.cost_s
                subsystem.capacity -= len(held) - count
                subsystem.waiting -= len(held) - count
                self.waiting -= len(held) - count
            if not ((queue.tasks or queue.stale) and subsystem.capacity):
                turns.popleft().has_turn = False
            elif has_priorities:
                turns.join(turns.popleft())
            else:
                turns.rotate(-1)
        worker.tasks_left -= len(taken)
        return taken

    def _take_batch(self, worker: Worker, head: Task, now: float, prepare: Prepare) -> list[Task]:
        """Give the worker the batch that begins with this task, unless it should wait for more."""
        queue, subsystem = head.queue, head.route.subsystem
        due_at = batches.waits_until(head, worker, now)
        if due_at > now:
            queue.turns.popleft().has_turn = False
            self.lingering.append((queue, due_at))
            return []
        if head.timing is not FROM_CALL and not prepare(head, now):
            return []
        queue.turns.popleft().has_turn = False
        members = batches.take_members(head, now, prepare)
        worker.tasks[head.id] = batch = batches.Batch(members, worker, now)
        worker.last_cost_s = PREFETCH_S  # count it as slow, so nothing is prefetched behind it
        subsystem.capacity -= 1
        subsystem.waiting -= len(members)
        self.waiting -= len(members)
        self.give_turn(queue)
        return [batch]


def _take_run(tasks: deque[Task], worker: Worker, most: int, now: float) -> list[Task]:
    """Move the first task to the worker, and those behind it that are alike, up to `most`."""
    held, route = worker.tasks, tasks[0].route
    run: list[Task] = []
    for _ in range(most if most < len(tasks) else len(tasks)):
        task = tasks.popleft()
        if (task.route is not route or task.timing is not FROM_CALL) and run:
            tasks.appendleft(task)
            break
        task.worker = worker
        task.sent_at = now
        held[task.id] = task
        run.append(task)
    return run

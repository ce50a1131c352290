"""A set of like workers, and the choice of which task goes to which of them."""

from __future__ import annotations

import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

from yatta._core.task import PREFETCH_S, SubsystemState, Task, TaskQueue
from yatta._core.worker import READY, Worker

Role = Literal["cpu-pool", "io-pool", "dedicated"]


@dataclass(eq=False)
class WorkerSlot:
    """A place in a pool. Workers come and go; the slot, its name and its record stay."""

    name: str
    worker: Worker | None = None
    retirees: list[Worker] = field(default_factory=list)  # that have not yet exited
    turns: deque[TaskQueue] = field(default_factory=deque)  # with tasks for this slot alone
    owes_turn: bool = False  # its last tasks were its own, so the shared lanes come next
    outage: BaseException | None = None  # why its worker cannot be started
    was_ever_ready: bool = False  # whether any worker of it was ever ready
    starts: int = 0
    failed_starts: int = 0  # in a row
    early_deaths: int = 0  # in a row, with no task to blame


class Pool:
    def __init__(
        self,
        name: str,
        role: Role,
        size: int,
        concurrency: int = 1,
        spec: Any = None,
        max_tasks: int | None = None,
    ) -> None:
        self.role = role
        self.concurrency = concurrency
        self.multitask = role == "io-pool" or concurrency > 1
        self.max_tasks = max_tasks or sys.maxsize  # in the life of one worker
        self.spec = spec  # how to start a worker
        self.slots = [WorkerSlot(f"{name}-{number}") for number in range(1, size + 1)]
        self.workers: list[Worker] = []  # with those on their way out
        self.subsystems: list[SubsystemState] = []
        self.outage: BaseException | None = None  # why no worker at all can be started
        self.closed = False
        self.waiting = 0
        self.turns: deque[TaskQueue] = deque()  # with tasks for any worker
        # Ordered sets, so that finding a worker costs the same in a pool of any size.
        self.idle: dict[Worker, None] = {}
        self.has_capacity: dict[Worker, None] = {}  # busy, but may take more
        self.wanted: dict[WorkerSlot, None] = {}  # slots that have turns of their own
        self.spent: list[Worker] = []  # many-task workers that have been sent their last task

    def offer(self, worker: Worker) -> None:
        """File the worker under what it can take now."""
        self._set_aside(worker)
        if worker.state is READY and worker.pinged_at is None and not worker.revoking:
            if not worker.tasks_left:
                pass
            elif not worker.tasks:
                self.idle[worker] = None
            elif self.multitask or len(worker.tasks) * worker.pace_s < PREFETCH_S:
                self.has_capacity[worker] = None

    def offer_successor(self, retiree: Worker) -> None:
        """What the retiree no longer holds is room for the worker that has its slot."""
        if retiree.slot.worker is not None:
            self.offer(retiree.slot.worker)

    def give_turn(self, queue: TaskQueue) -> None:
        if queue.tasks and not queue.has_turn and queue.subsystem.room:
            queue.has_turn = True
            queue.turns.append(queue)
            if queue.slot is not None:
                self.wanted[queue.slot] = None

    def release(self, task: Task) -> None:
        """The task, already out of `worker.tasks`, no longer counts against its subsystem."""
        task.worker = None
        subsystem = task.route.subsystem
        subsystem.room += 1
        if subsystem.room == 1:
            for queue in subsystem.queues.values():
                self.give_turn(queue)

    def requeue(self, task: Task) -> None:
        """Put a task that a worker held back at the head of its queue."""
        task.queue.tasks.appendleft(task)
        self.waiting += 1
        self.release(task)
        self.give_turn(task.queue)

    def drop(self, task: Task) -> None:
        """Forget a queued task that was settled. Sweeping in bulk keeps the cost of this flat."""
        queue = task.queue
        self.waiting -= 1
        queue.dropped += 1
        if queue.dropped * 2 > len(queue.tasks):
            queue.tasks = deque(task for task in queue.tasks if task.future is not None)
            queue.dropped = 0
            if queue.has_turn and not queue.tasks:
                queue.has_turn = False
                queue.turns.remove(queue)

    def queued(self, slot: WorkerSlot | None) -> list[Task]:
        """The tasks that wait for this slot alone or, given None, for any."""
        queues = (subsystem.queues[slot] for subsystem in self.subsystems)
        return [task for queue in queues for task in queue.tasks if task.future is not None]

    def dispatch(self, now: float) -> bool:
        """Share the waiting tasks out. Says whether any was sent ahead of another."""
        idle, has_capacity = self.idle, self.has_capacity
        prefetched = bool(self.wanted) and self._dispatch_pinned(now, insist=False)
        share = -(-self.waiting // (len(idle) + len(has_capacity) or 1)) or 1
        while self.turns and (idle or has_capacity):
            # The last to fall idle has the warmest caches; the busy take turns.
            worker = next(reversed(idle)) if idle else next(iter(has_capacity))
            prefetched |= self._fill(worker, self.turns, share, now)
        if self.wanted:
            prefetched |= self._dispatch_pinned(now, insist=True)
        return prefetched

    def _dispatch_pinned(self, now: float, insist: bool) -> bool:
        """A slot serves its own lanes and the shared ones by turns, so that neither starves."""
        prefetched = False
        for slot in list(self.wanted):
            worker = slot.worker
            if worker is not None and (worker in self.idle or worker in self.has_capacity):
                others_are_idle = len(self.idle) > (worker in self.idle)
                if insist or others_are_idle or not (slot.owes_turn and self.turns):
                    prefetched |= self._fill(worker, slot.turns, self.waiting + 1, now)
            if not slot.turns:
                del self.wanted[slot]
        return prefetched

    def _fill(self, worker: Worker, turns: deque[TaskQueue], most: int, now: float) -> bool:
        batch = self._take(worker, turns, most, now)
        if not batch:
            if turns:
                self._set_aside(worker)  # until its next reply
            return False
        worker.slot.owes_turn = turns is not self.turns
        worker.link.send(batch)
        if self.multitask and not worker.tasks_left:
            self.spent.append(worker)
        self.offer(worker)
        return len(worker.tasks) > 1 and not self.multitask

    def _set_aside(self, worker: Worker) -> None:
        self.idle.pop(worker, None)
        self.has_capacity.pop(worker, None)

    def _take(self, worker: Worker, turns: deque[TaskQueue], most: int, now: float) -> list[Task]:
        """Move tasks from the queues to the worker, one from each subsystem in turn."""
        held, serial = worker.tasks, not self.multitask
        count = len(held)
        most = count + min(most, worker.tasks_left)
        if not serial:
            # Or a slot could gather retirees without limit, each with a long task.
            lent = sum(len(each.tasks) for each in worker.slot.retirees if each.stuck_task is None)
            most = min(most, self.concurrency - lent)
        pace_s = worker.pace_s
        batch = []
        while turns and count < most:
            queue = turns[0]
            tasks, subsystem = queue.tasks, queue.subsystem
            task = tasks[0]
            if task.future is None:
                queue.dropped -= 1
                tasks.popleft()
            elif subsystem.room:
                if serial:
                    # Only quick tasks go behind others, and only behind quick ones.
                    cost_s = task.route.cost_s
                    if count * (cost_s if cost_s > pace_s else pace_s) >= PREFETCH_S:
                        break
                    pace_s = cost_s
                task.worker = worker
                task.sent_at = now
                if task.deadline_from_send:
                    task.restart_clock(now)
                held[task.id] = task
                batch.append(tasks.popleft())
                subsystem.room -= 1
                count += 1
            if tasks and subsystem.room:
                turns.rotate(-1)
            else:
                turns.popleft().has_turn = False
        worker.pace_s = pace_s
        worker.tasks_left -= len(batch)
        self.waiting -= len(batch)
        return batch

"""A set of like workers, and the choice of which task goes to which of them."""

from __future__ import annotations

import sys
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

from yatta._core.task import SEND_AHEAD_S, Subsystem, Task
from yatta._core.worker import READY, Worker

Role = Literal["cpu-pool", "io-pool", "dedicated"]


@dataclass(eq=False)
class Slot:
    """A place in a pool. Workers come and go; the slot, its name and its record stay."""

    name: str
    worker: Worker | None = None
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
        self.slots = [Slot(f"{name}-{number}") for number in range(1, size + 1)]
        self.workers: list[Worker] = []  # with those on their way out
        self.subsystems: list[Subsystem] = []
        self.outage: BaseException | None = None  # why no worker can be started
        self.closed = False
        self.waiting = 0
        self.turns: deque[Subsystem] = deque()  # with tasks that may be sent now
        # Ordered sets, so that finding a worker costs the same in a pool of any size.
        self.idle: dict[Worker, None] = {}
        self.roomy: dict[Worker, None] = {}  # busy, but may take more
        self.spent: list[Worker] = []  # many-task workers that have been sent their last task

    def offer(self, worker: Worker) -> None:
        """File the worker under what it can take now."""
        self.idle.pop(worker, None)
        self.roomy.pop(worker, None)
        if worker.state is READY and worker.pinged_at is None and worker.allowance:
            if not worker.tasks:
                self.idle[worker] = None
            elif self.multitask or len(worker.tasks) * worker.pace_s < SEND_AHEAD_S:
                self.roomy[worker] = None

    def give_turn(self, subsystem: Subsystem) -> None:
        if (
            subsystem.queue
            and not subsystem.has_turn
            and subsystem.running < subsystem.policy.max_concurrency
        ):
            subsystem.has_turn = True
            self.turns.append(subsystem)

    def release(self, task: Task) -> None:
        """The task, already out of `worker.tasks`, no longer counts against its subsystem."""
        task.worker = None
        subsystem = task.route.subsystem
        subsystem.running -= 1
        if not subsystem.has_turn:
            self.give_turn(subsystem)

    def requeue(self, task: Task) -> None:
        """Put a task that a worker held back at the head of its queue."""
        task.route.subsystem.queue.appendleft(task)
        self.waiting += 1
        self.release(task)

    def drop(self, task: Task) -> None:
        """Forget a queued task that was settled. Sweeping in bulk keeps the cost of this flat."""
        subsystem = task.route.subsystem
        self.waiting -= 1
        subsystem.dropped += 1
        if subsystem.dropped * 2 > len(subsystem.queue):
            subsystem.queue = deque(task for task in subsystem.queue if task.future is not None)
            subsystem.dropped = 0
            if subsystem.has_turn and not subsystem.queue:
                subsystem.has_turn = False
                self.turns.remove(subsystem)

    def queued(self) -> list[Task]:
        return [t for subsystem in self.subsystems for t in subsystem.queue if t.future is not None]

    def dispatch(self, now: float) -> bool:
        """Share the waiting tasks out. Says whether any was sent ahead of another."""
        idle, roomy = self.idle, self.roomy
        sent_ahead = False
        while self.turns and (idle or roomy):
            share = -(-self.waiting // (len(idle) + len(roomy))) or 1
            # The last to fall idle has the warmest caches; the busy take turns.
            worker = next(reversed(idle)) if idle else next(iter(roomy))
            batch = self._take(worker, share, now)
            if batch:
                worker.link.send(batch)
                if self.multitask and not worker.allowance:
                    self.spent.append(worker)
                self.offer(worker)
                sent_ahead = sent_ahead or (len(worker.tasks) > 1 and not self.multitask)
            elif self.turns:
                del roomy[worker]  # until its next reply
        return sent_ahead

    def _take(self, worker: Worker, most: int, now: float) -> list[Task]:
        """Move tasks from the queues to the worker, one from each subsystem in turn."""
        turns, held, serial = self.turns, worker.tasks, not self.multitask
        count = len(held)
        most = count + min(most, worker.allowance)
        if not serial:
            most = min(most, self.concurrency)
        pace_s = worker.pace_s
        batch = []
        while turns and count < most:
            subsystem = turns[0]
            queue = subsystem.queue
            task = queue[0]
            if task.future is None:
                subsystem.dropped -= 1
            else:
                if serial:
                    # Only quick tasks go behind others, and only behind quick ones.
                    cost_s = task.route.cost_s
                    if count * (max(pace_s, cost_s)) >= SEND_AHEAD_S:
                        break
                    pace_s = cost_s
                task.worker = worker
                task.sent_at = now
                held[task.id] = task
                batch.append(task)
                subsystem.running += 1
                count += 1
            queue.popleft()
            if queue and subsystem.running < subsystem.policy.max_concurrency:
                turns.rotate(-1)
            else:
                turns.popleft().has_turn = False
        worker.pace_s = pace_s
        worker.allowance -= len(batch)
        self.waiting -= len(batch)
        return batch

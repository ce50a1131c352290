"""The choice of which worker of a pool gets which of the waiting tasks, and how many at once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from math import ceil

from yatta._core import batches
from yatta._core.model import Pool, Task, TaskQueue, Worker
from yatta._core.policy import FROM_CALL, PREFETCH_S
from yatta._core.queue import RoundRobin
from yatta._core.states import READY

# Gets a task ready to be sent, at the given time. False means that it was settled instead.
Prepare = Callable[[Task, float], bool]

_popleft = deque[Task].popleft  # to look a method up costs as much as to call it

_ISOLATED_PER_SLOT = 2  # workers at a time, so that both halves of a crash can run side by side


def outranked_workers(pool: Pool) -> list[Worker]:
    """Those that hold prefetched tasks, while one of a higher priority waits for them."""
    if pool.multitask or (len(pool.idle) >= pool.waiting and not pool.slots_with_tasks):
        return []
    outranked = []
    for worker in pool.workers:
        heads = [turns[0].priority for turns in (pool.turns, worker.slot.turns) if turns]
        if len(worker.tasks) > 1 and heads and worker.state is READY:
            _, *prefetched = worker.tasks.values()
            if min([task.queue.priority for task in prefetched]) < max(heads):
                outranked.append(worker)
    return outranked


def share_out(pool: Pool, now: float, prepare: Prepare) -> bool:
    """Share the waiting tasks out. Says whether any was prefetched behind another."""
    idle, has_capacity = pool.idle, pool.has_capacity
    if pool.isolated:
        _dispatch_suspects(pool, now, prepare)
    prefetched = bool(pool.slots_with_tasks) and _dispatch_keyed(pool, now, prepare, fair=True)
    share = -(-pool.waiting // (len(idle) + len(has_capacity) or 1)) or 1
    while pool.turns and (idle or has_capacity):
        # The worker that fell idle last has the warmest caches. Busy ones take turns.
        worker = next(reversed(idle)) if idle else next(iter(has_capacity))
        turns = pool.turns
        if pool.has_priorities and worker.slot.turns.outranks(turns):
            turns = worker.slot.turns
        prefetched |= _fill(pool, worker, turns, share, now, prepare)
    if pool.slots_with_tasks:
        prefetched |= _dispatch_keyed(pool, now, prepare, fair=False)
    return prefetched


def _dispatch_suspects(pool: Pool, now: float, prepare: Prepare) -> None:
    """Give each group of suspects an empty worker, which then retires and takes nothing else.

    Its successor serves the other tasks meanwhile. If no worker is empty, the least busy one
    retires, and its successor is the one.
    """
    for (max_company, batching), turns in sorted(pool.isolated.items(), key=lambda x: x[0][0]):
        while turns:
            in_use = sum(map(is_busy_with_suspects, pool.workers))
            if in_use >= _ISOLATED_PER_SLOT * len(pool.slots):
                return
            if not pool.idle:
                serving = [slot.worker for slot in pool.slots if slot.worker]
                if serving and all(w.state is READY and w.tasks and w.tasks_left for w in serving):
                    _use_up(pool, min(serving, key=lambda each: len(each.tasks)))
                return
            worker = next(iter(pool.idle))
            limit = 1 if batching else min(max_company, pool.concurrency)
            if taken := _take(pool, worker, turns, RoundRobin(), limit, now, prepare):
                _send(pool, worker, taken)
                _use_up(pool, worker)


def is_busy_with_suspects(worker: Worker) -> bool:
    """One whose tasks all wait for jobs does not count: they may be waiting for other suspects."""
    tasks = worker.tasks.values()
    return any(task.queue.max_company and task.id not in worker.job_waits for task in tasks)


def _use_up(pool: Pool, worker: Worker) -> None:
    worker.tasks_left = 0
    pool.used_up.append(worker)
    pool.offer(worker)


def _dispatch_keyed(pool: Pool, now: float, prepare: Prepare, *, fair: bool) -> bool:
    """Send the tasks that only one slot can take.

    With `fair`, a slot that served its own queues last time is left for the shared ones, unless
    another worker is idle. That way neither kind of task starves the other.
    """
    prefetched = False
    slots = list(pool.slots_with_tasks)
    if pool.has_priorities:  # they may be competing for a subsystem's `max_concurrency`
        slots.sort(key=lambda slot: -slot.turns[0].priority if slot.turns else 0)
    for slot in slots:
        worker = slot.worker
        if worker is not None and (worker in pool.idle or worker in pool.has_capacity):
            others_are_idle = len(pool.idle) > (worker in pool.idle)
            is_next = others_are_idle or not (slot.served_own_last and pool.turns)
            if (
                not fair
                or slot.turns.outranks(pool.turns)
                or (is_next and not pool.turns.outranks(slot.turns))
            ):
                prefetched |= _fill(pool, worker, slot.turns, pool.waiting + 1, now, prepare)
        if not slot.turns:
            del pool.slots_with_tasks[slot]
    return prefetched


def _fill(
    pool: Pool,
    worker: Worker,
    turns: RoundRobin[TaskQueue],
    limit: int,
    now: float,
    prepare: Prepare,
) -> bool:
    """Send the worker up to `limit` tasks in one write. Says whether any was prefetched."""
    rival = worker.slot.turns if turns is pool.turns else pool.turns
    if pool.multitask:
        limit = min(limit, pool.concurrency - worker.slot.held_by_retirees() - len(worker.tasks))
    taken = _take(pool, worker, turns, rival, limit, now, prepare)
    if not taken:
        if turns and not rival.outranks(turns):
            _withhold(pool, worker)  # it cannot take the next task; its next reply offers it
        return False
    worker.slot.served_own_last = turns is not pool.turns
    _send(pool, worker, taken)
    if pool.multitask and not worker.tasks_left:
        pool.used_up.append(worker)
    pool.offer(worker)
    return len(worker.tasks) > 1 and not pool.multitask


def _send(pool: Pool, worker: Worker, tasks: list[Task]) -> None:
    if pool.waiting_bytes:
        pool.waiting_bytes -= sum([call.size_bytes for task in tasks for call in task.calls()])
    worker.link.send(tasks)


def _withhold(pool: Pool, worker: Worker) -> None:
    pool.idle.pop(worker, None)
    pool.has_capacity.pop(worker, None)


def _take(
    pool: Pool,
    worker: Worker,
    turns: RoundRobin[TaskQueue],
    rival: RoundRobin[TaskQueue],
    limit: int,
    now: float,
    prepare: Prepare,
) -> list[Task]:
    """Move tasks to the worker, from each queue in turn, until `rival` outranks them."""
    held, serial, has_priorities = worker.tasks, not pool.multitask, pool.has_priorities
    limit = len(held) + (limit if limit < worker.tasks_left else worker.tasks_left)
    taken: list[Task] = []
    while turns and len(held) < limit and not (has_priorities and rival.outranks(turns)):
        queue = turns[0]
        subsystem = queue.subsystem
        is_in_order = not (queue.order.dropped or queue.stale or now < subsystem.overloaded_until)
        task = queue.tasks[0] if is_in_order else queue.next_task(now)
        if task is not None and subsystem.capacity:
            route, count = task.route, len(held)
            # Only a quick task is prefetched, and only behind quick ones.
            slower_s = route.cost_s if route.cost_s > worker.last_cost_s else worker.last_cost_s
            if serial and count * slower_s >= PREFETCH_S:
                break
            if route.batching is not None:
                if serial and count:
                    break
                taken += _take_batch(pool, worker, task, now, prepare)
                continue
            if task.timing is not FROM_CALL and not prepare(task, now):
                continue
            most = 1
            if limit > count + 1 and is_in_order and len(turns) == 1:  # it has every turn
                fitting = ceil(PREFETCH_S / route.cost_s) if serial else limit
                most = min(limit - count, fitting - count, subsystem.capacity)
            taken += _take_run(queue.tasks, worker, most, now, prepare)
            worker.last_cost_s = route.cost_s
            subsystem.capacity -= len(held) - count
            subsystem.waiting -= len(held) - count
            pool.waiting -= len(held) - count
        if not queue.has_turn:
            pass  # `prepare` has settled its last task
        elif not ((queue.tasks or queue.stale) and subsystem.capacity):
            turns.popleft().has_turn = False
        elif has_priorities:
            turns.join(turns.popleft())
        else:
            turns.rotate(-1)
    worker.tasks_left -= len(taken)
    return taken


def _take_batch(pool: Pool, worker: Worker, head: Task, now: float, prepare: Prepare) -> list[Task]:
    """Give the worker the batch that begins with this task, unless it should wait for more."""
    queue, subsystem = head.queue, head.route.subsystem
    due_at = batches.waits_until(head, worker, now)
    if due_at > now:
        queue.turns.popleft().has_turn = False
        pool.lingering.append((queue, due_at))
        return []
    if head.timing is not FROM_CALL and not prepare(head, now):
        return []
    queue.turns.popleft().has_turn = False
    members = batches.take_members(head, now, prepare)
    batch = batches.Batch(members, worker, now)
    worker.last_cost_s = PREFETCH_S  # count it as slow, so nothing is prefetched behind it
    subsystem.capacity -= 1
    subsystem.waiting -= len(members)
    pool.waiting -= len(members)
    pool.give_turn(queue)
    return [batch]


def _take_run(
    tasks: deque[Task], worker: Worker, most: int, now: float, prepare: Prepare
) -> list[Task]:
    """Move the first task to the worker, and those behind it that are alike, up to `most`."""
    task = _popleft(tasks)
    worker.hold(task, now)
    run, route = [task], task.route
    for _ in range(min(most - 1, len(tasks))):
        task = tasks[0]
        if task.route is not route or not (task.timing is FROM_CALL or prepare(task, now)):
            break
        worker.hold(_popleft(tasks), now)
        run.append(task)
    return run

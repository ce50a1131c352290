"""Decides what cost a worker its life."""

from __future__ import annotations

from yatta._core.interface import Exit
from yatta._core.model import Route, Task, Worker


def tell_suspects(worker: Worker, running: list[Task], exit: Exit) -> None:
    """A stack clears nobody, since one task can corrupt the memory on which another crashes."""
    calls = [call for task in running for call in task.calls()]
    is_known = worker.kill is not None and worker.kill.clears_tasks and not exit.memory
    for call in calls:
        if call.observer is not None:
            suspects = int(call.is_settled) if is_known else len(calls)
            call.observer.on_crash(worker.id, worker.began_at(call), suspects)


def at_fault(worker: Worker, running: list[Task], exit: Exit) -> Route | None:
    """For the operator: the likely handler. None if it ran none, or nothing tells them apart."""
    suspects = running
    if worker.kill and not exit.memory:
        stuck = worker.stopping.stuck_task
        suspects = [stuck] if stuck else [each for each in running if each.is_settled]
    routes = {str(each.route): each.route for each in suspects}
    if len(routes) > 1 and exit.stack:
        # The dump of a crash marks the thread that crashed.
        thread = exit.stack.partition("Current thread")[2].partition("\n\n")[0] + "\n"
        routes = {name: each for name, each in routes.items() if is_in_stack(each, thread)}
    return routes.popitem()[1] if len(routes) == 1 else None


def is_in_stack(route: Route, stack: str) -> bool:
    return f" in {route.handler.rpartition('.')[2]}\n" in stack

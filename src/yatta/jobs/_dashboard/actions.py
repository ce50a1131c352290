"""What an operator can do from the dashboard. Each returns a sentence that says what happened."""

from __future__ import annotations

from functools import partial
from typing import Any

from yatta.jobs import _calls as calls
from yatta.jobs._control import QueueControl
from yatta.jobs._job import parse_id
from yatta.jobs._operations import ACTIONS, Preview, change_all, change_these, event_value
from yatta.jobs._rows import NEVER
from yatta.jobs._stores.store import Store

_DONE = {"retry": "Retried", "cancel": "Cancelled", "delete": "Deleted"}


async def act(queue: QueueControl, order: dict[str, Any]) -> str:
    ask = queue.thread.call
    match order:
        case {"action": "retry", "id": str(job_id)}:
            job = await ask(calls.retry(job_id, order.get("accept_changes", False)))
            return f"Job {job.id} is {job.state}."
        case {"action": str(action), "ids": list(ids)} if action in ACTIONS:
            count = await change_these(ask, action, list(map(parse_id, ids)))
            return f"{_DONE[action]} {count:,} of {len(ids):,}."
        case {"action": str(action), "filters": dict(), "agreed": list(agreed)} if (
            action in ACTIONS
        ):
            which = queue.filter(f"{action}_all", order["filters"])
            seen = Preview(*(min(max(int(each), 0), NEVER) for each in agreed))
            return f"{_DONE[action]} {await change_all(ask, action, which, seen):,}."
        case {"action": "pause", "handler": str(name)}:
            await ask(queue.pause(name, Store.pause))
            return f"Paused {name}."
        case {"action": "resume", "handler": str(name)}:
            await ask(queue.pause(name, Store.resume))
            return f"Resumed {name}."
        case {"action": "send", "id": str(job_id), "name": str(name), "value": str(text)}:
            await ask(calls.send(job_id, name, event_value(text)))
            return f"Sent {name} to job {job_id}."
        case {"action": "run", "schedule": str(name)}:
            for schedule in (each for each in queue.schedules if each.name == name):
                fire = partial(Store.fire_now, schedule=schedule)
                return f"Made job {await ask(calls.run(fire, writes=True))}."
            raise ValueError(f"This process declares no schedule named {name!r}.")
    raise ValueError("There is no such action.")

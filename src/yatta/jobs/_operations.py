"""What an operator does to many jobs at once. Both forms of a queue run these coroutines."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, TypedDict

from yatta import _checks as check
from yatta.jobs import _calls as calls
from yatta.jobs._filter import Filter
from yatta.jobs._job import parse_id
from yatta.jobs._options import MAX_NAME_CHARS, Group, group_key
from yatta.jobs._rows import CANCELLED, DONE, FAILED, NEVER, RUNNING, STATES, WAITING
from yatta.jobs._stores.store import Store
from yatta.jobs._stores.table import chunks
from yatta.runtime._control import Ref

Ask = Callable[[calls.DatabaseCall[Any]], Awaitable[Any]]
HandlerName = str | Ref | Callable[..., object]

_FOUND_AT_ONCE = 5_000


class Filters(TypedDict, total=False):
    state: str | None
    handler: HandlerName | None
    group: Group | None
    parent: str | None
    error: str | None


class Action(NamedTuple):
    states: tuple[str, ...]  # in which a job can be acted on
    is_for_roots: bool
    apply: Callable[[Store, list[int]], int]


ACTIONS = {
    "retry": Action((FAILED, CANCELLED), True, Store.retry_all),
    "cancel": Action((WAITING, RUNNING), False, Store.cancel_all),
    "delete": Action((DONE, FAILED, CANCELLED), True, Store.delete_all),
}


def handler_text(handler: object, ref_of: Callable[[object], Ref]) -> str:
    if not isinstance(handler, str):
        return ".".join(ref_of(handler))
    check.text("handler", handler, "a name such as 'mail.send' or 'mail'", 2 * MAX_NAME_CHARS + 1)
    return handler


def checked_filter(method: str, given: Filters, ref_of: Callable[[object], Ref]) -> Filter:
    known = list(Filters.__annotations__)
    check.no_others(method, {name: None for name in given if name not in known}, known)
    state, handler, group = given.get("state"), given.get("handler"), given.get("group")
    parent, error = given.get("parent"), given.get("error")
    if state is not None:
        check.choice("state", state, STATES)
    if error is not None:
        check.text("error", error, "the name of an exception's type")
    return Filter(
        () if state is None else (state,),
        None if handler is None else handler_text(handler, ref_of),
        None if group is None else group_key(group),
        None if parent is None else parse_id(parent),
        error,
    )


def within_reach(action: str, which: Filter) -> Filter | None:
    """Those that the action could change. None if there can be none."""
    if which == Filter():
        raise ValueError(f"{action}_all needs a filter: {', '.join(Filters.__annotations__)}")
    allowed, is_root, _ = ACTIONS[action]
    states = tuple(each for each in allowed if each in (which.states or allowed))
    return which._replace(states=states, is_root=is_root) if states else None


class Preview(NamedTuple):
    """What an operator has agreed to: no more jobs, none newer, and none that has ended since."""

    jobs: int
    steps: int  # that match, and that only their workflow can be asked about
    before_id: int
    time: int


async def preview(ask: Ask, action: str, which: Filter) -> Preview:
    def work(store: Store) -> Preview:
        if (reach := within_reach(action, which)) is None:
            return Preview(0, 0, 0, 0)
        before_id = max(store.find(Filter(), NEVER, 1), default=0) + 1
        count = store.count(reach, before_id)
        matching = store.count(reach._replace(is_root=False), before_id) if reach.is_root else 0
        return Preview(count, max(matching - count, 0), before_id, store.now())

    seen: Preview = await ask(calls.run(work, writes=False))
    return seen


async def change_all(ask: Ask, action: str, which: Filter, agreed: Preview | None = None) -> int:
    """Oldest first, so that a workflow is cancelled before it can see that its steps were."""
    if (reach := within_reach(action, which)) is None:
        return 0
    if agreed and ACTIONS[action].is_for_roots:
        reach = reach._replace(ended_by=agreed.time)
    ids, before_id = list[int](), agreed.before_id if agreed else NEVER
    while some := await ask(calls.run(partial(_find, reach, before_id), writes=False)):
        ids += some
        before_id = some[-1]
    return await change_these(ask, action, sorted(ids)[: agreed.jobs if agreed else None], reach)


def _find(which: Filter, before_id: int, store: Store) -> list[int]:
    return store.find(which, before_id, _FOUND_AT_ONCE)


async def change_these(ask: Ask, action: str, ids: list[int], which: Filter | None = None) -> int:
    """Those that are still in the filter. Each few have a commit, so that other work goes on."""
    chosen, changed = ACTIONS[action], 0
    which = which or Filter(chosen.states, is_root=chosen.is_for_roots)
    for some in chunks(sorted(ids)):
        changed += await ask(calls.run(partial(_apply, chosen, which, list(some)), writes=True))
    return changed


def _apply(action: Action, which: Filter, ids: list[int], store: Store) -> int:
    return action.apply(store, store.lock_if_still(which, ids))


def event_value(text: str) -> object:
    """As an operator has typed it."""
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError):
        raise ValueError('The value must be JSON, such as "ada", 7 or {"ok": true}.') from None

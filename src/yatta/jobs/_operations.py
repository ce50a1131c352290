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


async def preview(ask: Ask, action: str, which: Filter) -> tuple[int, int]:
    """How many jobs it would touch, and a `before_id` that keeps it from touching any newer."""

    def work(which: Filter, store: Store) -> tuple[int, int]:
        before_id = max(store.find(which, NEVER, 1), default=0) + 1
        return store.count(which, before_id), before_id

    reach = within_reach(action, which)
    return await ask(calls.run(partial(work, reach), writes=False)) if reach else (0, 1)


async def change_all(ask: Ask, action: str, which: Filter, before_id: int = NEVER) -> int:
    """From the newest to the oldest, with a commit for each few, so that other work goes on."""
    reach, changed = within_reach(action, which), 0
    while reach:
        find = partial(Store.find, which=reach, before_id=before_id, limit=_FOUND_AT_ONCE)
        if not (ids := await ask(calls.run(find, writes=False))):
            break
        changed += await change_these(ask, action, ids, reach)
        before_id = ids[-1]
    return changed


async def change_these(ask: Ask, action: str, ids: list[int], which: Filter | None = None) -> int:
    """Those that are still in the filter, or else that the action can change."""
    chosen, changed = ACTIONS[action], 0
    which = which or Filter(chosen.states, is_root=chosen.is_for_roots)
    for some in chunks(ids):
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

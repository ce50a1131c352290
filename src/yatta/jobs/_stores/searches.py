"""Finds and counts jobs for an operator.

One index lists them by state and handler. A search skips from each such *section* to the next,
and reads only the end of each, so its cost follows the number of handlers and not that of jobs.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from yatta.jobs._filter import Filter, is_named
from yatta.jobs._rows import NEVER, STATES, WAITING, Name, Row
from yatta.jobs._rules import BEHIND_KEY
from yatta.jobs._stores.claims import Claims
from yatta.jobs._stores.table import chunks

_SMALL_GROUP = 20_000  # the jobs of a larger one are sought among all, where they are common
_MAX_TREE_ROWS, _MAX_TREE_WIDTH = 200, 50
_ABRIDGED = {
    "arguments": "substr(CAST(arguments AS text), 1, 200)",
    "result": "NULL",
    "result_types": "NULL",
    "earlier_attempts": "NULL",
}
_BRIEF_COLUMNS = tuple(_ABRIDGED.get(name, name) for name in Row._fields)
_BY_STATE = "FROM yatta_jobs INDEXED BY yatta_jobs_by_state WHERE true"
_BY_ERROR = "FROM yatta_jobs INDEXED BY yatta_jobs_by_error WHERE error_type IS NOT NULL"
_BY_GROUP = "FROM yatta_jobs INDEXED BY yatta_jobs_by_group WHERE group_key IS NOT NULL"
_BY_PARENT = "FROM yatta_jobs INDEXED BY yatta_jobs_steps WHERE parent_id IS NOT NULL"
_IN_SECTION = "state = :state AND graph_id = :graph_id AND handler = :handler"
# Each order is one that the primary key cannot give, or PostgreSQL might walk through every job.
_NEWEST = "ORDER BY id DESC, run_at DESC"
_NEWEST_OF_FEW = "ORDER BY id + 0 DESC"

Section = tuple[str, str, str]  # a state, a graph id and a handler
Search = tuple[str, str, dict[str, object]]  # where to look, the order, and the parameters


class Searches(Claims):
    def newest(self, which: Filter, before_id: int, limit: int) -> list[Row]:
        return self.wholes(self.find(which, before_id, limit))[::-1]

    def wholes(self, ids: list[int], columns: tuple[str, ...] = Row._fields) -> list[Row]:
        """Oldest first."""
        rows = [row for some in chunks(ids) for row in self._rows("id IN :ids", columns, ids=some)]
        return self._with_progress(sorted(rows))

    def briefs(self, ids: list[int]) -> list[Row]:
        """The same, without what may be large. Of its arguments, each has only the beginning."""
        return self.wholes(ids, _BRIEF_COLUMNS)

    def find(self, which: Filter, before_id: int, limit: int) -> list[int]:
        """The ids of the newest."""
        ids: list[int] = []
        for jobs, order, parameters in self._searches(which):
            after = ids[-1] if len(ids) == limit else 0  # no older one could be among them
            rest = f"{jobs} AND id < :before AND id > :after {order} LIMIT :n"
            found = self._select(
                ("id",), rest, **parameters, before=before_id, after=after, n=limit
            )
            ids = sorted({*ids, *(job_id for (job_id,) in found)}, reverse=True)[:limit]
        return ids

    def count(self, which: Filter, before_id: int = NEVER) -> int:
        return sum(
            self._select(("count(*)",), f"{jobs} AND id < :before", **parameters, before=before_id)[
                0
            ][0]
            for jobs, _, parameters in self._searches(which)
        )

    def sections(self, states: Iterable[str] = STATES, jobs: str = _BY_STATE) -> Iterator[Section]:
        def first(state: str, where: str, name: Name) -> Any:
            rest = f"{jobs} AND state = :state AND {where} ORDER BY graph_id, handler LIMIT 1"
            columns = "graph_id", "handler"
            return self._select(columns, rest, state=state, graph_id=name[0], handler=name[1])

        for state in states:
            name = "", ""
            while found := (
                name[0] and first(state, "graph_id = :graph_id AND handler > :handler", name)
            ) or first(state, "graph_id > :graph_id", name):
                name = tuple(found[0])
                yield state, *name

    def count_section(self, section: Section, limit: int | None) -> int:
        jobs = f"{_BY_STATE} AND {_IN_SECTION}"
        if limit is not None:
            jobs = f"FROM (SELECT 1 {jobs} LIMIT :n) AS counted"
        return int(self._select(("count(*)",), jobs, **_named(section), n=limit)[0][0])

    def count_waiting(self, name: Name) -> tuple[int, int, int | None]:
        """How many are due, how many are not, and when the first fell due."""
        jobs, which = f"{_BY_STATE} AND {_IN_SECTION}", _named((WAITING, *name))
        columns = "count(*)", "min(run_at)"
        [(due, first)] = self._select(columns, f"{jobs} AND run_at <= :now", **which, now=self.time)
        [(later,)] = self._select(columns[:1], f"{jobs} AND run_at > :now", **which, now=self.time)
        return due, later, first

    def count_errors(self, state: str, most: int) -> Iterator[tuple[Name, str, int, int]]:
        """A handler, an error's type, its count and its newest job, for some types of each."""
        jobs = f"{_BY_ERROR} AND {_IN_SECTION}"
        for section in self.sections([state], _BY_ERROR):
            which: dict[str, object] = {**_named(section), "error": ""}
            for _ in range(most):
                rest = f"{jobs} AND error_type > :error ORDER BY error_type LIMIT 1"
                if not (found := self._select(("error_type",), rest, **which)):
                    break
                which["error"], rest = found[0][0], f"{jobs} AND error_type = :error"
                [(count,)] = self._select(("count(*)",), rest, **which)
                for (job_id,) in self._select(("id",), f"{rest} {_NEWEST} LIMIT 1", **which):
                    yield section[1:], found[0][0], count, job_id

    def count_followers(self) -> dict[Name, int]:
        """The jobs that wait behind a unique key."""
        jobs = f"FROM yatta_jobs INDEXED BY yatta_jobs_followers WHERE hold = '{BEHIND_KEY}'"
        columns = "graph_id", "handler", "count(*)"
        found = self._select(columns, f"{jobs} GROUP BY graph_id, handler")
        return {(graph_id, handler): count for graph_id, handler, count in found}

    def count_running(self) -> Counter[str]:
        """By host."""
        rest = "FROM yatta_jobs WHERE host IS NOT NULL GROUP BY host"
        return Counter(dict(self._select(("host", "count(*)"), rest)))

    def tree(self, job_id: int, read: Callable[[list[int]], list[Row]]) -> dict[int, list[Row]]:
        """The nearest steps of a workflow, and of those below it, by their parent's id."""
        # If there are too many, those that an operator looks for are chosen.
        rank = "CASE state WHEN 'failed' THEN 0 WHEN 'running' THEN 1 WHEN 'done' THEN 3 ELSE 2 END"
        steps = f"{_BY_PARENT} AND parent_id = :id"
        rest = f"{steps} ORDER BY {rank}, id LIMIT :n"
        found, parents, room = {}, deque([job_id]), _MAX_TREE_ROWS
        while parents and room:
            parent_id = parents.popleft()
            ids = self._select(("id",), rest, id=parent_id, n=min(room, _MAX_TREE_WIDTH))
            found[parent_id], room = read([step_id for (step_id,) in ids]), room - len(ids)
            parents += (row.id for row in found[parent_id] if row.waits_for is not None)
        return found

    def _searches(self, which: Filter) -> Iterator[Search]:
        tests = {"group_key": which.group, "parent_id": which.parent, "error_type": which.error}
        given: dict[str, object] = {k: value for k, value in tests.items() if value is not None}
        where = "".join(f" AND {column} = :{column}" for column in given)
        where += " AND parent_id + 0 IS NULL" if which.is_root else ""
        if which.ended_by is not None:
            where, given["ended_by"] = f"{where} AND ended_at + 0 <= :ended_by", which.ended_by
        if which.parent is not None or (which.group and self._is_small(which.group)):
            if which.handler is not None:
                where += " AND :name IN (graph_id, graph_id || '.' || handler)"
            if which.states:
                where += " AND state || '' IN :keys"
            jobs = _BY_GROUP if which.parent is None else _BY_PARENT
            yield (
                jobs + where,
                _NEWEST_OF_FEW,
                given | {"name": which.handler, "keys": list(which.states)},
            )
        elif which == Filter():
            yield "FROM yatta_jobs WHERE true", "ORDER BY id DESC", {}
        else:
            jobs = _BY_STATE if which.error is None else _BY_ERROR
            where = where.replace("group_key =", "group_key || '' =")
            for section in self.sections(which.states or STATES, jobs):
                if which.handler is None or is_named(section[1:], which.handler):
                    yield f"{jobs} AND {_IN_SECTION}{where}", _NEWEST, given | _named(section)

    def _is_small(self, group: str) -> bool:
        rest = f"{_BY_GROUP} AND group_key = :group LIMIT 1 OFFSET {_SMALL_GROUP}"
        return not self._select(("1",), rest, group=group)


def _named(section: Section) -> dict[str, object]:
    return dict(zip(("state", "graph_id", "handler"), section, strict=True))

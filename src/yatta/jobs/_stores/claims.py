"""Claims jobs, as their handler's policy allows.

A limit keeps no counter. Under the lock of its row, a claim counts the attempts that have a host.
"""

from __future__ import annotations

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from typing import Any, NamedTuple

from yatta._wire.job_policy import NO_POLICY, JobPolicy, Limit
from yatta.jobs import _rules as rules
from yatta.jobs._limits import LimitUse
from yatta.jobs._rows import (
    DEFAULT_ATTEMPTS,
    DEFAULT_BACKOFF,
    MILLISECOND,
    NEVER,
    ClaimedJob,
    Head,
    Name,
    Row,
    head_of,
)
from yatta.jobs._stores.holds import ADMISSION_COLUMNS, IN_LINE, admissions
from yatta.jobs._stores.migrations import CLAIMABLE, CLAIMABLE_FRONT, IN_GROUP
from yatta.jobs._stores.table import MAX_BYTES, MAX_ROWS, HandlerRow, as_json
from yatta.jobs._stores.workflows import HISTORY_COLUMNS, Workflows

_MAX_ROUNDS = 8
_LOCKED_RETRY = 5 * MILLISECOND
_LOCKED_FRONT = 250 * MILLISECOND  # until then, another host is probably claiming it


class LineIndex(NamedTuple):
    """Where the claimable jobs are, and the column that orders them."""

    jobs: str
    time: str


LINE_INDEXES = (  # by whether they have a group
    LineIndex(f"yatta_jobs INDEXED BY yatta_jobs_claimable WHERE {CLAIMABLE}", "run_at"),
    LineIndex(f"yatta_jobs INDEXED BY yatta_jobs_turns WHERE {CLAIMABLE_FRONT}", "turn_at"),
)
HEAD_COLUMNS = (
    "graph_id", "handler", "priority", "turn_at IS NOT NULL", "coalesce(turn_at, run_at)", "id",
    "attempts_left", "octet_length(arguments)",
)  # fmt: skip
UNEXPIRED = "(expires_at IS NULL OR expires_at > :now OR error IS NOT NULL)"


class Due(NamedTuple):
    run_at: int
    id: int
    attempts_left: int
    size: int
    began_at: int | None
    group: str | None


def _plus(column: str, step: int, value: str = "") -> str:
    """A corrupt number must not overflow its column, which would fail every job in the commit."""
    is_sane = f"{column} BETWEEN 0 AND {2**62}"
    return f"{column} = CASE WHEN {is_sane} THEN {value or column} ELSE 0 END + {step}"


# A policy replaces what the enqueuer left to its defaults. The attempts that were spent stay spent.
_TAKES_ATTEMPTS = f"defaulted & {DEFAULT_ATTEMPTS} > 0 AND :attempts > 0"
_ATTEMPTS_LEFT = f"""CASE WHEN {_TAKES_ATTEMPTS} AND max_attempts BETWEEN 1 AND {2**62}
    THEN greatest(attempts_left - max_attempts + :attempts, 1) ELSE attempts_left END"""
_SIZE = "octet_length(arguments) + coalesce(octet_length(earlier_attempts), 0)"
_CLAIM = f"""
state = 'running', host = :host, began_at = :now, stopped_at = NULL, worker_id = NULL,
error = NULL, error_type = NULL, progress = NULL, turn_at = NULL,
{_plus("claims", 1)}, {_plus("attempt", 1)},
{_plus("attempts_left", -1, _ATTEMPTS_LEFT)},
max_attempts = CASE WHEN {_TAKES_ATTEMPTS} THEN :attempts ELSE max_attempts END,
backoff_ms = CASE WHEN defaulted & {DEFAULT_BACKOFF} > 0 AND :backoff >= 0
    THEN :backoff ELSE backoff_ms END,
limit_name = :limit, ordered_in = coalesce(:ordered_in, ordered_in)"""
_ARCHIVE = """
UPDATE yatta_jobs SET earlier_attempts = new.earlier_attempts
FROM new WHERE yatta_jobs.id = new.id"""
_RUNNING = """FROM yatta_jobs INDEXED BY yatta_jobs_held
WHERE host IS NOT NULL AND limit_name = :name"""
_WITH_TURN = "FROM yatta_jobs INDEXED BY yatta_jobs_ordered WHERE ordered_in = :name"
_FIRST_IN_GROUP = f"""
FROM EACH :keys CROSS JOIN yatta_jobs WHERE id AMONG (
    SELECT id FROM yatta_jobs INDEXED BY yatta_jobs_in_group WHERE {IN_GROUP}
    AND group_key = each.value AND graph_id = :graph_id AND handler = :handler
    ORDER BY run_at, id LIMIT 1)"""


class Claims(Workflows):
    def publish(self, policies: Mapping[Name, JobPolicy]) -> None:
        """Store what others must know of these handlers. It must come before a claim for one."""
        stored, self.changes.handlers = self._stored_handlers(), None
        for name, policy in sorted(policies.items()):
            limit, on_failure = policy.limit, policy.on_failure
            row = HandlerRow(limit.name if limit else None, on_failure and as_json(on_failure))
            if row != stored.get(name, HandlerRow()):
                self._execute(
                    "INSERT INTO yatta_job_handlers (graph_id, handler, limit_name, on_failure) "
                    "VALUES (:graph_id, :handler, :limit_name, :on_failure) "
                    "ON CONFLICT (graph_id, handler) "
                    "DO UPDATE SET limit_name = :limit_name, on_failure = :on_failure",
                    graph_id=name[0], handler=name[1], **row._asdict(),
                )  # fmt: skip
            self._own_handlers[name] = row
        if limits := {p.limit.name: as_json(asdict(p.limit)) for p in policies.values() if p.limit}:
            known = self._select(("name", "definition"), "FROM yatta_job_limits")
            for limit_name, definition in sorted(limits.items() - map(tuple, known)):
                self._execute(
                    "INSERT INTO yatta_job_limits (name, definition) VALUES (:name, :definition) "
                    "ON CONFLICT (name) DO UPDATE SET definition = :definition",
                    name=limit_name, definition=definition,
                )  # fmt: skip

    def limits(self) -> list[LimitUse]:
        """For an operator: those that some handler has, as hosts have stored them."""
        used, found = {row.limit_name for row in self._stored_handlers().values()}, []
        rest = "FROM yatta_job_limits ORDER BY name"
        for name, definition, starts in self._select(("name", "definition", "starts"), rest):
            with suppress(TypeError, ValueError):  # it is corrupt
                limit = Limit(**json.loads(definition))
                found += [LimitUse(limit, self._running(name), starts, self.time)] * (name in used)
        return found

    def handlers_at_limits(self) -> set[Name]:
        """Those whose due jobs, if they have any, a limit is holding back."""
        if not (limits := self.limits()):
            return set()
        due = [head for head in self.heads() if head.run_at <= self.time]
        return {
            name
            for use in limits
            for name in self.handlers_under(use.limit)
            if use.room() <= 0
            or not any(
                head.is_grouped or (use.room_in(None) > 0 and not use.limit.ordered)
                for head in due
                if head[:2] == name
            )
        }

    @abstractmethod
    def heads(self) -> list[Head]:
        """It costs one search of an index for each head, however many jobs wait behind it."""

    def claim(
        self, head: Head, host: str, free: int, most: int, policy: JobPolicy = NO_POLICY
    ) -> tuple[list[ClaimedJob], Head | None]:
        """Claim up to `most` due jobs from `head` on. Also returns the first that was left.

        Only the first `free` of them may be on their last attempt.
        """
        if (limit := policy.limit) is None:
            return self._claim_in_rounds(head, host, free, most, policy, None)
        locked_out = head._replace(blocked_until=self.time + _LOCKED_RETRY)
        if not (starts := self._lock_limits([limit.name])):
            return [], locked_out
        running = self._running(limit.name)
        # A job that the count saw to have ended may have left its key to the next in order.
        if limit.ordered and not self.admit_by_key():
            return [], locked_out
        use = LimitUse(limit, running, starts[limit.name], self.time)

        def room() -> float:
            return use.room() if head.is_grouped else min(use.room(), use.room_in(None))

        claimed: list[ClaimedJob] = []
        next_head: Head | None = head
        if (most := int(min(most, room()))) > 0 and limit.ordered and not head.is_grouped:
            claimed, next_head = self._claim_in_order(head, host, policy, use)
        elif most > 0:
            claimed, next_head = self._claim_in_rounds(head, host, most, most, policy, use)
        if claimed and limit.rate:
            sql = "UPDATE yatta_job_limits SET starts = :starts WHERE name = :name"
            self._execute(sql, name=limit.name, starts=json.dumps(use.starts))
        if next_head is not None and room() <= 0:
            next_head = next_head._replace(blocked_until=use.opens_at())
        return claimed, next_head

    def _claim_in_rounds(
        self, head: Head, host: str, free: int, most: int, policy: JobPolicy, use: LimitUse | None
    ) -> tuple[list[ClaimedJob], Head | None]:
        """A group that gives up its front gets another, which the next round may claim."""
        claimed: list[ClaimedJob] = []
        changes = self.changes
        for _ in range(_MAX_ROUNDS):
            if (room := MAX_BYTES - changes.claimed_bytes) <= 0:
                break
            wanted = min(most - len(claimed), room // max(head.size, 1) + 1)
            due, known = self._due(head, wanted + 1, policy), len(changes.claimable)
            if head.is_grouped and not (due and due[0].id == head.id):
                self._pass_locked_fronts(head, due[0].run_at if due else self.time)
            count = 0
            for each in due[:wanted]:
                if room <= 0 or (len(claimed) + count >= free and each.attempts_left <= 1):
                    break
                count, room = count + 1, room - each.size
            changes.claimed_bytes = MAX_BYTES - room
            taken = self._within_limit(due[:count], use) if use else due[:count]
            claimed += self._take(taken, host, policy)
            left = [Head(*head[:4], *due[count][:4])] if count < len(due) else []
            if head.is_grouped:
                if groups := {each.group for each in taken if each.group}:
                    # A group gets several only if no other is waiting, and it could run them.
                    is_alone = not (left or (use and (use.limit.per_group or use.limit.ordered)))
                    share = 1 + (most - len(claimed)) // len(groups) if is_alone else 1
                    self._top_up(head[:4], groups, share)
                fronts = changes.claimable[known:]
                left += (h for h in fronts if h[:4] == head[:4] and h.run_at <= self.time)
            if not left:
                return claimed, None
            head = min(left)
            if not (head.is_grouped and count and len(claimed) < most):
                break
        return claimed, head

    def _pass_locked_fronts(self, head: Head, until: int) -> None:
        """One that an application's transaction has locked must not hold up its group."""
        rest = (
            f"FROM {LINE_INDEXES[True].jobs} AND {IN_LINE} AND turn_at BETWEEN :run_at AND :until "
            f"ORDER BY turn_at LIMIT {MAX_ROWS}"
        )
        if (until := min(until, self.time - _LOCKED_FRONT)) >= head.run_at:
            found = self._select(("group_key",), rest, **head._asdict(), until=until)
            self._top_up(head[:4], {group for (group,) in found}, 1)

    def _within_limit(self, due: list[Due], use: LimitUse) -> list[Due]:
        """Those that their groups have room for. The others are parked."""
        groups = list({each.group for each in due if each.group and use.room_in(each.group) > 0})
        firsts = self._firsts(use.limit, groups) if use.limit.ordered and groups else {}
        taken, parked = [], []
        for each in due:
            if use.room_in(each.group) > 0 and firsts.get(each.group, each.id) == each.id:
                use.begin(each.group)
                taken.append(each)
            else:
                parked.append(each.id)
        if parked:
            sql = f"UPDATE yatta_jobs SET hold = '{rules.AT_LIMIT}' WHERE id IN :ids"
            self._execute(sql, ids=parked)
            self.changes.has_parked = True
        return taken

    def _firsts(self, limit: Limit, groups: list[str]) -> dict[str | None, int]:
        """The job whose turn it is in each group. It is made claimable, if it was held."""
        columns = "hold", "group_key", *ADMISSION_COLUMNS
        waiting = chain.from_iterable(
            self._select(columns, _FIRST_IN_GROUP, graph_id=graph_id, handler=handler, keys=groups)
            for graph_id, handler in self.handlers_under(limit)
        )
        firsts = {each[1]: each for each in sorted(waiting, key=lambda r: r[5:7], reverse=True)}
        rest = f"{_WITH_TURN} AND group_key IN :keys"
        firsts |= {r[1]: r for r in self._select(columns, rest, name=limit.name, keys=groups)}
        held = admissions(rest for hold, *rest in firsts.values() if hold)
        self._admit([(g, head._replace(run_at=max(head.run_at, self.time))) for g, head in held])
        return {group: each[6] for group, each in firsts.items()}

    def _claim_in_order(
        self, head: Head, host: str, policy: JobPolicy, use: LimitUse
    ) -> tuple[list[ClaimedJob], Head | None]:
        """For jobs with no group. They are not parked: their whole line waits."""
        names = self.handlers_under(use.limit)
        heads = [each for each in self.heads() if each[:2] in names and not each.is_grouped]
        if not (own := next((each for each in heads if each[:4] == head[:4]), None)):
            return [], None
        rest = "ordered_in = :name AND group_key IS NULL"
        heads = list(map(head_of, self._rows(rest, name=use.limit.name))) or heads
        first = min(heads, key=lambda each: (each.run_at, each.id))
        due = self._due(first, 1, policy) if first[:4] == head[:4] else []
        taken = self._within_limit([each for each in due if each.id == first.id], use)
        until = first.run_at if first.run_at > self.time else NEVER
        return self._take(taken, host, policy), own._replace(blocked_until=until)

    def handlers_under(self, limit: Limit) -> list[Name]:
        return [name for name, row in self._handlers().items() if row.limit_name == limit.name]

    def _running(self, limit_name: str) -> Counter[str | None]:
        return Counter(
            group for (group,) in self._select(("group_key",), _RUNNING, name=limit_name)
        )

    def _due(self, head: Head, count: int, policy: JobPolicy) -> list[Due]:
        time = LINE_INDEXES[head.is_grouped].time
        columns = time, "id", _ATTEMPTS_LEFT, _SIZE, "began_at", "group_key"
        found = self._lock_due(head, count, columns, attempts=policy.max_attempts or 0)
        return list(map(Due._make, found))

    def _take(self, due: list[Due], host: str, policy: JobPolicy) -> list[ClaimedJob]:
        if not due:
            return []
        if repeats := [each.id for each in due if each.began_at is not None]:
            rows = self._rows("id IN :ids", (*Row._fields[:-1], "''"), ids=repeats)
            archived = [(row.id, rules.archived_attempts(row)) for row in rows]
            self._execute(_ARCHIVE, (("id", "earlier_attempts"), archived))
        place, limit = {each.id: index for index, each in enumerate(due)}, policy.limit
        parameters = {
            "attempts": policy.max_attempts or 0,
            "backoff": -1 if policy.backoff_ms is None else policy.backoff_ms,
            "limit": limit and limit.name,
            "ordered_in": limit.name if limit and limit.ordered else None,
        }
        width = len(own := ClaimedJob._fields[:-1])
        columns = (*own, *HISTORY_COLUMNS) if policy.is_workflow else own
        found = self._update(_CLAIM, list(place), columns, host=host, now=self.time, **parameters)
        claimed = [
            ClaimedJob._make((*row[:width], self._history(*row[width:]) if row[width:] else None))
            for row in found
        ]
        return sorted(claimed, key=lambda job: place[job.id])

    @abstractmethod
    def _lock_due(
        self, head: Head, count: int, columns: tuple[str, ...], **parameters: object
    ) -> list[Any]:
        """The first due jobs from `head` on that have not expired, and that nobody has locked."""

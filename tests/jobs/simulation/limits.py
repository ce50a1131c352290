"""The handlers' policies in each run, and what they promise of every commit."""

from collections import Counter, defaultdict

from jobs.simulation.flows import program
from yatta._wire.job_policy import JobPolicy, policy_of
from yatta.jobs import Limit
from yatta.jobs import _rules as rules

LIMITS = (
    None,
    Limit("shared", running=2),
    Limit("shared", running=3, per_group=1),
    Limit("shared", rate=3, per_ms=4_000),
    Limit("shared", ordered=True),
    Limit("shared", running=2, rate=8, per_ms=2_000, ordered=True),
)


def policies_for(seed):
    limit = LIMITS[seed % len(LIMITS)]
    return {
        "a": JobPolicy(limit=limit),
        "b": JobPolicy(max_attempts=3, backoff_ms=300, limit=limit, on_failure=("g", "c")),
        "c": JobPolicy(on_failure=("g", "c")),
        "w": policy_of(program),
    }


class LimitChecker:
    def __init__(self, policies, seen):
        self._policies, self._seen = policies, seen
        self._limit = policies["a"].limit
        self._starts = []

    def check_commit(self, before, after, now):
        self._check_failures(before, after)
        if (limit := self._limit) is None:
            return
        rows = [row for row in after.values() if self._policies[row.handler].limit]
        self._seen["parked"] += any(row.hold == "limit" for row in rows)
        running = Counter(row.group_key for row in rows if row.host)
        assert running.total() <= (limit.running or running.total())
        per_group = 1 if limit.ordered else limit.per_group or running.total()
        assert max(running.values(), default=0) <= per_group
        self._seen["at the cap"] += running.total() == limit.running
        claimed = [r for r in rows if r.claims > (before[r.id].claims if r.id in before else 0)]
        if limit.rate:
            self._starts = [at for at in self._starts if at > now - limit.per_ms * 1000]
            self._starts += [now] * len(claimed)
            assert len(self._starts) <= limit.rate
            self._seen["at the rate"] += len(self._starts) == limit.rate
        if limit.ordered:
            self._check_order(before, rows, claimed)

    def _check_order(self, before, rows, claimed):
        waiting = defaultdict(list)
        for row in rows:
            if row.state == "waiting" and row.hold != "unique":
                waiting[row.group_key].append(row)
        for row in claimed:
            others, old = waiting[row.group_key], before.get(row.id)
            assert not any(each.ordered_in for each in others), "a job keeps its turn"
            if not (old and old.ordered_in):
                overtaken = [e for e in others if (e.run_at, e.id) < (row.run_at, row.id)]
                assert overtaken == []
                self._seen["in order"] += bool(others)

    def _check_failures(self, before, after):
        made = [row for row in after.values() if row.failed_id and row.id not in before]
        for row in after.values():
            old = before.get(row.id)
            if row.state == "failed" and old and old.state != "failed":
                self._seen["expired"] += row.error == rules.EXPIRED
                assert row.error != rules.EXPIRED or row.expires_at <= row.ended_at
                followers = [each for each in made if each.failed_id == row.id]
                is_owed = bool(self._policies[row.handler].on_failure and not row.failed_id)
                # A job can expire before any host that has its handler has been heard of.
                assert len(followers) == is_owed or (not followers and not row.claims)
                assert all(each.group_key == row.group_key for each in followers)
                self._seen["on_failure"] += len(followers)

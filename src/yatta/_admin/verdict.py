"""Decides what is wrong with a service, from its status alone. Nothing else judges.

Each rule yields findings. A finding is `critical` if work is not getting done, and otherwise a
`warning`. It is about the present, or the last minute, and so it clears by itself.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from yatta._admin.events import SERVICE
from yatta._admin.history import RECENT_S
from yatta._admin.onsets import WARNING_SHARE
from yatta._admin.report import Data, name_of
from yatta._admin.text import duration, listing, plural
from yatta._admin.timeline import Level, Scope

LEVELS: tuple[Level, ...] = ("ok", "warning", "critical")

# A task is overdue once it has run for a fixed time, and also this many times its handler's median.
OVERDUE_FACTOR = 4
STALLED_MS = 5000  # the fixed time, if calls are waiting and every other task is overdue too
SLOW_TASK_MS = 10_000  # the fixed time otherwise
# A task whose handler has no median is slow after this share of its deadline, or else this time.
SLOW_SHARE_OF_DEADLINE = 0.25
SLOW_WITHOUT_DEADLINE_MS = 60_000
LONG_WAIT_MS = 5000
LONG_JOB_WAIT_MS = 60_000
MISSING_HANDLER_MS = 10_000  # longer than a deploy takes to bring one
CRITICAL_SHARE = 0.25  # of a handler's recent calls, for failing or shedding
CRITICAL_COUNT = 3  # fewer failures or incidents than this are never critical

_INCIDENTS = {
    "crash": ("worker", "crashed"),
    "kill": ("worker", "had to be killed"),
    "memory_kill": ("worker", "had to be killed at the memory limit"),
    "failed_mount": ("worker", "failed to mount a subsystem"),
    "member_exit": ("member", "died"),
    "failed_boot": ("member", "failed to boot"),
}
_MOST_NAMED = 3  # subjects, in the summary


@dataclass(frozen=True)
class Finding:
    level: Level
    code: str  # with `subject` and `variant`, it identifies it from one status to the next
    scope: Scope
    subject: str
    text: str
    since: float
    task: Data | None = None  # whose live stack would explain it
    stack: str | None = None
    variant: object = None


def judge(status: Data, earlier: Iterable[Finding] = ()) -> list[Finding]:
    """All that is wrong, the worst first. What was among the `earlier` findings keeps its date."""
    rules = _of_service, _of_members, _of_pools, _of_tasks, _of_incidents, _of_handlers, _of_jobs
    dates = {
        (each.code, each.subject, each.variant): each.since
        for each in earlier
        if each.code not in ("failing", "shedding")  # their onsets can move on
    }
    alike = defaultdict[tuple[str, str, object], list[Finding]](list)
    for rule in rules:
        for finding in rule(status):
            alike[finding.code, finding.subject, finding.variant].append(finding)
    findings = [_merge(group, dates.get(key)) for key, group in alike.items()]
    return sorted(findings, key=lambda each: (-LEVELS.index(each.level), each.since))


def level_of(findings: Iterable[Finding]) -> Level:
    return max((each.level for each in findings), key=LEVELS.index, default=LEVELS[0])


def summary_of(findings: Sequence[Finding]) -> str:
    """Names the subjects of the worst level, and only counts lesser findings."""
    if not findings:
        return "All is well"
    level = level_of(findings)
    subjects = list(dict.fromkeys(each.subject for each in findings if each.level == level))
    summary = f"{level.capitalize()}: {', '.join(subjects[:_MOST_NAMED])}"
    if len(subjects) > _MOST_NAMED:
        summary += f" and {len(subjects) - _MOST_NAMED} more"
    lesser = sum(each.level != level for each in findings)
    return f"{summary} (and {plural(lesser, 'warning')})" if lesser else summary


def _merge(alike: list[Finding], since: float | None) -> Finding:
    """One finding for all the members or tasks that have the same trouble: the oldest."""
    oldest = min(alike, key=lambda each: each.since)
    more = f" And {len(alike) - 1} more like it." if len(alike) > 1 else ""
    return replace(oldest, text=oldest.text + more, since=since or oldest.since)


def _of_service(status: Data) -> Iterator[Finding]:
    state, restart, now = status["state"], status["restart"], status["time"]
    if state != "serving":
        yield Finding("warning", state, "service", SERVICE, f"The service is {state}.", now)
    elif not any(member["state"] == "serving" for member in status["members"]):
        yield Finding("critical", "down", "service", SERVICE, "No member is serving.", now)
    if restart and restart["state"] == "abandoned":
        text = "The last rolling restart was abandoned, so old code may be running. See the log."
        yield Finding("warning", "restart_abandoned", "service", SERVICE, text, restart["time"])


def _of_members(status: Data) -> Iterator[Finding]:
    for member in status["members"]:
        subject = f"member {member['pid']}"
        if member["stale"]:
            what = "Its loop has been blocked" if member["stack"] else "It has been silent"
            text = f"Member {member['pid']} is not answering. {what} for "
            text += f"{duration(member['silent_ms'])}."
            since = _ago(status, member["silent_ms"])
            level: Level = "critical" if member["silent_ms"] >= STALLED_MS else "warning"
            finding = Finding(level, "not_answering", "member", subject, text, since)
            yield replace(finding, stack=member["stack"])
        elif member["unready"] and member["state"] == "serving":
            text = f"Member {member['pid']} is not ready: {member['unready']}."
            yield Finding("critical", "not_ready", "member", subject, text, status["time"])


def _of_pools(status: Data) -> Iterator[Finding]:
    medians = _medians(status)
    for member in _answering(status):
        for pool in member["pools"]:
            name, workers = (
                pool["name"],
                [w for w in member["workers"] if w["pool"] == pool["name"]],
            )
            # Those that wait for their own subsystem's limit are not waiting for the pool.
            backlogs = [each for each in pool["backlogs"] if not each["limit"]]
            for each in (each for each in pool["backlogs"] if each["limit"]):
                yield from _of_subsystem_at_limit(status, member, workers, each, medians)
            queued = sum(each["queued"] for each in backlogs)
            waited_ms = max((each["oldest_queued_ms"] for each in backlogs), default=0)
            where, waiting = f"{name} in member {member['pid']}", _waiting(queued, waited_ms)
            if pool["outage"]:
                text = f"{where} cannot start a worker. See the log."
                yield Finding("critical", "outage", "pool", name, text, status["time"])
            elif queued and _are_stuck(workers, medians):
                tasks = [_located(member, each, each["tasks"][0]) for each in workers]
                names = listing(Counter(each["name"] for each in tasks))
                stuck_ms = min(each["age_ms"] for each in tasks)
                text = f"{where} has stalled, with {waiting}. "
                text += f"Every worker has been held for {duration(stuck_ms)} or more, by {names}."
                since = _ago(status, stuck_ms)
                yield Finding("critical", "stalled", "pool", name, text, since, tasks[0])
            elif waited_ms >= LONG_WAIT_MS:
                text = f"{where} is behind, with {waiting}."
                yield Finding("warning", "behind", "pool", name, text, _ago(status, waited_ms))


def _of_subsystem_at_limit(
    status: Data, member: Data, workers: list[Data], backlog: Data, medians: dict[str, float | None]
) -> Iterator[Finding]:
    name, waited_ms = backlog["subsystem"], backlog["oldest_queued_ms"]
    own = [(worker, t) for worker in workers for t in worker["tasks"] if t["subsystem"] == name]
    is_blocked = bool(own) and all(_is_overdue(task, STALLED_MS, medians) for _, task in own)
    if is_blocked or waited_ms >= LONG_WAIT_MS:
        tasks = [_located(member, *each) for each in own]
        text = f"{name} in member {member['pid']} is at its max_concurrency of {backlog['limit']}, "
        text += f"with {_waiting(backlog['queued'], waited_ms)}."
        finding = Finding("warning", "at_limit", "subsystem", name, text, _ago(status, waited_ms))
        if is_blocked:
            held = duration(min(each["age_ms"] for each in tasks))
            text += (
                f" It has been held for {held}, by {listing(Counter(t['name'] for t in tasks))}."
            )
            finding = replace(finding, level="critical", text=text, task=tasks[0])
        yield finding


def _waiting(count: int, longest_ms: float) -> str:
    return f"{plural(count, 'call')} waiting, the oldest for {duration(longest_ms)}"


def _of_tasks(status: Data) -> Iterator[Finding]:
    medians = _medians(status)
    for member in _answering(status):
        for worker in member["workers"]:
            for task in worker["tasks"]:
                if _is_slow(task, medians):
                    name, since = name_of(task), _ago(status, task["age_ms"])
                    text = f"{name} has run for {duration(task['age_ms'])} on {worker['id']}"
                    text += f" of member {member['pid']}"
                    usual_ms = medians.get(name)
                    text += f", and usually takes {duration(usual_ms)}." if usual_ms else "."
                    located = _located(member, worker, task)
                    yield Finding("warning", "slow_task", "handler", name, text, since, located)


def _of_incidents(status: Data) -> Iterator[Finding]:
    entries = [each for each in _recent_entries(status) if each["kind"] in _INCIDENTS]
    totals = Counter[tuple[str, str]]()
    for entry in entries:
        totals[entry["kind"], entry["subject"]] += entry["count"]
    for entry in entries:
        kind, scope, subject = entry["kind"], entry["scope"], entry["subject"]
        noun, happened = _INCIDENTS[kind]
        where = {"handler": f" because of {subject}", "pool": f" in {subject}"}.get(scope, "")
        text = f"{plural(entry['count'], noun)} {happened}{where}."
        if totals[kind, subject] > entry["count"]:  # then others had another cause
            text += f" {entry['text'].removeprefix(f'{subject} crashed its worker. ')}"
        level: Level = "critical" if totals[kind, subject] >= CRITICAL_COUNT else "warning"
        finding = Finding(level, kind, scope, subject, text, entry["first"])
        yield replace(finding, stack=entry["stack"], variant=entry["id"])


def _of_handlers(status: Data) -> Iterator[Finding]:
    """Calls that were lost with a worker count against whoever killed it, and so not here."""
    for handler in status["handlers"]:
        name, recent = name_of(handler), handler["recent"]
        began = dict.fromkeys(("failing", "shedding"), status["time"]) | handler["onsets"]
        failed = recent["raised"] + recent["timed_out"] + recent["refused"]
        calls = recent["ok"] + recent["lost"] + recent["shed"] + failed
        of_all = f"of {plural(calls, 'call')} in the last minute"
        if level := _level_of_share(failed, calls):
            ways = {"timed out": recent["timed_out"], "refused": recent["refused"]}
            ways |= recent["exceptions"] or {"raised": recent["raised"]}
            text = f"{name} failed {failed:,} {of_all}: {listing(+Counter(ways))}."
            timeout = handler["last_timeout"] if recent["timed_out"] else None
            finding = Finding(level, "failing", "handler", name, text, began["failing"])
            yield replace(finding, stack=timeout and timeout["stack"])
        if level := _level_of_share(recent["shed"], calls):
            text = f"{name} is overloaded: {recent['shed']:,} {of_all} never began."
            yield Finding(level, "shedding", "handler", name, text, began["shedding"])


def _of_jobs(status: Data) -> Iterator[Finding]:
    for queue in status["jobs"]:
        name = queue["name"]
        if queue["error"]:
            text = f"The job queue cannot read its database ({queue['error']}). See the log."
            yield Finding("critical", "database_away", "jobs", name, text, status["time"])
        else:
            yield from _of_backlogs(status, queue)
        failures = [each for each in _recent_entries(status) if each["kind"] == "job_failed"]
        if failures := [each for each in failures if each["subject"] == name]:
            text = f"{plural(sum(each['count'] for each in failures), 'job')} failed for good"
            # There is none if they have all been retried.
            if job := next(
                (j for j in queue["failures"] if j["time"] >= failures[0]["first"]), None
            ):
                text += f", most recently {job['name']} with {job['type'] or 'no recorded error'}"
            yield Finding("warning", "jobs_failing", "jobs", name, f"{text}.", failures[0]["first"])


def _of_backlogs(status: Data, queue: Data) -> Iterator[Finding]:
    for handler in (each for each in queue["handlers"] if each["due"]):
        name, held, waited_ms = handler["name"], handler["held"], handler["oldest_wait_ms"]
        if held == "paused":
            cause = f"{name} is paused."
        elif held == "no host" and waited_ms >= MISSING_HANDLER_MS:
            cause = f"No host has the handler {name}."
        elif waited_ms < LONG_JOB_WAIT_MS:
            continue
        elif held == "unique":
            cause = f"{name} waits for jobs with the same unique keys."
        elif held == "limit":
            cause = f"{name} is at its limit."
        elif running := queue["counts"]["running"]:
            cause = f"{name} is behind, with {running:,} running in the queue."
        else:
            cause = f"{name} is behind. None is running: check that the hosts are not paused."
        due = plural(handler["due"], "job")
        text = f"{cause} It has {due} due, the oldest for {duration(waited_ms)}."
        code = "jobs_paused" if held == "paused" else "jobs_behind"
        since = _ago(status, waited_ms)
        yield Finding("warning", code, "jobs", queue["name"], text, since, variant=name)


def _level_of_share(count: int, calls: int) -> Level | None:
    if count >= max(CRITICAL_SHARE * calls, CRITICAL_COUNT):
        return "critical"
    return "warning" if count and count >= WARNING_SHARE * calls else None


def _are_stuck(workers: Sequence[Data], medians: dict[str, float | None]) -> bool:
    # A worker lists only its oldest tasks. One that has lately ended another is not stuck.
    return bool(workers) and all(
        worker["tasks"]
        and (worker["idle_ms"] is None or worker["idle_ms"] >= STALLED_MS)
        and all(_is_overdue(task, STALLED_MS, medians) for task in worker["tasks"])
        for worker in workers
    )


def _is_slow(task: Data, medians: dict[str, float | None]) -> bool:
    if medians.get(name_of(task)):
        return _is_overdue(task, SLOW_TASK_MS, medians)
    if task["remaining_ms"] is None:
        return bool(task["age_ms"] >= SLOW_WITHOUT_DEADLINE_MS)
    allowed_ms = task["age_ms"] + task["remaining_ms"]
    return bool(task["age_ms"] >= max(SLOW_TASK_MS, SLOW_SHARE_OF_DEADLINE * allowed_ms))


def _is_overdue(task: Data, least_ms: float, medians: dict[str, float | None]) -> bool:
    usual_ms = medians.get(name_of(task)) or 0
    return bool(task["age_ms"] >= max(least_ms, OVERDUE_FACTOR * usual_ms))


def _medians(status: Data) -> dict[str, float | None]:
    """How long each handler usually takes. One that mostly hangs until its deadline has no say."""
    return {
        name_of(each): each["overall"]["run_p50_ms"]
        for each in status["handlers"]
        if each["overall"]["ok"] > each["overall"]["timed_out"] + each["overall"]["cancelled"]
    }


def _answering(status: Data) -> Iterator[Data]:
    """The tasks of a stale member only seem to run on, since nothing collects their results."""
    return (member for member in status["members"] if not member["stale"])


def _recent_entries(status: Data) -> Iterator[Data]:
    return (each for each in status["timeline"] if status["time"] - each["last"] < RECENT_S)


def _located(member: Data, worker: Data, task: Data) -> Data:
    where = {"member": member["pid"], "worker": worker["id"], "id": task["id"]}
    return {"name": name_of(task), "age_ms": task["age_ms"], **where}


def _ago(status: Data, ms: float) -> float:
    return float(status["time"] - ms / 1000)

"""What is measured. Each function takes one sample, at a fraction of its full size."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import ceil
from statistics import median

import psutil

from benchmarks.jobs.handlers import LIMITED_NAPS, LOGGED_EVERY, NAP_S, NAPS_AT_ONCE
from benchmarks.jobs.trial import Trial

ON_SQLITE = ("Yatta", "SQLite"), ("Huey", "SQLite")
ON_POSTGRES = ("Yatta", "PostgreSQL"), ("Procrastinate", "PostgreSQL"), ("PgQueuer", "PostgreSQL")
EVERY_QUEUE, ONLY_YATTA = (*ON_SQLITE, *ON_POSTGRES), (ON_SQLITE[0], ON_POSTGRES[0])
WITH_WORKFLOWS = (*ONLY_YATTA, ("DBOS", "SQLite"), ("DBOS", "PostgreSQL"))

# Enough jobs to keep each queue busy for a few seconds.
_JOBS = {"Yatta": 40_000, "Huey": 6_000, "Procrastinate": 2_000, "PgQueuer": 15_000}


def _scaled(count: float, scale: float) -> int:
    return max(ceil(count * scale / LOGGED_EVERY), 3) * LOGGED_EVERY


def _rate(trial: Trial, count: int) -> float:
    """Jobs begun in a second, leaving out the first and last tenth, when hosts start and stop."""
    times = sorted(trial.times("began", count // LOGGED_EVERY).values())
    middle = times[len(times) // 10 : len(times) - len(times) // 10]
    return (len(middle) - 1) * LOGGED_EVERY / (middle[-1] - middle[0])


def _cpu_s(processes: list[psutil.Process]) -> float:
    """From the scheduler's own count, since clock ticks are too coarse for an idle process."""
    total_ns = 0
    for process in processes:
        for thread in process.threads():
            with suppress(OSError), open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
                total_ns += int(file.read().split()[0])
    return total_ns / 1e9


def throughput(trial: Trial, scale: float, groups: int = 0) -> float:
    trial.run("fill", count := _scaled(_JOBS[trial.queue], scale), groups=groups)
    trial.start_host()
    return _rate(trial, count)


def enqueuing(trial: Trial, scale: float) -> float:
    trial.run("fill", 1)
    trial.run("flood", count := _scaled(_JOBS[trial.queue] / 2, scale))
    return count / (trial.times("end")[count] - trial.times("start")[0])


def latency(is_same_host: bool, trial: Trial, scale: float, **settings: object) -> float:
    count = ceil(15 * scale)
    trial.run("fill", 1)
    trial.start_host(own_jobs=count if is_same_host else 0, **settings)
    trial.times("began", 1)
    if not is_same_host:
        trial.run("trickle", count)
    began = trial.times("began", count + 1)
    return 1000 * median(began[number] - at for number, at in trial.times("sent").items())


def beside_held(count: int, groups: int, trial: Trial, scale: float) -> float:
    """The delay of a job in another group. The held jobs' handler has used up its rate."""
    if count := ceil(count * scale):
        trial.run("fill", count, handler="limited.rare", groups=ceil(groups * scale))
        trial.settle()
    return latency(True, trial, scale, group="other")


def overtaking(trial: Trial, scale: float) -> float:
    """How many of a backlog begin between another tenant's `enqueue` and its job."""
    trial.run("fill", ceil(100_000 * scale) + 1000, handler="work.slow", groups=1)
    trial.start_host(own_jobs=(count := ceil(15 * scale)), group="other")
    began, others = trial.times("began", count), trial.times("slow").values()
    return max(
        sum(at < each < began[n] for each in others) for n, at in trial.times("sent").items()
    )


def limited(trial: Trial, scale: float) -> float:
    return 100 * many_hosts(4, trial, scale, "limited.nap") * NAP_S / LIMITED_NAPS


def claim(others: int, state: str, trial: Trial, scale: float) -> float:
    """One job at a time, so that each has a claim and a commit of its own."""
    count, others = _scaled(1000, scale), ceil(others * scale)
    if state == "done":
        trial.run("fill", others)
        trial.execute("UPDATE yatta_jobs SET state = 'done', ended_at = run_at, result = 'null'")
    trial.run("fill", count + (others if state == "waiting" else 0))
    trial.start_host(max_running=1)
    return 1000 / _rate(trial, count)


def _fill_with_history(trial: Trial, scale: float) -> None:
    """Ten handlers' jobs, of which half are done, a tenth failed and the rest not yet run."""
    trial.run("fill", ceil(900_000 * scale))
    trial.execute(
        "UPDATE yatta_jobs SET handler = 'h' || (id / 10 % 10), "
        "state = CASE WHEN id % 10 < 5 THEN 'done' WHEN id % 10 = 5 THEN 'failed' ELSE state END, "
        "ended_at = CASE WHEN id % 10 <= 5 THEN run_at END, "
        "error_type = CASE WHEN id % 10 = 5 THEN 'Error' || (id / 100 % 3) END, "
        "group_key = CASE WHEN id % 10 > 5 THEN NULL WHEN id % 3 = 0 THEN 'large' "
        "ELSE 'tenant-' || (id % 997) END"
    )
    trial.run("fill", 1, handler="flows.fan")
    trial.run("fill", ceil(100_000 * scale), handler="work.step")
    trial.execute(
        "UPDATE yatta_jobs SET parent_id = (SELECT id FROM yatta_jobs WHERE handler = 'fan'), "
        "step_key = '=' || id, state = 'done', ended_at = run_at WHERE handler = 'step'"
    )
    trial.execute("UPDATE yatta_jobs SET hold = 'workflow', waits_for = '{}' WHERE handler = 'fan'")
    if trial.store == "PostgreSQL":
        trial.execute("VACUUM ANALYZE yatta_jobs")  # as the server would soon do by itself


def slowest_view(trial: Trial, scale: float) -> float:
    _fill_with_history(trial, scale)
    trial.run("look", 0)
    return 1000 * max(trial.times("view"))


def beside_history(is_open: bool, trial: Trial, scale: float) -> float:
    _fill_with_history(trial, scale)
    trial.run("fill", count := _scaled(3 * _JOBS["Yatta"], scale))
    trial.start_host(**({"page_is_open": 1} if is_open else {}))
    return _rate(trial, count)


def idle(trial: Trial, scale: float, sleepers: int = 0) -> float:
    if sleepers:
        trial.run("fill", ceil(sleepers * scale), handler="flows.sleeper")
        trial.settle()
    trial.run("fill", 1)
    trial.start_host()
    trial.times("began", 1)
    time.sleep(2 * scale)
    processes = trial.host_processes() + trial.server_processes()
    before = _cpu_s(processes)
    time.sleep(seconds := 5 * scale)
    return 100 * (_cpu_s(processes) - before) / seconds


def steps(name: str, count: int, at_once: int, rounds: int, trial: Trial, scale: float) -> float:
    """From the first `enqueue` to the last result."""
    count, at_once, rounds = (ceil(each * scale) for each in (count, at_once, rounds))
    trial.run("flows", rounds, workflow=f"{name} {count} {at_once}")
    return count * at_once * rounds / (trial.times("end")[0] - trial.times("start")[0])


def many_hosts(hosts: int, trial: Trial, scale: float, handler: str = "work.nap") -> float:
    """Such jobs are too slow to be claimed ahead, so they share few commits."""
    hosts = ceil(hosts * scale)
    for _ in range(hosts):
        trial.start_host(handler=handler)
    while len(trial.host_processes()) < 3 * hosts:  # each has a fork server and a worker
        time.sleep(0.1)
    time.sleep(scale)
    capacity = hosts * NAPS_AT_ONCE / NAP_S
    trial.run("fill", count := _scaled(6 * capacity, scale), handler=handler)
    return _rate(trial, count)


def server_cost(hosts: int, trial: Trial, scale: float) -> float:
    many_hosts(hosts, trial, scale)
    count = len(trial.times("began")) * LOGGED_EVERY
    return 1e6 * _cpu_s(trial.server_processes()) / count


@dataclass(frozen=True)
class Row:
    title: str
    measure: Callable[[Trial, float], float]
    queues: tuple[tuple[str, str], ...] = ONLY_YATTA
    repeated: bool = False  # in every round, and not only in the last


_CLAIM = "one job at a time, with a {}, ms a job"
_HOSTS = "{} hosts with 10 places each, jobs of 100 ms: jobs/s, of at most {:,}"
JOB_ROWS = {
    "throughput": Row("trivial jobs, jobs/s", throughput, EVERY_QUEUE, True),
    "one-group": Row("the same, in one group", partial(throughput, groups=1), repeated=True),
    "groups": Row("the same, in 100 groups", partial(throughput, groups=100), repeated=True),
    "enqueue": Row("100 concurrent callers of `enqueue`, jobs/s", enqueuing, EVERY_QUEUE, True),
    "near": Row("from `enqueue` to begun, in the same process, ms", partial(latency, True)),
    "far": Row("the same, from another process, ms", partial(latency, False), EVERY_QUEUE),
    "near-group": Row("in the same process and in a group, ms", partial(beside_held, 0, 0)),
    "held": Row("the same, with a million held in one group", partial(beside_held, 10**6, 1)),
    "held-groups": Row("the same, with 100,000 groups held", partial(beside_held, 10**5, 10**5)),
    "fair": Row("most jobs of a tenant's 100,000 that begin before another's", overtaking),
    "limit": Row("`running=20` on 4 hosts, jobs of 100 ms: % of its places busy", limited),
    "few": Row(_CLAIM.format("thousand waiting"), partial(claim, 0, "waiting")),
    "waiting": Row(_CLAIM.format("million waiting"), partial(claim, 10**6, "waiting")),
    "ended": Row(_CLAIM.format("million ended"), partial(claim, 10**6, "done")),
    "views": Row("the dashboard's slowest view, on a million rows, ms", slowest_view),
    "closed": Row("trivial jobs beside those rows, jobs/s", partial(beside_history, False)),
    "open": Row("the same, with the dashboard open in the host", partial(beside_history, True)),
    "idle": Row("an idle host and its connections, % of a core", idle, EVERY_QUEUE),
    **{
        f"hosts-{hosts}": Row(_HOSTS.format(hosts, 100 * hosts), partial(many_hosts, hosts))
        for hosts in (4, 16, 32)
    },
    "server": Row(
        "PostgreSQL's own CPU with 4 such hosts, µs a job", partial(server_cost, 4), ON_POSTGRES[:1]
    ),
}
WORKFLOW_ROWS = {
    "chain": Row(
        "one chain of 20 at a time, steps/s",
        partial(steps, "chain", 20, 1, 40),
        WITH_WORKFLOWS,
        True,
    ),
    "chains": Row(
        "100 such chains at once, steps/s",
        partial(steps, "chain", 20, 100, 1),
        WITH_WORKFLOWS,
        True,
    ),
    "fan": Row("a fan-out of 500, steps/s", partial(steps, "fan", 500, 1, 1), WITH_WORKFLOWS, True),
    "chain-100": Row("a chain of 100, steps/s", partial(steps, "chain", 100, 1, 8)),
    "chain-1000": Row("a chain of 1,000, steps/s", partial(steps, "chain", 1_000, 1, 1)),
    "fan-10000": Row("a fan-out of 10,000, steps/s", partial(steps, "fan", 10_000, 1, 1)),
    "fan-100000": Row("a fan-out of 100,000, steps/s", partial(steps, "fan", 100_000, 1, 1)),
    "sleepers": Row("an idle host with 100,000 asleep, % of a core", partial(idle, sleepers=10**5)),
}
ROWS = JOB_ROWS | WORKFLOW_ROWS

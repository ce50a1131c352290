"""Yatta's workflows."""

from benchmarks.jobs.handlers import same
from yatta.jobs import Flow, workflow


@workflow
def chain(flow: Flow, steps: int) -> int:
    return sum(flow.run(same, number) for number in range(steps))


@workflow
def fan(flow: Flow, steps: int) -> int:
    return sum(flow.map(same, range(steps)))


@workflow
def sleeper(flow: Flow, number: int) -> None:
    flow.sleep(86_400_000)

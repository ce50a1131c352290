"""Every kind of call becomes a task through the same code, and so is treated alike."""

import json

from support.scripts import run_script, write

HANDLERS = """
from contextvars import ContextVar
from opentelemetry import trace

user = ContextVar("user", default="nobody")

def look(_):
    return [user.get(), trace.get_current_span().get_span_context().span_id]

def looks(item):
    yield look(item)
"""

PROGRAM = """
import asyncio, json, yatta
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from yatta.runtime._control import ExecutorCalls, lifecycle_of
import work
from work import look, looks, user

spans = []
subsystems = [yatta.define_subsystem("work", work)]
runtime = yatta.create_runtime(
    subsystems=subsystems, cpu_workers=1, io_workers=0, tracing=True, context=[user]
)
jobs = yatta.jobs.JobQueue("jobs.db", runtime=runtime)

async def first(reading):
    async with reading as items:
        return [each async for each in items][0]

def first_blocking(reading):
    with reading as items:
        return list(items)[0]

async def through_an_executor():
    calls = ExecutorCalls(lifecycle_of(runtime).session.inbox, lambda error: error)
    return await asyncio.wrap_future(calls.submit(look, (0,), {}))

async def as_a_job():
    async with jobs:
        return await jobs.wait((await jobs.enqueue(look, 0)).id)

KINDS = {
    "awaited": lambda: runtime.run(look, 0),
    "item": lambda: first(runtime.map(look, [0])),
    "chunk": lambda: first(runtime.map(look, [0], chunksize=2)),
    "stream": lambda: first(runtime.stream(looks, 0)),
    "blocking": lambda: asyncio.to_thread(runtime.blocking.run, look, 0),
    "blocking item": lambda: asyncio.to_thread(first_blocking, runtime.blocking.map(look, [0])),
    "executor": through_an_executor,
    "job": as_a_job,
}

def count(outcome):
    return sum(each.outcomes[outcome] for each in runtime.get_metrics().handlers)

async def main():
    user.set("ada")
    async with runtime:
        for kind, call in KINDS.items():
            seen_user, span_id = await call()
            while not spans:
                await asyncio.sleep(0.001)
            span = spans.pop()
            seen = {"user": seen_user, "in span": span.context.span_id == span_id}
            if kind != "job":  # which a paused runtime does not claim
                runtime.pause_work()
                [refusal] = await asyncio.gather(call(), return_exceptions=True)
                seen["refusal"] = type(refusal).__name__
                runtime.resume_work()
            print(json.dumps([kind, seen, count("ok"), count("refused")]))

if __name__ == "__main__":
    provider, watcher = TracerProvider(), SpanProcessor()
    watcher.on_end = spans.append
    provider.add_span_processor(watcher)
    trace.set_tracer_provider(provider)
    asyncio.run(main())
"""


def test_each_gets_the_same_admission_context_span_and_counts(tmp_path):
    write(tmp_path, HANDLERS, "work.py")
    result = run_script(tmp_path, PROGRAM)
    assert (result.returncode, result.stderr) == (0, "")
    *calls, job = map(json.loads, result.stdout.splitlines())
    assert len(calls) == 7
    for number, (kind, *seen) in enumerate(calls, 1):
        expected = {"user": "ada", "in span": True, "refusal": "WorkPausedError"}
        assert seen == [expected, number, number], kind
    assert job == ["job", {"user": "ada", "in span": True}, 8, 7]

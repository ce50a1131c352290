"""OpenTelemetry, with the real SDK. A provider is global, so each host is a program of its own."""

import json

from support.scripts import run_script, write

TELEMETRY = """
import os

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

exporter = ConsoleSpanExporter(
    out=open("spans.jsonl", "a"), formatter=lambda span: span.to_json(indent=None) + "\\n"
)
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
started = []
provider.add_span_processor(watcher := SpanProcessor())
watcher.on_start = lambda span, parent_context: started.append(span)
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("shop")

def in_cpu(name):
    tracer.start_span(name).end()

async def in_io(name):
    tracer.start_span(name).end()

def fail(payload):
    raise ValueError(payload)
"""

TRACED = """
import asyncio, contextlib, os, yatta
from telemetry import fail, in_cpu, in_io, started, tracer

async def request(runtime, name):
    with tracer.start_as_current_span(name):
        await runtime.run(in_cpu, f"{name} cpu")
        await runtime.run(in_io, f"{name} io")

async def main():
    options = dict(cpu_workers=1, io_workers=1, tracing=True, max_queue=2, preload=["telemetry"])
    async with yatta.create_runtime(**options) as runtime:
        await asyncio.gather(request(runtime, "one"), request(runtime, "two"))
        await asyncio.gather(runtime.run(fail, "card-4111"), return_exceptions=True)
        calls = []
        with contextlib.suppress(yatta.QueueFullError):
            while True:
                calls.append(runtime.submit(os.getpid))
        await asyncio.gather(*calls)
    print(len(calls), sum(span.is_recording() for span in started))

if __name__ == "__main__":
    asyncio.run(main())
"""

BLOCKING = """
import contextlib, threading, time, yatta
import telemetry

def fail():
    yield 1
    raise ValueError

if __name__ == "__main__":
    runtime = yatta.create_runtime(cpu_workers=1, io_workers=0, tracing=True)
    has_read = threading.Event()
    with runtime.blocking as blocking:
        # Spans end on the thread of the callbacks, which this keeps until the error has been read.
        blocking.submit(time.sleep, 0.2).add_done_callback(lambda _: has_read.wait(10))
        with contextlib.suppress(ValueError), blocking.stream(fail) as items:
            list(items)
        has_read.set()
"""

UNTRACED = """
import asyncio, sys, yatta

def loaded():
    return [name for name in sys.modules if name.startswith(("opentelemetry", "prometheus"))]

async def loaded_in_io():
    return loaded()

async def main():
    async with yatta.create_runtime(cpu_workers=1, io_workers=1) as runtime:
        print(await runtime.run(loaded), await runtime.run(loaded_in_io), loaded())

if __name__ == "__main__":
    asyncio.run(main())
"""


def test_a_handlers_spans_join_its_callers_trace(tmp_path):
    write(tmp_path, TELEMETRY, "telemetry.py")
    result = run_script(tmp_path, TRACED)
    assert (result.returncode, result.stderr) == (0, "")
    text = (tmp_path / "spans.jsonl").read_text()
    spans = [json.loads(line) for line in text.splitlines()]
    by_id = {each["context"]["span_id"]: each for each in spans}
    by_name = {each["name"]: each for each in spans}
    accepted, left_open = map(int, result.stdout.split())
    assert (len(spans), left_open) == (11 + accepted, 0)
    for request in ("one", "two"):
        for pool in ("cpu", "io"):
            inner = by_name[f"{request} {pool}"]
            task = by_id[inner["parent_id"]]
            assert task["name"] == task["attributes"]["yatta.handler"] == f"in_{pool}"
            assert by_id[task["parent_id"]] is by_name[request]
            assert inner["context"]["trace_id"] == by_name[request]["context"]["trace_id"]
            assert "yatta.queue_ms" in task["attributes"]
            assert [each["name"] for each in task["events"]] == ["began"]

    failed = by_name["fail"]
    assert (failed["parent_id"], failed["status"]["status_code"]) == (None, "ERROR")
    assert failed["attributes"]["error.type"] == "ValueError"
    assert "card-4111" not in text


def test_a_span_has_an_error_that_its_caller_has_read_already(tmp_path):
    write(tmp_path, TELEMETRY, "telemetry.py")
    result = run_script(tmp_path, BLOCKING)
    assert (result.returncode, result.stderr) == (0, "")
    last = json.loads((tmp_path / "spans.jsonl").read_text().splitlines()[-1])
    assert last["attributes"]["error.type"] == "ValueError"


def test_nothing_is_imported_when_it_is_off(tmp_path):
    assert run_script(tmp_path, UNTRACED).stdout == "[] [] []\n"

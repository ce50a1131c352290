"""Compress and search a folder, through a segfault, a runaway regex and a SIGTERM."""

import argparse
import asyncio
import os
import signal
import sys
import sysconfig
import textwrap
import time
from collections.abc import Awaitable, Iterator
from pathlib import Path

import archive
import hazards
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, track

import yatta

PATTERN = rb"TODO|FIXME"
SENTENCE = "This perfectly ordinary sentence has the bad luck to end with an exclamation mark!"
SKIPPED_FOLDERS = {".git", "__pycache__", "site-packages"}
LAST_BATCH = 500

SUBSYSTEMS = [
    # Time in the queue counts towards a deadline, and a folder can be of any size: so, none.
    # "requeue" keeps the waiting files even if the pool's only worker is the one that dies.
    yatta.define_subsystem(name="archive", entrypoint=archive, timeout_ms=0, on_crash="requeue"),
    # Subsystems take turns, so these calls do not wait behind thousands of files.
    yatta.define_subsystem(name="hazards", entrypoint=hazards, timeout_ms=0),
]

Calls = dict[Path, asyncio.Future[archive.Summary]]
Outcome = archive.Summary | BaseException

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


async def serve(files: list[Path]) -> list[Outcome]:
    """Take work until SIGTERM, as a service does. Then refuse more, and finish what was taken."""
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    calls: Calls = {}

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
        async with yatta.create_runtime(subsystems=SUBSYSTEMS, max_queue=len(files) + 1) as runtime:
            async with asyncio.TaskGroup() as group:
                traffic = group.create_task(send_traffic(runtime, files, calls, bar))
                await terminated.wait()
                traffic.cancel()

            runtime.pause_work()
            active = runtime.get_active_task_count()
            await show(
                f"SIGTERM reaches every process, with {active} calls in hand. A late caller sees:",
                runtime.run(hazards.is_only_words, "too late"),
            )
            await show("Did the calls in hand finish? drain() says:", runtime.drain(60_000))
        return await asyncio.gather(*calls.values(), return_exceptions=True)


async def send_traffic(
    runtime: yatta.Runtime, files: list[Path], calls: Calls, bar: Progress
) -> None:
    row = bar.add_task("Yatta     ", total=len(files))

    def submit(batch: list[Path]) -> None:
        for path in batch:
            calls[path] = runtime.submit(archive.pack_and_search, path, PATTERN)
            calls[path].add_done_callback(lambda _: bar.advance(row))

    # The last files are held back, so that SIGTERM finds work in hand on a machine of any speed.
    split = max((len(files) + 1) // 2, len(files) - LAST_BATCH)
    submit(files[:split])
    await show("A handler segfaults. Its caller sees:", runtime.run(hazards.read_memory, 0))
    await show(
        "A regex backtracks past its deadline. Its caller sees:",
        runtime.options(timeout_ms=1_000).run(hazards.is_only_words, SENTENCE),
    )
    await show(
        "The same handler gets a kinder input. Its caller sees:",
        runtime.run(hazards.is_only_words, SENTENCE.rstrip("!")),
    )
    await asyncio.wait(calls.values())
    submit(files[split:])

    # As systemd stops a unit. The workers carry on, because they obey only their host.
    for worker in runtime.get_health().workers:
        if worker.pid is not None:
            os.kill(worker.pid, signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGTERM)


async def show(title: str, call: Awaitable[object]) -> None:
    try:
        seen = repr(await call)
    except yatta.WorkerCrashError as error:
        innermost_frames = (error.stack or "").splitlines()[:5]
        seen = "\n".join([f"WorkerCrashError: {error}", *filter(None, innermost_frames)])
    except yatta.YattaError as error:
        seen = f"{type(error).__name__}: {error}"
    console.print(title, style="bold")
    console.print(textwrap.indent(seen, "    "), end="\n\n")


def plain_loop(files: list[Path]) -> Iterator[Outcome]:
    for path in track(files, "Plain loop", console=console):
        try:
            yield archive.pack_and_search(path, PATTERN)
        except OSError as error:
            yield error


def check(files: list[Path], outcomes: list[Outcome]) -> None:
    # Exceptions are never equal, but their reprs are.
    for path, got, expected in zip(files, outcomes, list(plain_loop(files)), strict=True):
        if repr(got) != repr(expected):
            sys.exit(f"{str(path)!r}: Yatta gave {got!r}, but a plain loop gave {expected!r}")
        if isinstance(got, OSError):
            console.print(f"Neither could read {str(path)!r}: {got.strerror}")
    console.print(f"All {len(files)} results match a plain loop.", style="bold green")


def files_under(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(set(folders) - SKIPPED_FOLDERS)
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=sysconfig.get_path("stdlib"),
        help="it is only read (default: Python's standard library)",
    )
    folder = parser.parse_args().folder
    try:
        files = list(files_under(folder))
    except OSError as error:
        parser.error(f"cannot list {error.filename!r}: {error.strerror}")
    if not files:
        parser.error(f"there are no files in {str(folder)!r}")

    console.print(f"Compressing and searching {len(files)} files in {str(folder)!r}.\n")
    began = time.perf_counter()
    outcomes = asyncio.run(serve(files))
    if len(outcomes) < len(files):
        sys.exit(f"SIGTERM came early, when {len(outcomes)} of the files had been accepted.")

    done = [outcome for outcome in outcomes if isinstance(outcome, archive.Summary)]
    console.print(
        f"Packed {sum(s.size for s in done):,} bytes into {sum(s.packed_size for s in done):,}, "
        f"and found {sum(s.matches for s in done):,} matches of {PATTERN.decode()}, "
        f"in {time.perf_counter() - began:.1f} s, faults included.\n"
    )
    check(files, outcomes)


if __name__ == "__main__":
    main()

"""The demo, run as a user runs it, on a folder small enough to be quick."""

import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples" / "demo" / "demo.py"


def demo(folder):
    return subprocess.run(
        [sys.executable, DEMO, folder], capture_output=True, text=True, check=False
    )


def test_it_shows_each_fault_and_loses_no_file(tmp_path):
    folder = tmp_path / "[bold]notes"
    (folder / "nested").mkdir(parents=True)
    for number in range(20):
        (folder / "nested" / f"{number}.txt").write_text("TODO\n" * number)
    (folder / "dangling").symlink_to("nowhere")

    result = demo(folder)

    assert (result.returncode, result.stderr) == (0, "")
    for expected in (
        "[bold]notes",
        "SIGSEGV",
        "in read_memory",
        "TaskTimeoutError",
        "WorkPausedError",
        "drain() says:\n    True",
        "Packed 950 bytes",
        "found 190 matches",
        "All 20 results match a plain loop",
    ):
        assert expected in result.stdout


def test_the_service_demo_keeps_its_receipts_through_a_restart():
    command = [sys.executable, DEMO.with_name("service.py")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)

    assert (result.returncode, result.stderr) == (0, "")
    for expected in ('201 {"id"', "422", "Rolling restart complete", "'=1+1", "exited with 0"):
        assert expected in result.stdout


def test_the_jobs_demo_finishes_what_a_killed_host_had_begun():
    command = [sys.executable, DEMO.with_name("durable.py")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)

    assert (result.returncode, result.stderr) == (0, "")
    for expected in ("SIGKILL", "running", "after HostLost", "78,498 primes"):
        assert expected in result.stdout


def test_an_upload_finishes_though_a_worker_and_its_host_are_killed():
    command = [sys.executable, DEMO.with_name("ingesting.py")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)

    assert (result.returncode, result.stderr) == (0, "")
    for expected in ('"cancelled"', "host gets SIGKILL", "documents.announce", "429, 204, 204"):
        assert expected in result.stdout


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing", "No such file"), ("file", "Not a directory"), ("empty", "no files")],
)
def test_a_bad_folder_gets_a_clear_error(tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()

    result = demo(tmp_path / name)

    assert result.returncode == 2
    assert cause in result.stderr
    assert str(tmp_path / name) in result.stderr

"""`--log-level`, and the ids of jobs in the log of `yatta serve` and `yatta work`."""

import json

import pytest

import yatta
from jobs.serving.service import launch

MAIN = """
import logging, yatta
{setup}
shop = yatta.define_subsystem("shop", "shop_handlers")
runtime = yatta.create_runtime(subsystems=[shop], cpu_workers=1, io_workers=0)
jobs = yatta.jobs.JobQueue("jobs.db", runtime=runtime)

async def nothing(scope, receive, send):
    pass

app = yatta.asgi.RuntimeMiddleware(nothing, runtime=runtime, jobs=jobs)
"""
HANDLERS = """
import logging, yatta

def talk():
    log, job_id = logging.getLogger("shop"), yatta.current_task().job_id
    for level in "debug", "info", "warning", "error":
        getattr(log, level)("said at %s", level)
    log.error("Job %s is named", job_id)
    log.error("Job %s0 has %s items", job_id, job_id)
    raise yatta.jobs.GiveUp("no such order")
"""
LEVELS = ["debug", "info", "warning", "error"]


async def log_of_a_job(folder, command, *options, setup=""):
    (folder / "main.py").write_text(MAIN.format(setup=setup))
    (folder / "shop_handlers.py").write_text(HANDLERS)
    job = await yatta.jobs.JobQueue(folder / "jobs.db").enqueue(yatta.ref("shop", "talk"))
    async with launch(command, folder, "jobs.db", *options) as server:
        await server.logged("failed for good")
    return server.log, job.id


@pytest.mark.parametrize(
    ("command", "option", "least", "has_yattas_info"),
    [
        ("work", None, "warning", True),
        ("work", "info", "info", True),
        ("serve", "DEBUG", "debug", True),
        ("serve", "Error", "error", False),
    ],
)
async def test_the_level_holds_in_every_process(tmp_path, command, option, least, has_yattas_info):
    log, _ = await log_of_a_job(tmp_path, command, *(["--log-level", option] if option else []))
    assert [each for each in LEVELS if f"said at {each}" in log] == LEVELS[LEVELS.index(least) :]
    assert ("is serving" in log) == has_yattas_info


async def test_the_level_overrides_that_of_an_app_with_its_own_handlers(tmp_path):
    setup = "logging.basicConfig(level='ERROR', format='own: %(message)s')"
    log, _ = await log_of_a_job(tmp_path, "work", "--log-level", "info", setup=setup)
    assert "own: said at info" in log


async def test_an_unknown_level_is_refused(tmp_path):
    async with launch("work", tmp_path, "jobs.db", "--log-level", "loud") as server:
        assert await server.exit_code() == 2
    assert "'loud' is not one of" in server.log


async def test_text_names_the_job_once(tmp_path):
    log, job_id = await log_of_a_job(tmp_path, "work")
    marked = [line for line in log.splitlines() if line.endswith(f" (job {job_id})")]
    assert [line.split("] ")[1].removesuffix(f" (job {job_id})") for line in marked] == [
        "said at warning",
        "said at error",
        f"Job {job_id}0 has {job_id} items",
    ]


async def test_json_has_the_jobs_id(tmp_path):
    log, job_id = await log_of_a_job(tmp_path, "work", "--log-format", "json")
    records = [json.loads(line) for line in log.splitlines()]
    assert {(each["logger"], each.get("job_id")) for each in records} == {
        ("shop", job_id),
        ("yatta", job_id),
        ("yatta.serve", None),
    }

"""`yatta.django.Backend` in a real project. The checks themselves are in serving/shop."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from jobs.postgres import VARIABLE, Server
from jobs.serving.service import launch
from jobs.tools import sql
from support.server import environment
from yatta.jobs import JobQueue

HAS_TASKS = int(version("django").split(".")[0]) >= 6
needs_tasks = pytest.mark.skipif(not HAS_TASKS, reason="django.tasks needs Django 6")


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent.parent / "serving" / "shop", tmp_path / "shop")
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "shop.settings")
    return tmp_path


def python(project, *arguments, database="jobs.db", **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=project,
        env=environment(DATABASE=database, **variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def passes(project, *arguments, **options):
    done = python(project, *arguments, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def change_settings(project, code):
    with (project / "shop" / "settings.py").open("a") as file:
        print(code, file=file)


def check_transactions(project, kind, **options):
    passes(project, "-m", "django", "migrate", "--run-syncdb", **options)
    passes(project, "-m", "unittest", f"shop.transactions.{kind}", **options)


@needs_tasks
async def test_a_project_s_tasks_run_under_yatta_work(project, database):
    made = python(project, "-m", "django", "migrate", "--run-syncdb", database=database)
    assert made.returncode == 0, made.stdout
    async with launch("work", project, database, "shop.jobs:jobs") as server:
        await server.logged("Running the jobs")
        command = "-m", "unittest", "shop.checks"
        checks = await asyncio.to_thread(python, project, *command, database=database)
        assert checks.returncode == 0, checks.stdout
        assert await server.stop() == 0
    listed = python(
        project, "-m", "yatta", "jobs", "list", "--app", "shop.jobs:jobs", database=database
    )
    assert "default.shop.tasks.total" in listed.stdout


@needs_tasks
async def test_a_task_can_enqueue_on_commit(project, database, monkeypatch):
    monkeypatch.setenv("QUEUE", database)
    async with launch("work", project, "shop.db", "shop.jobs:jobs") as server:
        await server.logged("Running the jobs")
        command = "-m", "unittest", "shop.checks", "-k", "own_transactions"
        await asyncio.to_thread(passes, project, *command, database="shop.db")


@needs_tasks
def test_tasks_go_through_the_connection_to_the_queue_s_database(project, database):
    check_transactions(project, "Shared", database=database)


@needs_tasks
def test_tasks_for_a_queue_elsewhere_are_written_on_commit(project, database):
    check_transactions(project, "Apart", database="shop.db", QUEUE=database)


@needs_tasks
def test_a_namesake_on_another_server_is_elsewhere(project, server):
    with Server() as other:
        JobQueue(other.url).blocking.list()  # so it has the same tables, with the same oids
        JobQueue(server.url).blocking.list()
        check_transactions(project, "Apart", database=other.url, QUEUE=server.url)
        assert JobQueue(other.url).blocking.list() == []


@needs_tasks
def test_the_queue_s_database_need_not_be_the_default(project):
    change_settings(project, "DATABASES['other'] = default | {'NAME': 'file:jobs.db?mode=rwc'}")
    check_transactions(project, "InAnotherAlias", database="shop.db", QUEUE="jobs.db")


@needs_tasks
def test_job_holds_beneath_task(project):
    change_settings(project, 'TASKS["default"]["OPTIONS"]["max_attempts"] = 2')
    script = """
import django, yatta
django.setup()
from shop import tasks
from shop.jobs import jobs

with yatta.testing.jobs(jobs) as queue:
    result = tasks.hesitate.enqueue("once")
    failed, follower = queue.run()
    assert (failed.state, len(failed.attempts), follower.result) == ("failed", 5, result.id)
"""
    passes(project, "-c", script)


def run_tests(project, *arguments, **options):
    """Also checks that they leave no file, in the project or among the temporary ones."""
    (temporary := project / "temporary").mkdir()
    before = set(project.rglob("*"))
    variables = {"TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"}
    said = passes(project, *arguments, **variables, **options)
    # The project's own receiver writes the signals.
    assert {each for each in project.rglob("*") if "signals-" not in each.name} == before
    return said


@needs_tasks
@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_django_s_tests_get_a_scratch_queue(project, start_method):
    (project / "manage.py").write_text(
        "import multiprocessing, django.core.management as management\n"
        "if __name__ == '__main__':\n"
        f"    multiprocessing.set_start_method({start_method!r})\n"
        "    management.execute_from_command_line()\n"
    )
    parallel = "2" if start_method else "1"
    said = run_tests(project, "manage.py", "test", "--parallel", parallel, QUEUE="real.db")
    assert "Ran 9 tests" in said


@needs_tasks
def test_django_s_tests_leave_a_queue_in_postgres_untouched(project, postgres):
    run_tests(project, "-m", "django", "test", database=os.environ[VARIABLE], QUEUE=postgres)
    assert sql(postgres, "SELECT to_regclass('yatta_jobs')") == [(None,)]


@needs_tasks
@pytest.mark.skipif(not find_spec("pytest_django"), reason="pytest-django is not installed")
def test_pytest_django_gets_a_scratch_queue(project):
    command = "-m", "pytest", "-p", "no:cacheprovider", "shop/tests.py"
    assert "9 passed" in run_tests(project, *command, QUEUE="real.db")


@needs_tasks
def test_the_queue_is_a_scratch_one_before_any_backend_is_loaded_and_only_during_tests(project):
    script = """if True:
        import sys, yatta
        from django.test.utils import setup_test_environment, teardown_test_environment
        from shop.jobs import jobs

        jobs.blocking.enqueue(yatta.ref("default", "real"))
        setup_test_environment()
        jobs.blocking.enqueue(yatta.ref("default", "scratch"))
        print([job.handler for job in jobs.blocking.list()], "django.tasks" in sys.modules)
        teardown_test_environment()
        print([job.handler for job in jobs.blocking.list()])
    """
    assert passes(project, "-c", script).splitlines() == ["['scratch'] False", "['real']"]


@needs_tasks
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("TASKS['default']['OPTIONS'] = {}", 'needs "jobs"'),
        ("OPTIONS['job'] = 1", "has no 'job'"),
        ("OPTIONS['jobs'] = 'postgresql://me:secret@127.0.0.1/shop'", "the dotted path"),
        ("OPTIONS['jobs'] = 'shop.jobs.runtime'", "a Runtime and not a JobQueue"),
        ("OPTIONS['database'] = 'other'", "an alias in DATABASES"),
        ("OPTIONS['max_attempts'] = 0", "max_attempts must be"),
        ("TASKS['default']['QUEUES'] = ['default', 'mail']", "tasks of the queue 'mail'"),
        ("default['OPTIONS'] = {}", "are not IMMEDIATE"),
        ("DATABASES['b'] = default | {'NAME': 'file:jobs.db?a=b', 'OPTIONS': {}}", "'b' shares"),
    ],
)
def test_the_system_check_explains_a_wrong_setting(project, change, cause):
    change_settings(project, change)
    said = python(project, "-m", "django", "check").stdout
    assert cause in said
    assert "secret" not in said


@needs_tasks
def test_the_system_check_looks_at_the_tasks_if_any_queue_is_allowed(project):
    change_settings(project, "TASKS['default']['QUEUES'] = []")
    with (project / "shop" / "tasks.py").open("a") as file:
        file.write("@task(queue_name='mail')\ndef send(): pass")
    assert "tasks of the queue 'mail'" in passes(project, "-m", "django", "check")


@needs_tasks
def test_the_system_check_allows_any_transactions_in_a_file_that_is_not_shared(project):
    change_settings(project, "default['OPTIONS'] = {}")
    assert "no issues" in passes(project, "-m", "django", "check", QUEUE="other.db")
    assert not list(project.glob("*.db"))


@needs_tasks
async def test_a_runtime_without_the_hook_fails_to_boot(project):
    file = project / "shop" / "jobs.py"
    file.write_text(file.read_text().replace('"yatta.django.setup"', ""))
    async with launch("work", project, "jobs.db", "shop.jobs:jobs") as server:
        assert await server.exit_code() == 1
    assert 'Give the runtime preload=["yatta.django.setup"]' in server.log


def test_the_backend_imports_with_no_settings_or_says_which_django_it_needs(tmp_path):
    result = python(tmp_path, "-c", "from yatta.django import Backend")
    assert result.returncode == (0 if HAS_TASKS else 1), result.stdout
    assert HAS_TASKS or "needs Django 6 or later" in result.stdout


@needs_tasks
async def test_the_project_in_the_guide_works(project):
    guide = (Path(__file__).parents[3] / "docs/guides/django-tasks.md").read_text()
    blocks = re.findall(r"^```py\n# (\S+)\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)
    assert len(blocks) == 4
    change_settings(project, "import pathlib; BASE_DIR = pathlib.Path(__file__).parent.parent")
    for name, code in blocks:
        with (project / name).open("a" if name == "shop/settings.py" else "w") as file:
            file.write(code)
    # Only the guide's settings are to make Django run the checks.
    models = project / "shop" / "models.py"
    models.write_text(models.read_text().partition("\n")[2])
    assert "Ran 2 tests" in passes(project, "-m", "django", "test")
    assert "no issues" in passes(project, "-m", "django", "check")
    passes(project, "-m", "django", "migrate", "--run-syncdb")
    view = "from shop.tasks import *; Order(customer='a', cents=5).save(); total_spent.enqueue('a')"
    passes(project, "-m", "django", "shell", "-c", view)
    jobs = JobQueue(project / "db.sqlite3")
    async with launch("work", project, "jobs.db", "shop.jobs:jobs"):
        [job] = await jobs.list()
        assert await jobs.wait(job.id) == 5
    change_settings(project, "del DATABASES['default']['OPTIONS']")
    assert "yatta.W002" in passes(project, "-m", "django", "check")

"""`yatta.django.Backend` in a real project. The checks themselves are in serving/shop/checks.py."""

import asyncio
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from jobs.serving.service import launch
from support.server import environment
from yatta.jobs import JobQueue

HAS_TASKS = int(version("django").split(".")[0]) >= 6
needs_tasks = pytest.mark.skipif(not HAS_TASKS, reason="django.tasks needs Django 6")


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent.parent / "serving" / "shop", tmp_path / "shop")
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "shop.settings")
    return tmp_path


def python(project, *arguments, database="jobs.db"):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=project,
        env=environment(DATABASE=database),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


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
    ],
)
def test_the_system_check_explains_a_wrong_setting(project, change, cause):
    with (project / "shop" / "settings.py").open("a") as file:
        file.write(change)
    said = python(project, "-m", "django", "check").stdout
    assert cause in said
    assert "secret" not in said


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
    guide = (Path(__file__).parents[3] / "docs" / "jobs.md").read_text()
    blocks = re.findall(r"^```py\n# (\S+)\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)
    assert len(blocks) == 3
    for name, code in blocks:
        with (project / name).open("a" if name == "shop/settings.py" else "w") as file:
            file.write(code)
    assert python(project, "-m", "django", "migrate", "--run-syncdb").returncode == 0
    view = "from shop.tasks import *; Order(customer='a', cents=5).save(); total_spent.enqueue('a')"
    assert python(project, "-m", "django", "shell", "-c", view).returncode == 0
    jobs = JobQueue(project / "jobs.db")
    async with launch("work", project, "jobs.db", "shop.jobs:jobs"):
        assert await jobs.wait((await jobs.list())[0].id) == 5

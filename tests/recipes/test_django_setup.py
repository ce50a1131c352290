"""What `yatta.django.setup` does in workers. The host here never loads Django."""

import subprocess
import sys

import pytest

import yatta

pytestmark = pytest.mark.anyio


@pytest.fixture
def start_django(start, project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "shop.settings")

    async def start_django(workload="cpu", settings="", models="", **options):
        for name, text in ("settings.py", settings), ("models.py", models):
            with (project / "shop" / name).open("a") as file:
                file.write(text)
        subsystem = yatta.define_subsystem("shop", "recipes.django_handlers", workload=workload)
        counts = {f"{kind}_workers": int(kind == workload) for kind in ("cpu", "io")}
        return await start(subsystem, preload=["yatta.django.setup"], **counts, **options)

    return start_django


@pytest.mark.parametrize("workload", ["cpu", "io", "dedicated"])
async def test_every_kind_of_task_closes_its_connection(start_django, workload):
    runtime = await start_django(workload)
    for name in "count", "count_async":
        assert await runtime.execute("shop", name) == 3
        async with runtime.map(yatta.ref("shop", name), range(4), chunksize=4) as counts:
            assert [each async for each in counts] == [3] * 4
    for name in "rows", "rows_async":
        async with runtime.stream(yatta.ref("shop", name)) as rows:
            assert [each async for each in rows] == [300, 45, 7]
    with pytest.raises(Exception, match="matching query does not exist"):
        await runtime.execute("shop", "fail")
    assert await runtime.execute("shop", "connections") == [False] * 7


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_a_lasting_connection_is_kept_until_it_is_in_doubt(start_django, door, workload):
    settings = "DATABASES['default']['CONN_MAX_AGE'] = None"
    runtime = await start_django(workload, settings, io_concurrency=1)
    for _ in range(2):
        assert await runtime.execute("shop", "count") == 3
    assert await runtime.execute("shop", "connections") == [True]
    assert await runtime.execute("shop", "queries_logged") == 0

    future = runtime.submit(yatta.ref("shop", "query_and_spin"), door.path)
    visitor = await door.arrival()
    future.cancel()
    await visitor.leaves()
    assert await runtime.execute("shop", "connections") == [False]

    await runtime.execute("shop", "leave_a_transaction_open")
    assert await runtime.execute("shop", "count") == 3
    assert await runtime.execute("shop", "connections") == [False, False, True]


async def test_a_connection_made_on_import_does_not_cross_the_fork(start_django):
    models = (
        "import os\nfrom django.db import connection\n"
        "connection.ensure_connection()\nos.environ['CONNECTED_IN'] = str(os.getpid())"
    )
    runtime = await start_django("cpu", "DATABASES['default']['CONN_MAX_AGE'] = None", models)
    assert await runtime.execute("shop", "inherited") == (True, False)


@pytest.mark.parametrize(
    "settings",
    ["", "import logging.config\nLOGGING_CONFIG = None\nlogging.config.dictConfig(LOGGING)"],
    ids=["by Django", "by the settings"],
)
async def test_records_go_to_the_host_alone(start_django, caplog, capfd, settings):
    runtime = await start_django(settings=settings)
    names = ["shop", "audit", "django.db", "django.server", "other"]
    for name in names:
        await runtime.execute("shop", "log", name)
    assert caplog.messages == [f"from {name}" for name in names]
    assert capfd.readouterr() == ("", "")


async def test_a_project_that_fails_to_load_says_why(start_django):
    with pytest.raises(yatta.MountError, match="No module named 'no_such_app'"):
        await start_django(settings="INSTALLED_APPS += ['no_such_app']")


async def test_missing_settings_are_named(start_django, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")
    with pytest.raises(yatta.MountError, match="DJANGO_SETTINGS_MODULE"):
        await start_django()


def test_other_programs_load_none_of_it():
    code = "import sys, yatta._worker.fork_server, yatta.django; print('django' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"

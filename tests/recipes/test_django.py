"""The Django recipe, under each server that the page names."""

import asyncio
import os
import signal

import psutil
import pytest

from recipes import page
from support.door import until

pytestmark = pytest.mark.anyio
GUNICORN, PRELOADED, RUNSERVER = page.commands("Django")


def manage(project, *arguments):
    return page.run(project, "manage.py", *arguments)


async def both_workers(server):
    """Have each of Gunicorn's workers make a call. One is frozen, so that the other must answer."""
    first = (await server.request("/spent-here/bob")).json()["pid"]
    os.kill(first, signal.SIGSTOP)
    try:
        await until(lambda: psutil.Process(first).status() == psutil.STATUS_STOPPED)
        return first, (await server.request("/spent-here/bob")).json()["pid"]
    finally:
        os.kill(first, signal.SIGCONT)


@pytest.mark.parametrize("line", [GUNICORN, PRELOADED])
async def test_gunicorn(project, line):
    async with page.served(project, line) as server:
        await server.logged("Booting worker", 2)
        assert len(server.descendants()) == 2
        assert (await server.request("/spent/ada")).json() == {"cents": 345}
        first, second = await both_workers(server)
        assert {each.pid for each in psutil.Process(server.pid).children()} == {first, second}
        assert len(page.family(first)) == len(page.family(second)) >= 3

        orphans = page.family(first)
        os.kill(first, signal.SIGKILL)  # as Gunicorn does to a worker that hangs
        await page.all_end(orphans)
        assert (await server.request("/spent/bob")).json() == {"cents": 7}
        pids = server.descendants()
        assert await server.stop() == 0
        await page.all_end(pids)
    assert server.log.count("Adding up the orders of ada") == 1
    assert "Traceback" not in server.log


async def test_gunicorn_whose_master_has_made_a_call(project):
    with (project / "shop" / "wsgi.py").open("a") as file:
        file.write("from shop import views\nviews.spent(None, 'eve')\n")
    async with page.served(project, PRELOADED) as server:
        for pid in await both_workers(server):
            assert len(page.family(pid)) >= 3
        assert (await server.request("/spent/ada")).json() == {"cents": 345}
        pids = server.descendants()
        assert await server.stop() == 0
        await page.all_end(pids)
    assert [server.log.count(f"the orders of {name}") for name in ("eve", "ada")] == [1, 1]
    assert "Traceback" not in server.log


async def test_runserver_reloads_the_workers_too(project):
    async with page.served(project, RUNSERVER) as server:
        (child,) = server.descendants()
        assert (await server.request("/spent/ada")).json() == {"cents": 345}
        old = server.descendants()
        assert set(old) == {child, *page.family(child)}  # the autoreloader has no pool

        file = project / "shop" / "reports.py"
        file.write_text(file.read_text().replace("return sum", "return 1 + sum"))
        # The autoreloader overlooks a change that comes before its first look at the file.
        while "changed, reloading" not in server.log:
            file.touch()
            await asyncio.sleep(0.05)
        server.port = await page.listening_port(server, times=2)
        await page.all_end(old)
        assert (await server.request("/spent/bob")).json() == {"cents": 8}

        pids = server.descendants()
        os.killpg(server.pid, signal.SIGINT)  # Ctrl-C
        await server.exit_code()
        await page.all_end(pids)
    assert [server.log.count(f"the orders of {name}") for name in ("ada", "bob")] == [1, 1]
    assert "Traceback" not in server.log


async def test_a_sync_view_under_asgi_uses_the_middlewares_pool(project):
    with (project / "shop" / "asgi.py").open("a") as file:
        file.write(
            "import yatta\nfrom shop.runtime import runtime\n"
            "application = yatta.asgi.RuntimeMiddleware(application, runtime=runtime)\n"
        )
    async with page.served(project, "uvicorn shop.asgi:application") as server:
        pids = server.descendants()
        assert (await server.request("/spent/ada")).json() == {"cents": 345}
        assert set(server.descendants()) == set(pids)
        await server.stop()
        await page.all_end(pids)
    assert server.log.count("Adding up the orders of ada") == 1
    assert "Traceback" not in server.log


def test_model_instances_and_their_errors_cross(project):
    code = """
import pytest
from recipes.django_handlers import double, fail
from shop.models import Order
from shop.runtime import runtime
order = Order.objects.get(customer="bob")
assert runtime.blocking.run(double, order) == order
assert (order.cents, Order.objects.get(customer="bob").cents) == (7, 14)
pytest.raises(Order.DoesNotExist, runtime.blocking.run, fail)
"""
    assert manage(project, "shell", "-c", code).stderr == ""


def test_a_management_command_has_no_pool_until_it_makes_a_call(project):
    code = """
import psutil
from django.core.management import call_command
from shop import views
call_command("check")
assert not psutil.Process().children()
print(views.spent(None, "ada").content.decode())
"""
    result = manage(project, "shell", "-c", code)
    assert result.stdout.endswith('{"cents": 345}\n')
    assert result.stderr == "Adding up the orders of ada\n"


def test_the_projects_own_test_sees_the_test_database(project):
    result = manage(project, "test")
    assert "Ran 1 test" in result.stderr
    assert result.stderr.count("Adding up the orders of ada") == 1

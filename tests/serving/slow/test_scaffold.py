"""`yatta init`, and the service that it writes."""

import ast
import csv
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner

from jobs.tools import sql, until
from support.server import environment, launched, serving
from yatta._cli import main
from yatta.jobs import JobQueue

TEA = {"name": "Tea", "quantity": 3, "unit_cents": 350}


def init(folder):
    return CliRunner().invoke(main, ["init", str(folder)])


def order(**changes):
    return json.dumps({"customer": "Ada", "items": [TEA]} | changes).encode()


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.delenv("DATABASE", raising=False)
    assert init(tmp_path / "my shop").exit_code == 0
    return tmp_path / "my shop"


def test_its_own_tests_pass(shop):
    command = [sys.executable, "-W", "error", "-m", "unittest"]
    result = subprocess.run(
        command, cwd=shop, env=environment(), capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert "Ran 7 tests" in result.stderr
    assert not list(shop.glob("*.db"))


def test_exports_have_a_longer_deadline_than_receipts_and_the_store(shop):
    code = """if True:
        from main import runtime
        from yatta.runtime._control import lifecycle_of
        settings = lifecycle_of(runtime).settings
        for each in settings.subsystems:
            print(each.name, each.workload, settings.policy(each).timeout_ms)
    """
    lines = subprocess.check_output([sys.executable, "-c", code], cwd=shop, text=True).splitlines()
    assert lines[:3] == ["receipts cpu 10000", "store io 10000", "exports io 120000"]


async def test_a_night_that_was_missed_makes_a_backup(shop):
    database, command = str(shop / "receipts.db"), ("yatta", "work")
    jobs = JobQueue(database)
    assert await jobs.list() == []  # the queue's tables may come before the migrations
    async with launched(shop, command=command):
        await until(lambda: sql(database, "SELECT name FROM yatta_job_schedules"))
    sql(database, "UPDATE yatta_job_schedules SET settled_until = 0")
    async with launched(shop, command=command):
        await jobs.wait((await until(jobs.list))[0].id)
    assert sql(str(shop / "backups" / "receipts.db"), "SELECT count(*) FROM receipts") == [(0,)]


def test_it_never_overwrites_a_file(tmp_path):
    (tmp_path / "main.py").write_text("mine")
    (tmp_path / "README.md").symlink_to("nowhere")
    result = init(tmp_path)
    assert result.exit_code == 1
    assert "main.py" in result.output
    assert sorted(each.name for each in tmp_path.iterdir()) == ["README.md", "main.py"]
    assert (tmp_path / "main.py").read_text() == "mine"


def test_a_failure_half_way_leaves_no_file(tmp_path):
    (tmp_path / "migrations").write_text("a file, where a folder must go")
    assert init(tmp_path).exit_code == 1
    assert [each.name for each in tmp_path.rglob("*") if each.is_file()] == ["migrations"]


def test_it_asks_for_no_package_that_is_not_already_installed(shop):
    imported = set()
    for file in shop.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    assert imported - sys.stdlib_module_names == {"func", "orders", "starlette", "yatta"}
    assert not [*shop.glob("*.toml"), *shop.glob("requirements*")]
    assert "pip install" not in (shop / "README.md").read_text()


async def test_bad_orders_are_explained_and_never_stored(shop):
    async with serving(shop) as server:
        for body, status, cause in (
            (b"", 422, "not JSON"),
            (b"\xff{", 422, "not JSON"),
            (b"[" * 50_000, 422, "not JSON"),
            (b"[]", 422, "must be an object"),
            (order(custmer="Ada"), 422, "no field 'custmer'"),
            (order(customer="\ud800"), 422, "control characters"),
            (order(tax_percent=float("nan")), 422, "tax_percent"),
            (order(items=[]), 422, "1 to 200 items"),
            (order(items=[TEA, TEA | {"quantity": True}]), 422, "items[1].quantity"),
            (order(items=[TEA | {"unit_cents": 10**30}]), 422, "items[0].unit_cents"),
            (order(customer="x" * 66_000), 413, "at most 65536 bytes"),
        ):
            response = await server.request("/receipts", body)
            assert response.status == status
            assert cause in response.json()["detail"]

        quitter = await server.connect()
        quitter.writer.write(b"POST /receipts HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{")
        await server.hang_up(quitter)
        assert len((await server.request("/receipts.csv")).body.splitlines()) == 1
    assert "Traceback" not in server.log


async def test_receipts_outlive_the_service_and_export_safely(shop):
    names = ["=1+1", "+1", "-1", "@A1", "\uff1d1", 'Zoë, "Z"']
    async with serving(shop, "--processes", 2) as server:
        for name in names:
            created = await server.request("/receipts", order(customer=name, tax_percent=7.5))
    with closing(sqlite3.connect(shop / "receipts.db")) as db, db:
        rows = ((number,) for number in range(1200))  # more than one chunk
        db.executemany("INSERT INTO receipts VALUES (?, '', 'bulk', '[]', 0, 0, 0)", rows)

    async with serving(shop) as server:
        assert (await server.request(created.headers["location"])).json() == created.json()
        export = await server.request("/receipts.csv")
    assert export.headers["content-type"] == "text/csv; charset=utf-8"
    rows = list(csv.DictReader(export.body.decode("utf-8-sig").splitlines()))
    assert [row["customer"] for row in rows[:6]] == [*(f"'{n}" for n in names[:5]), names[5]]
    assert (len(rows), rows[0]["total_cents"]) == (1206, "1129")


async def test_an_export_that_cannot_begin_is_not_a_200(shop):
    with (shop / "main.py").open("a") as file:
        file.write("app.add_route('/pause', lambda _: Response(runtime.pause_work()))\n")
    async with serving(shop) as server:
        await server.request("/pause")
        assert (await server.request("/receipts.csv")).status == 503


async def test_an_abandoned_download_frees_its_place(shop):
    async with serving(shop) as server:
        with closing(sqlite3.connect(shop / "receipts.db")) as db, db:
            rows = ((number, "x" * 2000) for number in range(15_000))  # more than sockets buffer
            db.executemany("INSERT INTO receipts VALUES (?, '', ?, '[]', 0, 0, 0)", rows)
        for _ in range(3):  # one more than may run at once
            client = await server.connect()
            client.send("/receipts.csv")
            assert await client.reader.readline() == b"HTTP/1.1 200 OK\r\n"
            assert (await server.request("/receipts", order())).status == 201
            await server.hang_up(client)
    assert "Traceback" not in server.log

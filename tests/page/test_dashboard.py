"""The dashboard, as an operator uses it: on both stores, and mounted as its guide says."""

import asyncio
import os
import re
import secrets
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

import yatta
from jobs import declared, flows, handlers
from jobs.postgres import VARIABLE
from jobs.tools import DECLARED, ECHO, WORK, Ledger, sql, until_job
from observability.watched import MARKUP
from page import browsers
from page.checks import CLIPPED, CONTRAST, FOCUSED, TOO_SMALL, tab_to
from support.server import serving

GUIDE = (Path(__file__).parents[2] / "docs/guides/dashboard.md").read_text()
FILES = dict(re.findall(r"^```py(?:thon)?\n# (\S+)\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL))
SCHEDULE = '\njobs.schedule("leap-day", yatta.ref("work", "echo"), cron="0 3 29 2 *")\n'
DJANGO = {
    "shop/urls.py": "urlpatterns = []",
    "shop/jobs.py": 'import os, yatta\njobs = yatta.jobs.JobQueue(os.environ["DATABASE"])',
    "shop/settings.py": """
SECRET_KEY, ROOT_URLCONF, ALLOWED_HOSTS = "test", "shop.urls", ["*"]
INSTALLED_APPS = [f"django.contrib.{each}" for each in ("auth", "contenttypes", "sessions")]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}
""",
}
LOG_IN = """
import django.core.management, django.test
django.setup()
django.core.management.call_command("migrate", verbosity=0)
from django.contrib.auth.models import User
for name in "guest", "staff":
    user = User.objects.create(username=name, is_staff=name == "staff")
    (client := django.test.Client()).force_login(user)
    print(client.cookies["sessionid"].value)
"""


@pytest.fixture(
    params=[("sqlite", browsers.chromium), ("postgres", browsers.firefox)],
    ids=["sqlite", "postgres"],
)
def setting(request):
    return request.param


@pytest.fixture
def database(setting, tmp_path):
    if setting[0] == "sqlite":
        yield str(tmp_path / "jobs.db")
        return
    url, schema = os.environ[VARIABLE], f"test_{secrets.token_hex(8)}"
    sql(url, f"CREATE SCHEMA {schema}")
    yield f"{url}?schema={schema}"
    sql(url, f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
async def jobs(database, start):
    runtime = await start(
        WORK, DECLARED, yatta.define_subsystem("flows", flows), drain_timeout_ms=0
    )
    async with yatta.jobs.JobQueue(database, runtime=runtime, max_attempts=1) as jobs:
        yield jobs
    jobs._shared.reader.close(), jobs._shared.thread.close()


@pytest.fixture
async def page(setting, tmp_path_factory):
    async with setting[1](tmp_path_factory.mktemp("profile")) as page:
        await page.resize(1280, 800)
        yield page
    # Firefox wants an icon for the plain text of a refusal, and the policy rightly stops it.
    assert [each for each in page.faults if "/favicon.ico" not in each] == []


@asynccontextmanager
async def mounted(folder, page, app, variables):
    async with serving(folder, app, **variables) as server:
        page.base = f"http://{server.host}:{server.port}/ops/jobs/"
        await page.goto(page.base)
        await page.shows("body", "You may not see this page")
        yield server
    assert {each for each in page.fetched if not each.startswith(page.base)} <= {
        "data:,", f"http://{server.host}:{server.port}/favicon.ico",
    }  # fmt: skip


@pytest.fixture
async def server(tmp_path, database, page):
    """In FastAPI, with the operator logged in."""
    (tmp_path / "ops.py").write_text(FILES["ops.py"] + SCHEDULE)
    async with mounted(
        tmp_path, page, "ops:app", {"DATABASE": database, "OPS_SECRET": "s"}
    ) as server:
        await page.evaluate("document.cookie = 'ops=s'")
        yield server


async def press(page, label):
    await page.click(f"[aria-label='{label}']")


async def submit(page, form, **values):
    for name, value in values.items():
        await page.evaluate(f"document.querySelector('{form} [name={name}]').value = {value!r}")
    await page.click(f"{form} button")


async def ended(jobs, made):
    return await asyncio.gather(*(until_job(jobs, each, lambda job: job.ended_at) for each in made))


async def test_failures_are_grouped_read_and_retried_in_bulk(jobs, server, page, tmp_path):
    paths = [str(tmp_path / "missing")] * 60
    [*_, newest] = await ended(jobs, await jobs.enqueue_many(flows.needs, paths))
    await ended(jobs, [await jobs.enqueue(handlers.give_up)])
    await page.goto(page.base)
    await page.shows("tr", "^flows.needs.*60")
    await page.click("#tabs a:nth-child(2)")
    await page.shows("tr", "^flows.needs60FileNotFoundError.*No such file")
    await page.shows("tr", "^work.give_up1GiveUpno such order")

    await page.click("tbody a")
    await page.shows("tbody tr:nth-child(50)", "failed")
    await page.click("section nav a")
    await page.shows("section nav", "^Newest$")
    shared = await page.evaluate("location.href")
    await submit(page, "#search", id=f" {newest.id} ")
    await page.shows(".attempts pre", "in needs")
    await page.goto(shared)
    await page.shows("tbody tr:nth-child(10):last-child", "flows.needs")

    (tmp_path / "missing").touch()
    await press(page, "Retry all that match")
    await page.shows("dialog", r"Retry 60 jobs\?.*error FileNotFoundError")
    await page.press("Escape")
    assert len(await jobs.list(state="failed", limit=99)) == 61
    await press(page, "Retry all that match")
    await page.click("#ask-yes")
    await page.shows("#outcome", "^Retried 60.$")
    await page.shows("#view", "No job matches")
    await server.logged("'on-call' asked for .*'retry'")
    await submit(page, "#search", id="123456")
    await page.shows("[role=alert]", "No job has the id '123456'")


async def test_a_backlog_is_paused_and_a_selection_outlives_updates(jobs, server, page):
    await jobs.wait((await jobs.enqueue(ECHO)).id)
    await page.goto(page.base)
    await page.shows("tr", "^work.echo")
    await tab_to(page, "Pause work.echo")
    await page.press("Enter")
    await page.shows("tr", "^work.echopaused")
    assert await page.evaluate(FOCUSED) == "Resume work.echo"
    await jobs.pause(ECHO)  # so that this host has heard
    made = await jobs.enqueue_many(ECHO, range(3))
    await jobs.enqueue_many(declared.paced, range(3))
    await jobs.enqueue(yatta.ref("work", "misspelt"))
    await page.shows("tr", "^work.echopaused3growing by")
    await page.shows("tr", "^declared.pacedat its limit1")
    await page.shows("tr", "^work.misspeltno host has it1")

    await page.goto(f"{page.base}?view=jobs&handler=work.echo")
    await press(page, f"Select job {made[0].id}")
    await press(page, f"Select job {made[2].id}")
    newer = await jobs.enqueue(ECHO)
    await page.shows("tbody tr:first-child", f"^{newer.id}")
    checked = "[...document.querySelectorAll('tbody :checked')].map((each) => each.ariaLabel)"
    assert await page.evaluate(checked) == [f"Select job {made[n].id}" for n in (2, 0)]
    await press(page, "Cancel 2 selected")
    await page.click("#ask-yes")
    await page.shows("#outcome", "^Cancelled 2 of 2.$")
    await submit(page, "#filters", state="cancelled")
    await page.shows("tbody tr:nth-child(2):last-child", f"^{made[0].id}")
    await press(page, "Select this page")
    await press(page, "Delete 2 selected")
    await page.click("#ask-yes")
    await page.shows("#view", "No job matches")

    await page.click("#tabs a:nth-child(4)")
    await page.shows("tr", "^paceddeclared.paced.*2 of 2 in 1 min")
    await page.shows("tr", "^[0-9a-f]{16}.*work.echo")
    await press(page, "Run leap-day now")
    await page.shows("#outcome", r"^Made job \d+")
    await press(page, "Run leap-day now")
    await page.shows("#outcome", "is still waiting")
    await page.click("#tabs a")
    await press(page, "Resume work.echo")
    await jobs.wait(made[1].id)


async def test_a_workflow_is_a_tree_that_says_what_it_waits_for(jobs, server, page, tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    approval = await jobs.enqueue(flows.approval, 0)
    await page.goto(f"{page.base}?view=job&id={approval.id}")
    await page.shows("dl", "for the event 'approved'")
    for value in '"ada"', "7":
        await press(page, "Send an event")
        await submit(page, "#ask", value=value)
        await page.shows("#outcome", "^Sent approved")
        await until_job(jobs, approval, lambda job: job.ended_at or '", 2]' in job._row.waits_for)
    await page.shows("pre", r'"ada",\s+7')

    spine = await jobs.enqueue(flows.spine, 1, ledger.path)
    await page.goto(f"{page.base}?view=job&id={spine.id}")
    await page.shows(".tree > li > div", "^waitingflows.spine.*0 of 1for its steps")
    await page.shows(".tree .tree", "^runningwork.hold")
    await press(page, "Cancel this job")
    await page.click("#ask-yes")
    await page.shows(".tree .tree", "^cancelledwork.hold")
    ledger.release()
    await press(page, "Retry this job")
    await page.shows("dl", "1 of 1.*ended")


async def test_every_view_keeps_text_as_text_and_is_legible_on_a_phone_and_in_the_dark(
    jobs, server, page
):
    odd = jobs.options(group=MARKUP)
    await odd.enqueue(yatta.ref(MARKUP, MARKUP), {MARKUP: "\u202e\udc80" + "x" * 300})
    [flow] = await ended(jobs, [await odd.enqueue(flows.order, MARKUP)])
    await jobs.pause(MARKUP)
    for query in "handlers", "failures", "jobs", "system", f"job&id={flow.id}":
        await page.goto(f"{page.base}?view={query}")
        await page.shows("#view section", "leap-day" if query == "system" else re.escape(MARKUP))
        assert await page.evaluate("document.querySelectorAll('script').length") == 1
        for width in 1280, 700, 360:
            await page.resize(width, 800)
            assert await page.evaluate(CLIPPED) == [], (query, width)
        assert await page.evaluate(TOO_SMALL) == [], query
        for scheme in "light", "dark":
            await page.evaluate(f"document.documentElement.style.colorScheme = '{scheme}'")
            assert min(await page.evaluate(CONTRAST))[0] >= 4.5, (query, scheme)
    await page.evaluate("document.cookie = 'ops=revoked'")
    await page.shows("[role=alert]", "You may not see this page")


async def test_in_django_only_the_staff_get_in(jobs, page, tmp_path, database):
    (tmp_path / "shop").mkdir()
    for name, text in (DJANGO | {"shop/asgi.py": FILES["shop/asgi.py"]}).items():
        (tmp_path / name).write_text(text)
    variables = {"DATABASE": database, "DJANGO_SETTINGS_MODULE": "shop.settings"}
    command = [sys.executable, "-c", LOG_IN]
    guest, staff = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | variables, text=True
    ).split()
    await jobs.wait((await jobs.enqueue(ECHO)).id)
    async with mounted(tmp_path, page, "shop.asgi:application", variables) as server:
        for session, expected in (guest, "You may not"), (staff, "work.echo"):
            await page.evaluate(f"document.cookie = 'sessionid={session}'")
            await page.goto(page.base)
            await page.shows("body", expected)
        await press(page, "Pause work.echo")
        await server.logged("'staff' asked for .*'pause'")

"""The status page, as an operator uses it. `make test-page` runs these."""

import re
import signal

import pytest

from observability.watched import FAILING, MARKUP, PAYLOAD, watched
from page.checks import CLIPPED, CONTRAST, FOCUSED, TOO_SMALL, tab_to

NAMES = [f"payments.reconcile_accounts_with_the_{each}" for each in ("bank", "ledger", "warehouse")]
CLOCK = r"\d\d:\d\d:\d\d"


async def test_a_stall_is_named_and_the_keyboard_opens_its_live_stack(admin, page, door):
    await admin.call("payments.hold", times=2, door=door.path, wait="no")
    visitors = [await door.arrival() for _ in range(2)]
    await admin.call(NAMES[0], times=81, wait="no")
    await page.shows("#findings", r"has stalled, with 81 calls waiting.*payments.hold \(2\)")
    await page.shows("#summary", "^Critical: cpu-pool")
    await page.shows("#pools tr", "^cpu-pool.*critical")
    assert re.fullmatch(r"\(!\) .* Yatta", await page.evaluate("document.title"))

    await tab_to(page, "Live stack of payments.hold")
    await admin.call(NAMES[0], wait="no")
    await page.shows("#findings", "82 calls waiting")  # an update leaves the focus where it is
    await page.press("Enter")
    await page.shows("dialog pre", "in hold")
    await page.press("Escape")
    assert await page.evaluate(FOCUSED) == "Live stack of payments.hold"
    await page.click("#members button")
    await page.shows("dialog", "It had .* left.*in hold")
    await page.click("#stack-close")
    assert await page.texts("dialog") == []

    for visitor in visitors:
        visitor.release()
    await page.shows("#summary", "^All is well$")
    await page.shows("#timeline", "has stalled")


async def test_an_open_stack_holds_still_while_crashes_go_on(admin, page):
    stack = "document.querySelector('dialog pre')"
    look = f"[{stack}.getBoundingClientRect().toJSON(), getSelection().toString()]"
    await admin.call(FAILING)
    await admin.call("payments.segfault")
    await page.click("#timeline button")
    await page.shows("dialog pre", "in segfault")
    await page.evaluate(f"getSelection().selectAllChildren({stack})")
    before = await page.evaluate(look)
    for _ in range(61):
        await admin.call("payments.segfault")
        await admin.status()  # one report lists only 50 incidents
    await page.shows("#incident-count", "^62 incidents since the start$")
    assert await page.evaluate(look) == before
    assert "in segfault" in before[1]
    await page.shows("#timeline li", "^crash.62.*payments.segfault crashed its worker")
    await page.shows("#timeline li", "raised KeyError")


async def test_all_that_has_happened_is_there_on_opening_and_is_legible(admin, page, door):
    await page.goto("about:blank")
    for name in NAMES:
        await admin.call(name, times=110 if name == NAMES[0] else 1)
    await admin.call("mail.hold", times=5, door=door.path, timeout_ms=500)
    await admin.call("payments.score", times=4)
    await admin.call("payments.hoard")
    await admin.server.request(f"/enqueue/{FAILING}")
    await admin.call("payments.deadlock", door=door.path, wait="no")
    await page.goto(admin.url)

    await page.shows("#timeline li", f"^timeout.5{CLOCK}.* ago.*mail.hold ran past its deadline")
    rates = await page.evaluate("document.querySelector('#plots svg').ariaLabel")
    assert re.search(r"failed (?!0/s)", rates)
    await page.shows("#findings li", rf"{FAILING} failed 2 of 2 .* KeyError \(2\)\. Since {CLOCK}")
    await page.shows("#findings li", f"{NAMES[0]} is overloaded")
    await page.shows("#incident-count", "1 memory kill")
    await page.shows("#handlers tr", "^payments.score.*batches of 4")
    await page.shows("#jobs", f"1 failed.*{FAILING}.*KeyError.*leap-day.*Feb")
    assert PAYLOAD not in await page.evaluate("document.body.outerHTML")

    await page.resize(390, 800)
    assert await page.evaluate(TOO_SMALL) == []
    for width in (390, 700, 1280):
        await page.resize(width, 800)
        assert await page.evaluate("innerWidth") == width
        assert set(NAMES) <= set(await page.texts("#handlers .name"))
        assert await page.evaluate(CLIPPED) == []

    await page.press("Tab")
    await page.press("ArrowRight")
    await page.shows("#handlers-period", "since the start")
    address = await page.evaluate("location.href")
    await page.goto("about:blank")
    await page.goto(address)
    await page.shows("#handlers-period", "since the start")

    await page.click("#timeline button")
    await page.shows("dialog pre", "File")
    lowest = set()
    for scheme in ("light", "dark"):
        await page.evaluate(f"document.documentElement.style.colorScheme = '{scheme}'")
        ratio, text = min(await page.evaluate(CONTRAST))
        assert ratio >= 4.5, (scheme, text)
        lowest.add(ratio)
    assert len(lowest) == 2  # so the colours did change


async def test_an_entry_that_still_repeats_stays_on_top_and_due_jobs_are_shown(admin, page):
    await admin.call(FAILING)
    await page.shows("#timeline li", "raised KeyError")
    await admin.call(FAILING)
    await page.shows("#timeline li", "^error.2")
    await admin.call("payments.segfault")
    await page.shows("#timeline li:nth-child(2)", "^crash")
    await page.shows("#timeline li:first-child", "raised KeyError")

    await admin.server.request("/enqueue/payments.misspelt")
    await page.shows("#plots", "1 jobs due")
    await page.shows("#jobs", "1 due0 not yet due.*misspeltno host has it1.*yatta jobs dashboard")


async def test_it_tells_of_restarts_and_of_lost_contact(admin, page, tmp_path):
    (tmp_path / "broken").touch()
    await admin.server.restart()
    await page.shows("#findings", "rolling restart was abandoned")
    await page.shows("#service", f"restart abandoned at {CLOCK}")

    assert await page.texts("[role=alert]") == []
    admin.server.signal(signal.SIGSTOP)  # connections still open, and nothing answers
    try:
        await page.shows("[role=alert]", "Lost contact")
        assert min(await page.evaluate(CONTRAST))[0] >= 4.5
    finally:
        admin.server.signal(signal.SIGCONT)
    await page.shows("#summary", "the service")
    assert await page.texts("[role=alert]") == []
    assert await admin.server.stop() == 0
    await page.shows("[role=alert]", "What you see is from")
    await page.shows("#summary", "^No contact$")


class TestWithOddNames:
    @pytest.fixture
    async def admin(self, tmp_path):
        async with watched(tmp_path) as admin:
            yield admin

    async def test_names_and_stacks_stay_text(self, admin, page, door):
        client = await admin.server.connect()
        client.send(f"/block?door={door.path}")
        visitor = await door.arrival()
        await page.shows("#findings", "Its loop has been blocked")
        await page.click("#findings button")
        await page.shows("dialog pre", "in block")
        await page.press("Escape")
        visitor.release()

        for path in ("/echo", "/fail", "/crash"):
            await admin.server.request(path)
        await page.shows("#timeline", "crashed its worker")
        await page.click("#timeline button")
        await page.shows("dialog pre", re.escape(MARKUP))
        for place in ("#summary", "#findings", "#handlers", "#timeline", "#stack-title"):
            await page.shows(place, '<img src=x onerror="')
        assert await page.evaluate("document.querySelectorAll('img, script').length") == 1
        assert PAYLOAD not in await page.evaluate("document.body.outerHTML")

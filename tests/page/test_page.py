"""The status page, as an operator uses it. `make test-page` runs these."""

import re
import signal
from pathlib import Path

import pytest
from playwright.async_api import expect

from observability.watched import FAILING, MARKUP, PAYLOAD, watched

CONTRAST = Path(__file__).with_name("contrast.js").read_text()
NAMES = [f"payments.reconcile_accounts_with_the_{each}" for each in ("bank", "ledger", "warehouse")]
# Whatever reaches past the side of the window, or has more text than its box shows.
CLIPPED = """() => [...document.querySelectorAll("body, body *:not(svg, svg *)")]
    .filter((node) => node.getBoundingClientRect().right > innerWidth
        || (node.clientWidth > 1 && node.scrollWidth > node.clientWidth + 1))
    .map((node) => node.outerHTML.slice(0, 100))"""


def row(page, table, name):
    return page.locator(f'{table} tr[data-key="{name}"]')


async def tab_to(page, label):
    for _ in range(30):
        await page.keyboard.press("Tab")
        if await page.evaluate("document.activeElement.ariaLabel") == label:
            return
    pytest.fail(f"The Tab key never reached {label!r}.")


async def next_update(page):
    for _ in range(2):  # the second is asked for only once the first has been shown
        async with page.expect_response("**/status"):
            pass


async def test_a_stall_is_named_and_the_keyboard_opens_its_live_stack(admin, page, door):
    await admin.call("payments.hold", times=2, door=door.path, wait="no")
    visitors = [await door.arrival() for _ in range(2)]
    await admin.call(NAMES[0], times=82, wait="no")
    await expect(page.locator("#findings")).to_contain_text("has stalled, with 82 calls waiting")
    await expect(page.locator("#summary")).to_contain_text("Critical: cpu-pool")
    await expect(row(page, "#pools", "cpu-pool")).to_contain_text("critical")
    await expect(page).to_have_title(re.compile(r"^\(!\) .* Yatta$"))

    await tab_to(page, "Live stack of payments.hold")
    await next_update(page)  # which must leave the focus where it is
    await page.keyboard.press("Enter")
    await expect(page.locator("dialog pre")).to_contain_text("in hold")
    await page.keyboard.press("Escape")
    await expect(page.locator("#findings button").first).to_be_focused()
    await page.locator("#members button").first.click()
    await expect(page.locator("dialog")).to_contain_text(
        re.compile(r"It had .* left.*in hold", re.DOTALL)
    )
    await page.get_by_role("button", name="Close").click()

    for visitor in visitors:
        visitor.release()
    await expect(page.locator("#summary")).to_have_text("All is well")
    await expect(page.locator("#timeline")).to_contain_text("has stalled")


async def test_an_open_stack_holds_still_while_crashes_go_on(admin, page):
    await admin.call(FAILING)
    await admin.call("payments.segfault")
    await page.locator("#timeline button").click()
    stack = page.locator("dialog pre")
    await expect(stack).to_contain_text("in segfault")
    await stack.select_text()
    before = await stack.bounding_box(), await page.evaluate("getSelection().toString()")
    await admin.call("payments.segfault", times=61)
    await expect(page.locator("#incident-count")).to_have_text("62 incidents since the start")
    assert (await stack.bounding_box(), await page.evaluate("getSelection().toString()")) == before
    assert "in segfault" in before[1]
    await expect(page.locator("#timeline li", has_text="crashed")).to_contain_text("×62")  # noqa: RUF001
    await expect(page.locator("#timeline")).to_contain_text("raised KeyError")


async def test_all_that_has_happened_is_there_on_opening_and_is_legible(admin, page, door):
    url = page.url
    await page.goto("about:blank")
    for name in NAMES:
        await admin.call(name, times=110 if name == NAMES[0] else 1)
    await admin.call("mail.hold", times=5, door=door.path, timeout_ms=500)
    await admin.call("payments.score", times=4)
    await admin.call("payments.hoard")
    await admin.server.request(f"/enqueue/{FAILING}")
    await admin.call("payments.deadlock", door=door.path, wait="no")
    await page.goto(url)

    dated_burst = re.compile(r"5.*\d\d:\d\d:\d\d.* ago.*mail.hold ran past its deadline")
    await expect(page.locator("#timeline li", has_text="mail.hold")).to_contain_text(dated_burst)
    await expect(page.locator("#plots svg").first).to_have_attribute(
        "aria-label", re.compile(r"failed (?!0/s)")
    )
    await expect(page.locator("#findings")).to_contain_text(
        re.compile(rf"{FAILING} failed 2 of 2 calls .* KeyError \(2\)\. Since \d\d:")
    )
    await expect(page.locator("#findings")).to_contain_text(f"{NAMES[0]} is overloaded")
    await expect(page.locator("#incident-count")).to_contain_text("1 memory kill")
    await expect(row(page, "#handlers", "payments.score")).to_contain_text("batches of 4")
    await expect(page.locator("#jobs")).to_contain_text(
        re.compile(rf"1 failed.*{FAILING}.*KeyError.*leap-day.*Feb")
    )
    assert PAYLOAD not in await page.content()

    for width in (390, 700, 1280):
        await page.set_viewport_size({"width": width, "height": 800})
        for name in NAMES:
            await expect(row(page, "#handlers", name).locator(".name")).to_have_text(name)
        assert await page.evaluate(CLIPPED) == []

    await page.get_by_label("Recent").focus()
    await page.keyboard.press("ArrowRight")
    await expect(page.locator("#handlers-period")).to_have_text("since the start")

    await page.locator("#timeline button").first.click()
    lowest = set()
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        ratio, text = min(await page.evaluate(CONTRAST))
        assert ratio >= 4.5, (scheme, text)
        lowest.add(ratio)
    assert len(lowest) == 2  # so the scheme did change


async def test_it_tells_of_restarts_and_of_lost_contact(admin, page, tmp_path):
    (tmp_path / "broken").touch()
    await admin.server.restart()
    await expect(page.locator("#findings")).to_contain_text("rolling restart was abandoned")
    await expect(page.locator("#service")).to_contain_text("restart abandoned at")

    lost = page.get_by_role("alert")
    await expect(lost).to_be_hidden()
    admin.server.signal(signal.SIGSTOP)  # connections still open, and nothing answers
    try:
        await expect(lost).to_contain_text("Lost contact")
        assert min(await page.evaluate(CONTRAST))[0] >= 4.5
    finally:
        admin.server.signal(signal.SIGCONT)
    await expect(lost).to_be_hidden()
    assert await admin.server.stop() == 0
    await expect(lost).to_contain_text("What you see is from")
    await expect(page.locator("#summary")).to_have_text("No contact")


class TestWithOddNames:
    @pytest.fixture
    async def admin(self, tmp_path):
        async with watched(tmp_path) as admin:
            yield admin

    async def test_names_and_stacks_stay_text(self, admin, page, door):
        client = await admin.server.connect()
        client.send(f"/block?door={door.path}")
        visitor = await door.arrival()
        await expect(page.locator("#findings")).to_contain_text("Its loop has been blocked")
        await page.locator("#findings button").click()
        await expect(page.locator("dialog pre")).to_contain_text("in block")
        await page.keyboard.press("Escape")
        visitor.release()

        for path in ("/echo", "/fail", "/crash"):
            await admin.server.request(path)
        await page.locator("#timeline li", has_text="crashed").get_by_role("button").click()
        await expect(page.locator("dialog pre")).to_contain_text(MARKUP)
        for place in ("#summary", "#findings", "#handlers", "#timeline", "#stack-title"):
            await expect(page.locator(place)).to_contain_text('<img src=x onerror="')
        await expect(page.locator("body img, main script, dialog script")).to_have_count(0)
        assert PAYLOAD not in await page.content()

"""The status page, in headless Chromium. `make test-page` runs these."""

import asyncio
import os
import re
import shutil
import signal

import pytest
from playwright.async_api import async_playwright, expect

from observability.watched import MARKUP, PAYLOAD, watched

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=60_000)


@pytest.fixture
async def admin(tmp_path):
    async with watched(tmp_path) as admin:
        yield admin


@pytest.fixture
async def page(admin):
    """Ends by showing that the page raised nothing, broke no policy and fetched nothing else."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Install Chromium, or set CHROMIUM to its path."
    url, faults, fetched = f"http://127.0.0.1:{admin.port}/", [], set()
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = await browser.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda each: "Policy" in each.text and faults.append(each.text))
        page.on("request", lambda request: fetched.add(request.url))
        response = await page.goto(url)
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
        await expect(page.locator("#verdict")).to_have_text("All is well")
        yield page
        await browser.close()
    assert (faults, fetched) == ([], {url, f"{url}status"})


async def test_it_shows_work_as_it_happens(admin, page, door):
    await expect(page.locator(".member.good .badge.good")).to_have_text(["serving", "ready"])
    await admin.server.request("/echo")
    clients = [await admin.server.connect() for _ in range(2)]
    for client in clients:
        client.send(f"/hold?door={door.path}")
    visitor = await door.arrival()
    await expect(page.locator("#tasks")).to_contain_text("jobs.hold")
    await expect(page.locator(".member td .badge")).to_have_text("busy")
    await expect(page.locator(".member .heading")).to_contain_text("2 active")
    for plot in ("throughput", "depth", "latency"):
        await expect(page.locator(f"#{plot} polyline").first).to_be_attached()
    visitor.release()
    (await door.arrival()).release()
    await asyncio.gather(*(client.response() for client in clients))
    await expect(page.locator("#tasks")).to_have_text("Nothing is running.")

    clients[0].send(f"/block?door={door.path}")
    visitor = await door.arrival()
    await expect(page.locator("#verdict")).to_have_text("1 member not answering")
    await expect(page.locator(".member.bad pre")).to_contain_text("in block")
    visitor.release()
    await expect(page.locator("#verdict")).to_have_text("All is well")


async def test_names_and_stacks_stay_text_and_payloads_stay_out(admin, page):
    for path in ("/echo", "/fail", "/crash"):
        await admin.server.request(path)
    stack = page.locator("#incidents pre")
    await expect(stack).to_contain_text(MARKUP)
    await expect(stack).to_be_visible()
    for place in ("#handlers", "#incidents summary"):
        await expect(page.locator(place)).to_contain_text('<img src=x onerror="')
    await expect(page.locator("main img, main script")).to_have_count(0)
    await expect(page).to_have_title(re.compile(r"^\(!\) .* Yatta$"))
    assert PAYLOAD not in await page.content()

    await admin.server.request("/crash")
    await expect(page.locator("#verdict")).to_contain_text("of calls failing")
    await expect(page.locator("#incidents details")).to_have_count(2)
    await expect(stack.last).to_be_visible()  # the one that was being read


async def test_it_says_when_it_has_lost_contact(admin, page):
    lost = page.get_by_role("alert")
    await expect(lost).to_be_hidden()
    admin.server.signal(signal.SIGSTOP)  # connections still open, and nothing answers
    try:
        await expect(lost).to_contain_text("Lost contact")
    finally:
        admin.server.signal(signal.SIGCONT)
    await expect(lost).to_be_hidden()
    assert await admin.server.stop() == 0
    await expect(lost).to_contain_text("What you see is from")
    await expect(page.locator("#verdict")).to_have_text("No contact")

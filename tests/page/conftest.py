"""Each test runs in headless Chromium and Firefox, which can resolve no name."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from observability.watched import shop

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # no DNS over HTTPS either
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "app.update.disabledForTesting": True,
    "app.normandy.enabled": False,
    "extensions.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "toolkit.telemetry.unified": False,
}
expect.set_options(timeout=60_000)


def find(variable, *names):
    path = os.environ.get(variable) or next(filter(None, map(shutil.which, names)), None)
    assert path, f"Install {names[0]}, or set {variable} to its path."
    return path


async def launch(playwright, name):
    if name == "chromium":
        path = find("CHROMIUM", "chromium")
        return await playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
    # This channel drives an ordinary Firefox, by WebDriver BiDi.
    return await playwright.firefox.launch(
        channel="moz-firefox",
        executable_path=find("FIREFOX", "firefox-esr", "firefox"),
        firefox_user_prefs=FIREFOX_PREFERENCES,
    )


@pytest.fixture
async def admin(tmp_path):
    async with shop(tmp_path, "--drain-timeout-ms", 1) as admin:
        yield admin


@pytest.fixture(params=["chromium", "firefox"])
async def page(request, admin):
    """Ends by showing that the page raised nothing, broke no policy and fetched nothing else."""
    url, faults, fetched = f"http://127.0.0.1:{admin.port}/", [], set()
    async with async_playwright() as playwright:
        browser = await launch(playwright, request.param)
        try:
            page = await browser.new_page(viewport={"width": 1280, "height": 800})
            page.on("pageerror", lambda error: faults.append(error.message))
            page.on("console", lambda each: "Policy" in each.text and faults.append(each.text))
            page.on("request", lambda request: fetched.add(request.url))
            response = await page.goto(url)
            assert response.headers["content-security-policy"].startswith("default-src 'none'")
            await expect(page.locator("#summary")).to_have_text("All is well")
            yield page
        finally:
            await browser.close()
    assert faults == []
    assert fetched <= {url, f"{url}status", f"{url}status?stacks=1", "data:,"}

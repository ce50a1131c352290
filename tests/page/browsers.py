"""Headless Chromium and Firefox, behind one small interface. Neither can resolve a name.

Playwright cannot drive an ordinary Firefox, so that one is spoken to in WebDriver BiDi.
"""

import asyncio
import json
import os
import re
import shutil
import signal
from contextlib import asynccontextmanager, suppress
from itertools import count

from playwright.async_api import async_playwright
from websockets.asyncio.client import connect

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
PATIENCE_S = 60


def find(variable, *names):
    path = os.environ.get(variable) or next(filter(None, map(shutil.which, names)), None)
    assert path, f"Install {names[0]}, or set {variable} to its path."
    return path


class Page:
    """A subclass adds `goto`, `evaluate`, `press`, `click_at` and `resize`."""

    def __init__(self):
        self.faults, self.fetched = [], []

    async def texts(self, selector):
        """The text of each visible element that matches."""
        return await self.evaluate(f"{_visible(selector)}.map((node) => node.textContent)")

    async def shows(self, selector, pattern):
        """Wait until the text of a visible element that matches has the pattern in it."""
        texts = []
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                while True:
                    texts = await self.texts(selector)
                    if any(re.search(pattern, text, re.DOTALL) for text in texts):
                        return
                    await asyncio.sleep(0.05)
        raise AssertionError(f"{selector} never showed {pattern!r}, only {texts}")

    async def click(self, selector):
        await self.shows(selector, "")
        box = await self.evaluate(
            f"((node) => (node.scrollIntoView(), node.getClientRects()[0].toJSON()))"
            f"({_visible(selector)}[0])"
        )
        await self.click_at(round(box["x"] + 4), round(box["y"] + box["height"] / 2))


def _visible(selector):
    nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
    return f"{nodes}.filter((node) => node.checkVisibility())"


class ChromiumPage(Page):
    def __init__(self, page):
        super().__init__()
        self._page = page
        self.goto, self.evaluate = page.goto, page.evaluate
        self.press, self.click_at = page.keyboard.press, page.mouse.click
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", lambda each: "Policy" in each.text and self.faults.append(each.text))
        page.on("request", lambda request: self.fetched.append(request.url))

    async def resize(self, width, height):
        await self._page.set_viewport_size({"width": width, "height": height})


class FirefoxPage(Page):
    def __init__(self, socket):
        super().__init__()
        self._socket, self._ids = socket, count()

    async def open(self):
        await self.command("session.new", capabilities={})
        self.context = (await self.command("browsingContext.create", type="tab"))["context"]
        events = ["log.entryAdded", "network.beforeRequestSent"]
        await self.command("session.subscribe", events=events, contexts=[self.context])
        return self

    async def command(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params}
        await self._socket.send(json.dumps(request))
        while (message := json.loads(await self._socket.recv())).get("id") != request["id"]:
            match message.get("params"):
                case {"type": "javascript", "text": text}:
                    self.faults.append(text)
                case {"request": {"url": url}}:
                    self.fetched.append(url)
        assert message["type"] == "success", message
        return message["result"]

    async def goto(self, url):
        await self.command(
            "browsingContext.navigate", context=self.context, url=url, wait="complete"
        )

    async def evaluate(self, expression):
        answer = await self.command(
            "script.evaluate",
            expression=f"JSON.stringify(({expression}) ?? null)",
            target={"context": self.context},
            awaitPromise=False,
        )
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    async def press(self, key):
        value = {"Tab": "\ue004", "Enter": "\ue006", "Escape": "\ue00c", "ArrowRight": "\ue014"}[
            key
        ]
        await self._act("key", *({"type": each, "value": value} for each in ("keyDown", "keyUp")))

    async def click_at(self, x, y):
        click = ({"type": each, "button": 0} for each in ("pointerDown", "pointerUp"))
        await self._act("pointer", {"type": "pointerMove", "x": x, "y": y}, *click)

    async def resize(self, width, height):
        viewport = {"width": width, "height": height}
        await self.command("browsingContext.setViewport", context=self.context, viewport=viewport)

    async def _act(self, device, *actions):
        source = {"type": device, "id": device, "actions": actions}
        await self.command("input.performActions", context=self.context, actions=[source])


@asynccontextmanager
async def chromium(folder):
    async with async_playwright() as playwright:
        path = find("CHROMIUM", "chromium")
        async with await playwright.chromium.launch(
            executable_path=path, args=CHROMIUM_FLAGS
        ) as browser:
            yield ChromiumPage(await browser.new_page())


@asynccontextmanager
async def firefox(folder):
    lines = (
        f"user_pref({json.dumps(k)}, {json.dumps(v)});" for k, v in FIREFOX_PREFERENCES.items()
    )
    (folder / "user.js").write_text("\n".join(lines))
    process = await asyncio.create_subprocess_exec(
        find("FIREFOX", "firefox-esr", "firefox"),
        *("--headless", "--no-remote", "--profile", folder, "--remote-debugging-port", "0"),
        env=os.environ | {"HOME": str(folder), "MOZ_CRASHREPORTER_DISABLE": "1"},
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        process_group=0,
    )
    try:
        await process.stderr.readuntil(b"WebDriver BiDi listening on ")
        url = (await process.stderr.readline()).decode().strip()
        async with connect(
            f"{url}/session", max_size=None, max_queue=None, ping_interval=None
        ) as socket:
            yield await FirefoxPage(socket).open()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()

"""What is asked of both pages."""

from pathlib import Path

import pytest

CONTRAST = Path(__file__).with_name("contrast.js").read_text()
# Whatever reaches past the side of the window, or has more text than its box shows.
CLIPPED = """[...document.querySelectorAll("body, body *:not(svg, svg *)")]
    .filter((node) => node.getBoundingClientRect().right > innerWidth
        || (node.clientWidth > 1 && node.scrollWidth > node.clientWidth + 1))
    .map((node) => node.outerHTML.slice(0, 100))"""
FOCUSED = "document.activeElement.ariaLabel"
TOO_SMALL = """[...document.querySelectorAll("a, button, label")]
    .filter((node) => node.checkVisibility())
    .filter((node) => Math.min(node.offsetWidth, node.offsetHeight) < 44)
    .map((node) => node.outerHTML.slice(0, 100))"""


async def tab_to(page, label):
    for _ in range(30):
        await page.press("Tab")
        if await page.evaluate(FOCUSED) == label:
            return
    pytest.fail(f"The Tab key never reached {label!r}.")

import pytest

from observability.watched import shop
from page import browsers


@pytest.fixture
async def admin(tmp_path):
    async with shop(tmp_path, "--drain-timeout-ms", 1) as admin:
        yield admin


@pytest.fixture(params=[browsers.chromium, browsers.firefox])
async def page(request, admin, tmp_path_factory):
    """Ends by showing that the page raised nothing, broke no policy and fetched nothing else."""
    headers = (await admin.request("/")).headers
    assert headers["content-security-policy"].startswith("default-src 'none'")
    async with request.param(tmp_path_factory.mktemp("profile")) as page:
        await page.resize(1280, 800)
        await page.goto(admin.url)
        await page.shows("#summary", "^All is well$")
        yield page
    assert page.faults == []
    fetched = {each.removeprefix(admin.url).partition("#")[0] for each in page.fetched}
    assert {"status"} <= fetched <= {"", "status", "status?stacks=1", "data:,"}

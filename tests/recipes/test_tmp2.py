import pytest
from recipes import page, test_web
pytestmark = pytest.mark.anyio
@pytest.mark.parametrize("o", ["-k gevent", "--preload --threads 4"])
async def test_x(tmp_path, o):
    await test_web.test_it_answers_stops_slow_work_and_leaves_nothing(tmp_path, "Flask", "gunicorn app:app "+o)

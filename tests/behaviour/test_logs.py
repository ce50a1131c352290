"""A worker's record is rendered as if the host had logged it."""

import io
import json
import logging
import sys

import pytest
import structlog

from support import failing

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("renders_exceptions", [True, False])
async def test_structlog_renders_the_same_line(start, monkeypatch, renders_exceptions):
    processors = [
        structlog.stdlib.ProcessorFormatter.remove_processors_meta,
        structlog.stdlib.add_log_level,
        structlog.processors.JSONRenderer(),
    ]
    if renders_exceptions:
        transformer = structlog.tracebacks.ExceptionDictTransformer(show_locals=False)
        processors.insert(0, structlog.processors.ExceptionRenderer(transformer))
    handler = logging.StreamHandler(io.StringIO())
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=processors))
    monkeypatch.setattr(failing.log, "handlers", [handler])
    runtime = await start()
    for how in ["none", "flag", "method", "instance"] + ["triple"] * renders_exceptions:
        failing.log_with_structlog(how)
        await runtime.run(failing.log_with_structlog, how)
        here, there = map(json.loads, handler.stream.getvalue().splitlines()[-2:])
        assert there == here
        assert (there["event"], there["request"]) == ("failed", "r1")


async def test_a_dict_stays_a_dict_until_it_is_too_large(start, caplog):
    runtime = await start()
    await runtime.run(failing.log_dict)
    await runtime.run(failing.log_large_dict)
    small, large = caplog.records
    assert small.msg["order"]["id"] == 7
    assert small.getMessage().startswith("{'order': {'id': 7, 'lock': <unlocked _thread.lock")
    assert large.msg.endswith("1999'}")


async def test_an_ordinary_record_is_formatted_and_has_its_exception(start, caplog):
    await (await start()).run(failing.log_exception)
    (record,) = caplog.records
    assert (record.msg, record.args) == ("order 7 failed", None)
    assert "in parse" in record.exc_text
    kind, error, _ = record.exc_info
    assert (kind, type(error.__cause__)) == (failing.ShopError, ValueError)


async def test_a_record_imports_nothing(start, caplog, tmp_path, monkeypatch):
    (tmp_path / "billing.py").write_text(
        "import logging\n"
        "class Late(KeyError): pass\n"
        "def charge():\n"
        "    logging.error({'why': Late(1)}, exc_info=Late(2), extra={'why': Late(3)})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    await (await start()).run(failing.from_folder, str(tmp_path), "billing", "charge")
    (record,) = caplog.records
    assert (record.msg, record.why) == ({"why": "Late(1)"}, "Late(3)")
    assert isinstance(record.exc_info[1], KeyError)
    assert "billing" not in sys.modules

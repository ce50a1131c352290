"""Inserts jobs through a connection to PostgreSQL: the store's own, or the application's."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

from yatta.jobs._rows import NewJob
from yatta.jobs._stores.drivers import postgres_driver
from yatta.jobs._stores.enqueue import INSERTED_COLUMNS, INSERTED_VALUES
from yatta.jobs._stores.postgres_connection import as_parameter, in_dialect, new_table

T = TypeVar("T")

# The job in front of a held one may end before this commits, and so never see it. Hence the hint.
_INSERT = f"""
WITH {new_table(NewJob._fields)}, found AS (
    INSERT INTO yatta_jobs ({{id}}{INSERTED_COLUMNS}) SELECT {{reserved_id}}{INSERTED_VALUES}
    FROM new {{on_conflict}} RETURNING id
){{hint}}"""
_HINT = ", hint AS (INSERT INTO yatta_job_hints (unique_key) SELECT unique_key FROM new, found)"


class PostgresInserter:
    """Every answer comes as JSON in bytes, which no loader or encoding of the connection alters."""

    def __init__(self, connection: object) -> None:
        self.is_async, self._fetch = postgres_driver(connection)

    async def select(self, columns: tuple[str, ...], rest: str, **parameters: object) -> list[Any]:
        names = ", ".join(f"c{index}" for index in range(len(columns)))
        found = f"WITH found ({names}) AS (SELECT {', '.join(columns)} {rest})"
        return await self._query(found, f"json_build_array({names})", parameters)

    async def change(self, sql: str, **parameters: object) -> int:
        if "arguments" in parameters:
            sql = sql.replace(":arguments", "convert_from(:arguments, 'UTF8')")
            parameters["arguments"] = str(parameters["arguments"]).encode()
        if "ids" in parameters:
            parameters["ids"] = json.dumps(parameters["ids"])
        return len(await self._query(f"WITH found AS ({sql} RETURNING 1)", "1", parameters))

    async def insert(self, jobs: Sequence[NewJob], now: int, hold: str | None) -> Sequence[int]:
        is_reserved, is_unique = jobs[0].reserved_id is not None, jobs[0].unique_key is not None
        found = _INSERT.format(
            id="id, " if is_reserved else "",
            reserved_id="reserved_id, " if is_reserved else "",
            on_conflict="ON CONFLICT DO NOTHING" if is_unique and not is_reserved else "",
            hint=_HINT if hold else "",
        )
        parameters = {"new": as_parameter(jobs), "now": now, "hold": hold}
        return sorted(await self._query(found, "id", parameters))

    async def _query(self, found: str, value: str, parameters: dict[str, Any]) -> list[Any]:
        rows = f"convert_to(coalesce(json_agg({value}), '[]')::text, 'UTF8')"
        answer = await self._fetch(in_dialect(f"{found} SELECT {rows} FROM found"), parameters)
        return list(json.loads(bytes(answer)))


async def on_a_thread(insert: Callable[[], T]) -> T:
    """A caller who is cancelled waits for the thread all the same.

    Otherwise the caller would roll back, and the insert would then go into another transaction.
    """
    future = asyncio.get_running_loop().run_in_executor(None, copy_context().run, insert)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # so that asyncio does not log it
        raise

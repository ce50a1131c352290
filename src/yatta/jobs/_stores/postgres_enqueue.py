"""Inserts jobs through a psycopg connection: the store's own, or the application's."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

import psycopg
from psycopg.rows import tuple_row

from yatta.jobs._rows import NewJob
from yatta.jobs._stores.enqueue import INSERTED_COLUMNS, INSERTED_VALUES
from yatta.jobs._stores.postgres_connection import as_parameter, new_table, translated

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

    def __init__(self, connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection

    async def select(self, columns: tuple[str, ...], rest: str, **parameters: object) -> list[Any]:
        names = ", ".join(f"c{index}" for index in range(len(columns)))
        found = f"WITH found ({names}) AS (SELECT {', '.join(columns)} {rest})"
        return await self._query(found, f"json_build_array({names})", parameters)

    async def change(self, sql: str, **parameters: object) -> int:
        sql = sql.replace(":arguments", "convert_from(:arguments, 'UTF8')")
        parameters["arguments"] = str(parameters["arguments"]).encode()
        return len(await self._query(f"WITH found AS ({sql} RETURNING id)", "id", parameters))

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
        sql, connection = translated(f"{found} SELECT {rows} FROM found"), self._connection
        if isinstance(connection, psycopg.Connection):
            with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
                [(answer,)] = cursor.execute(sql, parameters, prepare=False).fetchall()
        else:
            async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as async_cursor:
                await async_cursor.execute(sql, parameters, prepare=False)
                [(answer,)] = await async_cursor.fetchall()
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

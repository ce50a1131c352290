"""Finds migrations, and splits them into statements."""

from __future__ import annotations

import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from yatta.db._errors import MigrationError

Migrations = str | os.PathLike[str] | Sequence[str]

_NUMBERED = re.compile(r"\s*v?([0-9]{1,18})(?![0-9])")
# A date, and perhaps a time, with separators. It counts as YYYYMMDDhhmmss.
_DATED = re.compile(r"(20\d\d)[-_.]([01]\d)[-_.]([0-3]\d)(?:[-_.t]?(\d{6}))?(?!\d)")
_STAMPED = re.compile(r"(20\d{6})[-_.t](\d{6})(?!\d)")
# Where dbmate, goose, sql-migrate and Play begin the part of a file that undoes the rest.
_UNDO_SECTION = re.compile(
    r"^[ \t]*--++[ \t]*(?:migrate:down|\+(?:goose|migrate)[ \t]+down|!downs)\b",
    re.IGNORECASE | re.MULTILINE,
)
_UNDO = re.compile(r"[._-](down|undo|rollback)\.sql$")
# Quoted text and comments, which may hide a semicolon; or a semicolon.
_TOKEN = re.compile(
    r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^]]*]?|--[^\n]*|/\*.*?(?:\*/|\Z)|;""", re.DOTALL
)
# Wider than SQLite's idea of a space: pasted text has no-break spaces, and joined files have BOMs.
_PREAMBLE = re.compile(r"(?:[\s\ufeff]+|--[^\n]*|/\*.*?\*/)*+", re.DOTALL)


@dataclass(frozen=True, order=True)
class Migration:
    version: int
    name: str
    source: str | Path

    def statements(self) -> Iterator[tuple[int, str]]:
        try:
            text = self.source
            script = text.read_text("utf-8-sig") if isinstance(text, Path) else text
        except UnicodeError as error:
            raise MigrationError(f"{self} is not UTF-8 ({error}). Save it as UTF-8.") from None
        except OSError as error:
            raise MigrationError(f"{self} cannot be read: {error.strerror}.") from None
        if "\0" in script:
            raise MigrationError(f"{self} holds a NUL character. Save it as UTF-8.")
        return split(_UNDO_SECTION.split(script, maxsplit=1)[0])

    @cached_property
    def is_blank(self) -> bool:
        return next(self.statements(), None) is None

    def __str__(self) -> str:
        return f"Migration {self.name!r}"


def find(migrations: Migrations) -> list[Migration]:
    if isinstance(migrations, str | os.PathLike):
        return _in_folder(Path(migrations))
    if not isinstance(migrations, Sequence) or not all(isinstance(s, str) for s in migrations):
        raise TypeError("migrations must be the path of a folder, or a list of SQL scripts")
    return [Migration(n, f"script {n}", script) for n, script in enumerate(migrations, 1)]


def _in_folder(folder: Path) -> list[Migration]:
    try:
        files = sorted(folder.iterdir())
    except OSError as error:
        raise MigrationError(
            f"The migrations folder {str(folder.absolute())!r} cannot be read: {error.strerror}."
        ) from None
    found = []
    for file in files:
        name = file.name.lower().rstrip()
        number = _number_in(name)
        if name.startswith((".", "~")) or (_UNDO.search(name) and _has_twin(file, files)):
            continue
        if number is not None and name.endswith(".sql"):
            found.append(Migration(number, file.name, file))
        elif name.endswith((".sql", ".sql.txt")):  # to skip it would be to lose a migration
            raise MigrationError(
                f"{file.name!r} is in the migrations folder, but is not named as one. "
                "Start its name with a number and end it with .sql, as in 001_users.sql."
            )
    found.sort()
    for one, other in pairwise(found):
        if one.version == other.version:
            raise MigrationError(
                f"The number {one.version} is used twice, by {one.name!r} and {other.name!r}. "
                "Renumber or remove one of them."
            )
    return found


def _number_in(name: str) -> int | None:
    found = _DATED.match(name) or _STAMPED.match(name) or _NUMBERED.match(name)
    return int("".join(found.groups("000000"))) if found else None


def _has_twin(undo: Path, files: list[Path]) -> bool:
    """Whether this undoes another file, and is not just a migration such as 7_drop_down.sql."""
    stem = _UNDO.sub("", undo.name.lower())
    twin = re.compile(rf"{re.escape(stem)}([._-]up)?\.sql")
    return ".down." in undo.name.lower() or any(twin.fullmatch(f.name.lower()) for f in files)


def split(script: str) -> Iterator[tuple[int, str]]:
    """Each statement, with the line on which it starts, in time linear in the script's length."""
    start = counted = 0
    line = 1
    for end in _statement_ends(script):
        start = _past_preamble(script, start, end)
        line += script.count("\n", counted, start)
        counted = start
        if counted < end:
            yield line, script[counted:end]
        start = end


def _statement_ends(script: str) -> Iterator[int]:
    start, context = 0, ""
    for token in _TOKEN.finditer(script):
        if token[0] == ";":
            if not context:  # after an odd space, SQLite would not recognise a trigger
                start = _past_preamble(script, start, token.end())
            # Only inside a trigger does a bare semicolon leave a statement open. Standing in for
            # what came before spares SQLite from reading a long trigger again and again.
            if sqlite3.complete_statement(context + script[start : token.end()]):
                context = ""
                yield token.end()
            else:
                context = "CREATE TRIGGER t;"
            start = token.end()
    yield len(script)


def _past_preamble(script: str, start: int, end: int) -> int:
    preamble = _PREAMBLE.match(script, start, end)
    assert preamble is not None
    return preamble.end()

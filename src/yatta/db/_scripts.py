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
# A file name can start with a date, and perhaps a time, with separators. Its version is then the
# number YYYYMMDDhhmmss.
_DATED = re.compile(r"(20\d\d)[-_.]([01]\d)[-_.]([0-3]\d)(?:[-_.t]?(\d{6}))?(?!\d)")
_STAMPED = re.compile(r"(20\d{6})[-_.t](\d{6})(?!\d)")
# Where dbmate, goose, sql-migrate and Play begin the part of a file that undoes the rest.
_UNDO_SECTION = re.compile(
    r"^[ \t]*--++[ \t]*(?:migrate:down|\+(?:goose|migrate)[ \t]+down|!downs)\b",
    re.IGNORECASE | re.MULTILINE,
)
_UNDO = re.compile(r"[._-](down|undo|rollback)\.sql$")
# Matches a semicolon, or else quoted text or a comment, so that the semicolons inside those are
# skipped.
_TOKEN = re.compile(
    r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^]]*]?|--[^\n]*|/\*.*?(?:\*/|\Z)|;""", re.DOTALL
)
# This accepts more kinds of space than SQLite does, because pasted text has no-break spaces, and
# concatenated files have byte order marks.
_SPACE_AND_COMMENTS = re.compile(r"(?:[\s\ufeff]+|--[^\n]*|/\*.*?\*/)*+", re.DOTALL)


@dataclass(frozen=True, order=True)
class Migration:
    """One migration. Its `source` is the SQL itself, or the path of a file that holds it."""

    version: int
    name: str
    source: str | Path

    def statements(self) -> Iterator[tuple[int, str]]:
        """Each statement with its line number, up to the script's undo section if it has one."""
        try:
            text = self.source
            script = text.read_text("utf-8-sig") if isinstance(text, Path) else text
        except UnicodeError as error:
            raise MigrationError(f"{self} is not UTF-8 ({error}). Save it as UTF-8.") from None
        except OSError as error:
            raise MigrationError(f"{self} cannot be read: {error.strerror}.") from None
        if "\0" in script:
            raise MigrationError(f"{self} holds a NUL character. Save it as UTF-8.")
        up_section, *_ = _UNDO_SECTION.split(script, maxsplit=1)
        return split(up_section)

    @cached_property
    def is_blank(self) -> bool:
        return next(self.statements(), None) is None

    def __str__(self) -> str:
        return f"Migration {self.name!r}"


def find(migrations: Migrations) -> list[Migration]:
    """The migrations in a folder or a list of scripts, sorted by version."""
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
        if name.startswith((".", "~")) or (_UNDO.search(name) and _is_undo_script(file, files)):
            continue
        if number is not None and name.endswith(".sql"):
            found.append(Migration(number, file.name, file))
        # A misnamed SQL file is an error, because skipping it would silently lose a migration.
        elif name.endswith((".sql", ".sql.txt")):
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
    """The version that a file name starts with, or None."""
    found = _DATED.match(name) or _STAMPED.match(name) or _NUMBERED.match(name)
    return int("".join(found.groups("000000"))) if found else None


def _is_undo_script(undo: Path, files: list[Path]) -> bool:
    """Whether this undoes another file, and is not just a migration such as 7_drop_down.sql."""
    stem = _UNDO.sub("", undo.name.lower())
    up_name = re.compile(rf"{re.escape(stem)}([._-]up)?\.sql")
    return ".down." in undo.name.lower() or any(up_name.fullmatch(f.name.lower()) for f in files)


def split(script: str) -> Iterator[tuple[int, str]]:
    """Each statement, with the line on which it starts, in time linear in the script's length."""
    start = counted = 0
    line = 1
    for end in _statement_ends(script):
        start = _skip_space_and_comments(script, start, end)
        line += script.count("\n", counted, start)
        counted = start
        if counted < end:
            yield line, script[counted:end]
        start = end


def _statement_ends(script: str) -> Iterator[int]:
    """The offset just past each statement, and finally the length of the script."""
    start, context = 0, ""
    for token in _TOKEN.finditer(script):
        if token.group() == ";":
            # Skip leading space, because SQLite does not recognise CREATE TRIGGER after an unusual
            # kind, such as a no-break space.
            if not context:
                start = _skip_space_and_comments(script, start, token.end())
            # A semicolon ends a statement except inside a trigger. There, a short stub stands in
            # for the text so far, so that SQLite does not read a long trigger again at every
            # semicolon.
            if sqlite3.complete_statement(context + script[start : token.end()]):
                context = ""
                yield token.end()
            else:
                context = "CREATE TRIGGER t;"
            start = token.end()
    yield len(script)


def _skip_space_and_comments(script: str, start: int, end: int) -> int:
    skipped = _SPACE_AND_COMMENTS.match(script, start, end)
    assert skipped is not None
    return skipped.end()

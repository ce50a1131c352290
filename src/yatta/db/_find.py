"""Finds migrations, in a list or by the names of files and folders."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from yatta.db._errors import MigrationError
from yatta.db._scripts import split, tidy
from yatta.db._undo import without_undo_sections

Migrations = str | os.PathLike[str] | Sequence[str]

_NUMBERED = re.compile(r"\s*v?([0-9]{1,18})(?![0-9])")
# A file name can start with a date, and perhaps a time, with separators. Its version is then the
# number YYYYMMDDhhmmss.
_DATED = re.compile(r"(20\d\d)[-_.]([01]\d)[-_.]([0-3]\d)(?:[-_.t]?(\d{6}))?(?!\d)")
_STAMPED = re.compile(r"(20\d{6})[-_.t](\d{6})(?!\d)")
_SQL = (".sql", ".sql.txt")
_UP_WORDS = {"up", "do", "upgrade", "apply", "deploy", "forward"}
_UNDO_WORDS = {"down", "undo", "downgrade", "rollback", "revert", "reverse"}
# The scripts that can only be undo scripts: golang-migrate's, Flyway's and Diesel's.
_UNDO_SCRIPT = re.compile(rf".*\.down\.sql|u\d[\d._]*__.*|(?:{'|'.join(_UNDO_WORDS)})\.sql")
_DOTTED_UNDO_WORD = re.compile(r"\.(?:down|undo|rollback)\.")
# What the script is called when a migration has a folder of its own, as with Diesel and Prisma.
_FOLDER_SCRIPTS = {"migration.sql", *(f"{word}.sql" for word in _UP_WORDS)}
# The subfolders whose names say that their scripts are not to be run.
_SET_ASIDE = re.compile(
    r"_.*|(?:migrations?[\W_])?"
    rf"(?:{'|'.join(_UNDO_WORDS)}|verify|archived?|old|backup|bak|legacy|squashed|draft|seed"
    r"|fixture|test|example|doc)s?(?:[\W_]*(?:migrations?|scripts?|data|sql)|[\W_\d]*)"
)


@dataclass(frozen=True, order=True)
class Migration:
    """One migration. Its `source` is the SQL itself, or the path of a file that holds it."""

    version: int
    name: str
    source: str | Path

    def statements(self) -> Iterator[tuple[int, str]]:
        """Each statement that is not in an undo section, with its line number."""
        return split(self._script)

    @cached_property
    def is_blank(self) -> bool:
        return next(self.statements(), None) is None

    @cached_property
    def _script(self) -> str:
        """Only a pending migration is read, so nothing here can refuse one that is applied."""
        try:
            text = self.source
            script = text.read_text("utf-8-sig") if isinstance(text, Path) else text
        except UnicodeError as error:
            raise MigrationError(f"{self} is not UTF-8 ({error}). Save it as UTF-8.") from None
        except OSError as error:
            raise MigrationError(f"{self} cannot be read: {error.strerror}.") from None
        if "\0" in script:
            raise MigrationError(f"{self} holds a NUL character. Save it as UTF-8.")
        if script.strip() and _DOTTED_UNDO_WORD.search(self.name.lower()):
            raise MigrationError(
                f"{self} is named like an undo script, but the script that it undoes is not "
                "beside it. Rename it if it should run, and remove it if not."
            )
        return without_undo_sections(tidy(script), str(self))

    def __str__(self) -> str:
        return f"Migration {self.name!r}"


class Found(NamedTuple):
    """The migrations, sorted by version, and the scripts in subfolders that only look like some."""

    migrations: list[Migration]
    strays: list[Path]


def find(migrations: Migrations) -> Found:
    """The migrations in a folder or a list of scripts."""
    if isinstance(migrations, str | os.PathLike):
        return _in_folder(Path(migrations))
    if not isinstance(migrations, Sequence) or not all(isinstance(s, str) for s in migrations):
        raise TypeError("migrations must be the path of a folder, or a list of SQL scripts")
    return Found([Migration(n, f"script {n}", sql) for n, sql in enumerate(migrations, 1)], [])


def _in_folder(folder: Path) -> Found:
    scripts, subfolders = _list(folder)
    found = []
    for file in scripts:
        # A misnamed SQL file is an error, because skipping it would silently lose a migration.
        if (number := _number_in(file)) is None or not _name_of(file).endswith(".sql"):
            raise MigrationError(
                f"{file.name!r} is in the migrations folder, but is not named as one. "
                "Start its name with a number and end it with .sql, as in 001_users.sql."
            )
        found.append(Migration(number, file.name, file))
    others: list[Path] = []
    for subfolder in subfolders:
        number, inside = _number_in(subfolder), list(_scripts_under(subfolder))
        if number is not None and len(inside) == 1 and _is_script_of(subfolder, inside[0]):
            found.append(Migration(number, f"{subfolder.name}/{inside[0].name}", inside[0]))
        else:
            others += (file.relative_to(folder) for file in inside)
    found.sort()
    for one, other in pairwise(found):
        if one.version == other.version:
            raise MigrationError(
                f"The number {one.version} is used twice, by {one.name!r} and {other.name!r}. "
                "Renumber or remove one of them."
            )
    # One with the name of a migration is a copy of it, perhaps for another kind of database.
    names = {each.name for each in found}
    others = [path for path in others if path.name not in names]
    return Found(found, [path for path in others if not found or _looks_like_migration(path)])


def _is_script_of(subfolder: Path, file: Path) -> bool:
    return file.parent == subfolder and _name_of(file) in _FOLDER_SCRIPTS


def _looks_like_migration(path: Path) -> bool:
    is_numbered = any(_number_in(Path(part)) is not None for part in path.parts)
    return is_numbered or _name_of(path) in _FOLDER_SCRIPTS


def _scripts_under(folder: Path, visited: tuple[Path, ...] = ()) -> Iterator[Path]:
    is_readable = os.access(folder, os.R_OK | os.X_OK)
    if _number_in(folder) is None and (_SET_ASIDE.fullmatch(_name_of(folder)) or not is_readable):
        return
    if (real := folder.resolve()) not in visited:  # links can form a loop
        scripts, subfolders = _list(folder)
        yield from scripts
        for subfolder in subfolders:
            yield from _scripts_under(subfolder, (*visited, real))


def _list(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's SQL files, other than undo scripts, and its subfolders. Neither are hidden."""
    try:
        with os.scandir(folder) as entries:
            is_folder = {folder / e.name: e.is_dir() for e in entries if e.name[0] not in ".~"}
    except OSError as error:
        raise MigrationError(
            f"The migrations folder {str(folder.absolute())!r} cannot be read: {error.strerror}."
        ) from None
    files = [path for path in is_folder if not is_folder[path] and _name_of(path).endswith(_SQL)]
    undo_scripts = _undo_scripts(files)
    return (
        sorted((file for file in files if file not in undo_scripts), key=_name_of),
        sorted(path for path in is_folder if is_folder[path]),
    )


def _undo_scripts(files: list[Path]) -> set[Path]:
    """The files that undo another, and are not just migrations such as 7_drop_down.sql."""
    words = {file: tuple(re.findall(r"[^\W_]+", _name_of(file))) for file in files}
    up_names = {*words.values()}
    up_names |= {rest for name in words.values() for rest in _without_one(name, _UP_WORDS)}
    return {
        file
        for file, name in words.items()
        if _UNDO_SCRIPT.fullmatch(_name_of(file))
        or not up_names.isdisjoint(_without_one(name, _UNDO_WORDS))
    }


def _without_one(name: tuple[str, ...], words: set[str]) -> Iterator[tuple[str, ...]]:
    return (name[:i] + name[i + 1 :] for i, word in enumerate(name) if word in words)


def _name_of(path: Path) -> str:
    return path.name.lower().rstrip()


def _number_in(path: Path) -> int | None:
    """The version that a name starts with, or None."""
    name = _name_of(path)
    found = _DATED.match(name) or _STAMPED.match(name) or _NUMBERED.match(name)
    return int("".join(found.groups("000000"))) if found else None

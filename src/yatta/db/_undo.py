"""Leaves out the sections of a script that undo the rest of it.

Tools mark such a section with a comment. Running it by mistake drops tables, and skipping a part
by mistake loses a change, so a comment that could be read either way is refused.

    a tool's own marker   `-- +goose Down`       starts an undo section
    a heading             `-- Down`              starts one if the script opens with `-- Up`
    any other mention     `-- To undo, run:`     is a comment, unless what follows undoes the script
"""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from yatta.db._errors import MigrationError
from yatta.db._scripts import comments, statement_spans

# These match a comment in lower case, with single spaces, and without the decoration around it.
_TOOL = r"(?:migrate ?: ?|\+ ?(?:goose|migrate|micrate|mig) ?)"
_OPTIONS = r"(?: transaction ?: ?\w+| notransaction)?\W*"
_TOOL_UP = re.compile(rf"(?:{_TOOL}up|! ?ups){_OPTIONS}")
_TOOL_DOWN = re.compile(
    rf"(?P<word>{_TOOL}down|! ?downs|@ ?undo|create above\W*drop below)\b"
    rf"{_OPTIONS}(?P<description>.*)"
)
_UP = r"(?:ups?|upgrade|forwards?|apply|deploy|do)"
_DOWN = r"(?:downs?|downgrade|undo|roll[ -]?back|revert)"
_FILLER = r"(?:migrat(?:e|ions?)|goose|section|script|sql|begin|start|below|here|steps?|changes?)"
# A heading may have a tool's name before it, as in `+tool down` or `tool:down`, and a description
# after it, as in `Down: drop the table`.
_HEADING = (
    rf"(?:\+\w+ |\w+[:.](?! ))?\W*(?:{_FILLER}[\W_]+)*(?P<word>{{}})(?:[\W_]+(?:{_FILLER}|\d+))*"
    r"(?:\W*|(?P<description> ?[:(\u2013\u2014].*| -+ .*))"
)
_UP_HEADING = re.compile(_HEADING.format(_UP))
_DOWN_HEADING = re.compile(_HEADING.format(_DOWN))
_OPENING = re.compile(rf"(?<![a-z]){_UP}(?![a-z])")
_MENTION = re.compile(
    rf"(?<![a-z])(?:{_DOWN}|revers\w+|backwards?|teardown|roll\w* \w* ?back)(?![a-z])"
)
_LONGEST_MARKER = 200

_NAME = r"""(?:if\s+(?:not\s+)?exists\s+)?(?:main\.)?["'`\[]?(\w+)"""
_ALTER = r"alter\s+table\s+\S+\s+"
_CREATES = re.compile(
    rf"(?:create\s+(?:unique\s+|virtual\s+)?(?:table|index|view|trigger)|{_ALTER}add(?:\s+column)?"
    rf"|insert\s+(?:or\s+ignore\s+)?into)\s+{_NAME}",
    re.IGNORECASE,
)
_REMOVES = re.compile(
    rf"(?:drop\s+\w+|{_ALTER}drop(?:\s+column)?|delete\s+from)\s+{_NAME}", re.IGNORECASE
)
_INSERTS = re.compile(r"insert|create\s+table", re.IGNORECASE)
_NO_CHANGE = re.compile(r"(?:begin|commit|end|pragma|select)\b|;", re.IGNORECASE)


@dataclass(frozen=True)
class _Comment:
    text: str  # normalized
    start: int
    end: int
    starts_line: bool


def without_undo_sections(script: str, name: str) -> str:
    """The script with its undo sections blanked, so that lines keep their numbers."""
    statements = _Statements(script)
    openings: set[str] = set()  # the comments above the first statement that say "up"
    kept: list[str] = []
    in_undo_section, section_start = False, 0
    for comment in _comments_in(script):
        if in_undo_section:
            repeats_heading = comment.text in openings and _is_up_heading(comment.text)
            if comment.starts_line and (repeats_heading or _TOOL_UP.fullmatch(comment.text)):
                kept.append(";" + "\n" * script.count("\n", section_start, comment.start))
                in_undo_section, section_start = False, comment.start
        elif (is_marker := _starts_undo_section(comment, statements, openings)) is None:
            line = script.count("\n", 0, comment.start) + 1
            raise MigrationError(
                f"{name} was not run, because the comment at line {line} may start a section that "
                f"undoes it: {script[comment.start : comment.end][:80]!r}. If it does, put "
                "'-- migrate:down' on a line of its own there. If not, reword the comment."
            )
        elif is_marker:
            kept.append(script[section_start : comment.start])
            in_undo_section, section_start = True, comment.start
        elif _OPENING.search(comment.text) and statements.count_before(comment) == 0:
            openings.add(comment.text)
    return "".join(kept) + ("" if in_undo_section else script[section_start:])


def _starts_undo_section(
    comment: _Comment, statements: _Statements, openings: set[str]
) -> bool | None:
    """Whether a comment starts an undo section, or None if that is not clear."""
    marker = _TOOL_DOWN.fullmatch(comment.text)
    if marker and comment.starts_line and not marker["description"]:
        return True
    if not (marker or _MENTION.search(comment.text)):
        return False
    index = statements.skip_no_change(statements.count_before(comment))
    if index == len(statements.spans) or statements.surround(comment):
        return False
    is_paired = any(map(_is_up_heading, openings))
    heading = comment.starts_line and (marker or _DOWN_HEADING.fullmatch(comment.text))
    # A description may make it a note, as in `-- Rollback: restore last night's backup`.
    is_title = heading and (not heading["description"] or (is_paired and "down" in heading["word"]))
    if statements.only_add:
        return None if is_title and is_paired else False
    if (is_title and is_paired) or (heading and marker and statements.removes_earlier_work(index)):
        return True
    is_suspect = (
        marker
        # At the top, `-- Revert` is the title of a migration that reverts an earlier one.
        or (is_title and (index > statements.skip_no_change(0) or "down" in comment.text))
        or (heading and ";" not in comment.text and statements.removes_earlier_work(index))
        or (comment.starts_line and comment.text.replace("down", "up") in openings)
        or index == statements.undone_from
    )
    return None if is_suspect else False


def _is_up_heading(text: str) -> bool:
    heading = _UP_HEADING.fullmatch(text)
    is_title = heading and (not heading["description"] or heading["word"] == "up")
    return bool(is_title or _TOOL_UP.match(text))


def _comments_in(script: str) -> Iterator[_Comment]:
    previous_end = 0
    for comment in comments(script):
        before = script[previous_end : comment.start()]
        _, newline, indent = before.rpartition("\n")
        starts_line = bool(newline or previous_end == 0) and not _normalize(indent[-80:])
        text = _normalize(comment[0]).strip("-/*#=~_<> ")[:_LONGEST_MARKER]
        yield _Comment(text, *comment.span(), starts_line)
        previous_end = comment.end()


def _normalize(text: str) -> str:
    """Lower case, single spaces, and no invisible characters."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        text = "".join(c for c in text if unicodedata.category(c) != "Cf")
    return " ".join(text.casefold().split())


class _Statements:
    """What a script's statements do, judged by their first words, and only when asked."""

    def __init__(self, script: str) -> None:
        self._script = script

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        return list(statement_spans(self._script))

    def count_before(self, comment: _Comment) -> int:
        """How many statements end before a comment, which is also the index of the next."""
        return bisect_right(self.spans, comment.start, key=lambda span: span[1])

    def surround(self, comment: _Comment) -> bool:
        """Whether a comment is in the middle of a statement."""
        return self.spans[self.count_before(comment)][0] < comment.start

    def skip_no_change(self, index: int) -> int:
        """The index of the first statement from there on that is not BEGIN, PRAGMA or the like."""
        while index < len(self.spans) and self._is(_NO_CHANGE, self.spans[index]):
            index += 1
        return index

    @cached_property
    def only_add(self) -> bool:
        """Whether nothing is removed or changed, so that no part can be undoing another."""
        return self._first_change == len(self.spans)

    def removes_earlier_work(self, index: int) -> bool:
        """Whether a statement removes something that an earlier one made."""
        removed = _REMOVES.match(self._script, *self.spans[index])
        return removed is not None and self._made_at.get(removed[1].lower(), index) < index

    @cached_property
    def undone_from(self) -> int | None:
        """If the script adds things and then only takes them all away, where it starts to."""
        index = self._first_change
        adding, rest = self.spans[:index], self.spans[index:]
        if not rest or not self.removes_earlier_work(index):
            return None
        if not all(self._is(_REMOVES, span) or self._is(_NO_CHANGE, span) for span in rest):
            return None
        tables = self._names(_CREATES, [span for span in adding if self._is(_INSERTS, span)])
        return index if tables <= self._names(_REMOVES, rest) else None

    @cached_property
    def _first_change(self) -> int:
        """The index of the first statement that does more than add something."""
        adds = (self._is(_CREATES, span) or self._is(_NO_CHANGE, span) for span in self.spans)
        return next((index for index, it_adds in enumerate(adds) if not it_adds), len(self.spans))

    @cached_property
    def _made_at(self) -> dict[str, int]:
        spans = reversed(list(enumerate(self.spans)))
        return {name: index for index, span in spans for name in self._names(_CREATES, [span])}

    def _is(self, kind: re.Pattern[str], span: tuple[int, int]) -> bool:
        return kind.match(self._script, *span) is not None

    def _names(self, kind: re.Pattern[str], spans: list[tuple[int, int]]) -> set[str]:
        return {found[1].lower() for span in spans if (found := kind.match(self._script, *span))}

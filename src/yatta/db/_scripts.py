"""Splits a script into statements and comments, in time linear in its length."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator

# Matches a semicolon, or else quoted text or a comment, so that the semicolons inside those are
# skipped.
_TOKEN = re.compile(
    r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^]]*]?|--[^\n]*|/\*.*?(?:\*/|\Z)|;""", re.DOTALL
)
# This accepts more kinds of space than SQLite does, because pasted text has no-break spaces, and
# concatenated files have byte order marks.
_SPACE_AND_COMMENTS = re.compile(r"(?:[\s\ufeff]+|--[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_TOKEN_OR_ODDITY = re.compile(
    r"^[^\S\n]*(?P<hash_comment>#[^\n]*)|(?P<odd_space>[^\S \t\r\n]|[\ufeff\u200b])|"
    + _TOKEN.pattern,
    re.DOTALL | re.MULTILINE,
)


def split(script: str) -> Iterator[tuple[int, str]]:
    """Each statement, with the line on which it starts."""
    line, counted = 1, 0
    for start, end in statement_spans(script):
        line += script.count("\n", counted, start)
        counted = start
        yield line, script[start:end]


def statement_spans(script: str) -> Iterator[tuple[int, int]]:
    """Where each statement starts and ends, without the space and comments before it."""
    start = 0
    for end in _statement_ends(script):
        start = _skip_space_and_comments(script, start, end)
        if start < end:
            yield start, end
        start = end


def comments(script: str) -> Iterator[re.Match[str]]:
    """Each comment. Quoted text that looks like one is not included."""
    return (token for token in _TOKEN.finditer(script) if token[0].startswith(("--", "/*")))


def tidy(script: str) -> str:
    """Rewrite what SQLite would misread, outside quotes and comments.

    Play's evolutions have comments that start with `#`. Pasted text has no-break spaces, which
    SQLite takes as part of a name.
    """

    def rewrite(token: re.Match[str]) -> str:
        if token["hash_comment"]:
            return f"-- {token['hash_comment']}"
        return " " if token["odd_space"] else token[0]

    return _TOKEN_OR_ODDITY.sub(rewrite, script)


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

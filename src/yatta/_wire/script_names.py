"""Works out which of the functions and classes in `__main__` a worker can find by name."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from zipimport import zipimporter

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


def importable_names() -> frozenset[str] | None:
    """The names that a worker gets by importing the script. None means all that it defines."""
    main = vars(sys.modules["__main__"])
    if isinstance(main.get("__loader__"), zipimporter):
        return None
    file = main.get("__file__")
    if main.get("__name__") != "__main__" or not (file and os.path.isfile(file)):
        return frozenset()
    try:
        names, guard_defines_more = _read(file)
    except (OSError, SyntaxError, ValueError):  # it is compiled, or has been changed
        return None
    has_prompt = sys.flags.inspect or hasattr(sys, "ps1")
    return names if guard_defines_more or has_prompt else None


@lru_cache(maxsize=1)
def _read(file: str) -> tuple[frozenset[str], bool]:
    """The names that it binds outside its `__main__` guard, and whether that defines others."""
    imported: list[ast.stmt] = []
    guarded: list[ast.stmt] = []
    for statement in ast.parse(Path(file).read_bytes()).body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) in _GUARDS:
            guarded += statement.body
            imported += statement.orelse
        else:
            imported.append(statement)
    names = frozenset(
        node.name if isinstance(node, _DEFINITIONS) else node.id
        for node in _in_module_scope(imported)
        if isinstance(node, _DEFINITIONS)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )
    defined = {node.name for node in _in_module_scope(guarded) if isinstance(node, _DEFINITIONS)}
    return names, not defined <= names


def _in_module_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _DEFINITIONS):
            pending += ast.iter_child_nodes(node)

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


def script_file() -> str | None:
    """The file that `__main__` was run from, if a worker could import it."""
    main = vars(sys.modules["__main__"])
    file: str | None = main.get("__file__")
    if not file or is_notebook():
        return None
    return file if isinstance(main.get("__loader__"), zipimporter) or os.path.isfile(file) else None


def is_notebook() -> bool:
    """Whether `__main__` is a bare module that a kernel has made, to run cells in.

    It may have a `__file__`, as marimo's does, but to import that would not run the cells.
    Whatever runs a whole file as `__main__` sets or removes one of these three attributes, except
    for IPython's `%run`, which adds `__nonzero__`.
    """
    main = vars(sys.modules["__main__"])
    return (
        main.get("__name__") == "__main__"
        and "__nonzero__" not in main
        and all(main.get(name, "") is None for name in ("__loader__", "__spec__", "__package__"))
    )


def importable_names() -> frozenset[str] | None:
    """The names that a worker gets by importing the script. None means all that it defines."""
    main = vars(sys.modules["__main__"])
    if isinstance(main.get("__loader__"), zipimporter):
        return None
    if main.get("__name__") != "__main__" or not (file := script_file()):
        return frozenset()
    try:
        names, guard_defines_more = _read(file)
    except (OSError, SyntaxError, ValueError):  # it is compiled, or has been changed
        return None
    has_prompt = sys.flags.inspect or hasattr(sys, "ps1")
    return names if guard_defines_more or has_prompt else None


@lru_cache(maxsize=1)
def _read(file: str) -> tuple[frozenset[str], bool]:
    """The names that it binds only outside its `__main__` guard, and whether that defines any."""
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
    defined = set(filter(None, map(_name_defined_by, _in_module_scope(guarded))))
    return names - defined, bool(defined)


def _name_defined_by(node: ast.AST) -> str | None:
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.Assign([ast.Name(name)], ast.Call(args=[ast.Constant(text), *_])) if text == name:
            return name  # such as `Pair = namedtuple("Pair", ...)`
    return None


def _in_module_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _DEFINITIONS):
            pending += ast.iter_child_nodes(node)

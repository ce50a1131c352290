"""Imports follow the arrows in docs/internals/architecture.md."""

import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import yatta
from yatta.runtime import _control

PACKAGE = Path(yatta.__file__).parent
LEAVES = {
    "_checks",
    "_clock",
    "_django_tests",
    "_cores",
    "_errors",
    "_options",
    "_pages",
    "_platform",
    "_threads",
}
MAY_IMPORT = {
    "__init__": {
        "runtime",
        "asgi",
        "db",
        "joblib",
        "jobs",
        "prometheus",
        "ray",
        "testing",
        "_executor",
    },
    "_executor": {"runtime", "_wire", "_worker"},
    "joblib": {"_executor", "runtime", "_wire"},
    "testing": {"jobs", "runtime", "_executor", "_launch", "_wire", "_worker"},
    "django": {"_task_context", "_wire", "_worker", "jobs", "runtime"},
    "prometheus": {"_admin", "runtime"},
    "_admin": {"runtime"},
    "ray": {"_launch", "_wire"},
    "_task_context": {"_wire"},
    "__main__": {"_cli"},
    "_cli": {"_admin", "_wire", "_server", "jobs"},
    "_server": {"_admin", "asgi", "jobs", "runtime"},
    "asgi": {"jobs", "runtime"},
    "jobs": {"db", "runtime", "_task_context", "_wire"},
    "db": {"_task_context"},
    "runtime": {"_batched", "_core", "_task_context", "_launch", "_wire"},
    "_core": {"_wire"},  # for annotations alone
    "_launch": {"_wire"},
    "_batched": {"_wire"},
    "_worker": {"_batched", "_task_context", "_wire"},
    "_wire": set(),
    "_checks": set(),
    "_django_tests": {"_task_context"},
    "_cores": set(),
    "_errors": set(),
    "_options": set(),
    "_pages": set(),
    "_platform": set(),
    "_threads": set(),
}


# Inside `runtime`, besides each folder's own modules.
RUNTIME_MAY_IMPORT = {
    "_api": {"_lifecycle", "_submit"},
    "_blocking": {"_api", "_lifecycle", "_status", "_config", "_run", "_submit", "_observe"},
    "_run": {"_config", "_submit", "_observe"},
    "_submit": {"_config"},
    "_config": set(),
    "_observe": set(),
}
OF_THE_STANDARD_LIBRARY = {"_waiters"}  # a future's, and an event's


def nodes_of(file):
    return ast.walk(ast.parse(file.read_text()))


def imports_of(file):
    for node in nodes_of(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_the_arrows():
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports_of(file) if name.startswith("yatta.")}
        assert used <= {layer, *LEAVES, *MAY_IMPORT[layer]}, file


def test_no_imports_go_in_a_circle_even_for_annotations():
    paths = {
        file: file.relative_to(PACKAGE.parent).with_suffix("") for file in PACKAGE.rglob("*.py")
    }
    names = {file: ".".join(path.parts).removesuffix(".__init__") for file, path in paths.items()}
    modules = set(names.values())
    graph = {
        name: {each if each in modules else each.rpartition(".")[0] for each in imports_of(file)}
        - {name}
        for file, name in names.items()
    }
    assert modules <= set(TopologicalSorter(graph).static_order())  # it raises, naming a circle


def test_only_the_core_writes_its_records_once_a_task_is_accepted():
    records = {"task", "worker", "pool", "slot", "subsystem", "route", "queue"}
    for file in set((PACKAGE / "runtime").rglob("*.py")) - {PACKAGE / "runtime/_submit/intake.py"}:
        attributes = (node for node in nodes_of(file) if isinstance(node, ast.Attribute))
        owners = (node.value for node in attributes if isinstance(node.ctx, ast.Store))
        assert not records & {
            ast.unparse(each).rpartition(".")[2].lstrip("_") for each in owners
        }, file


@pytest.mark.parametrize("folder", RUNTIME_MAY_IMPORT)
def test_imports_inside_the_runtime_follow_the_way_of_a_call(folder):
    for file in (PACKAGE / "runtime" / folder).glob("*.py"):
        used = {n.split(".")[2] for n in imports_of(file) if n.startswith("yatta.runtime.")}
        assert used <= {folder, *RUNTIME_MAY_IMPORT[folder]}, file


def test_the_runtime_is_driven_only_through_its_public_names_and_its_control():
    allowed = {f"yatta.runtime.{name}" for name in (*yatta.__all__, "*", "__all__")}
    allowed |= {f"yatta.runtime._control.{name}" for name in _control.__all__}
    inside = set((PACKAGE / "runtime").rglob("*.py"))
    attributes = (node for file in inside for node in nodes_of(file))
    private = {node.attr for node in attributes if is_private(node) and is_on_self(node)}
    assert {"_lifecycle", "_status"} <= private
    for file in set(PACKAGE.rglob("*.py")) - inside:
        assert {n for n in imports_of(file) if n.startswith("yatta.runtime")} <= allowed, file
        reached = {n.attr for n in nodes_of(file) if is_private(n) and not is_on_self(n)}
        assert not reached & (private - OF_THE_STANDARD_LIBRARY), file


def is_private(node):
    return isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"


def is_on_self(attribute):
    return ast.unparse(attribute.value) in ("self", "super()")


ASKS_ABOUT_THE_PLATFORM = re.compile(
    r"""sys\.platform | os\.(name|uname|sched_getaffinity|pidfd_open|memfd_create)\b
    | ^platform(\.|$) | psutil\.(LINUX|MACOS|BSD|POSIX) | has_linux_extras | _YATTA_PORTABLE
    | (has|get)attr\((os|socket|select|signal|fcntl|mmap|resource|time|libc),
    | ^['"]/proc(/|['"]$)""",
    re.VERBOSE,
)


def test_only_one_file_asks_about_the_platform():
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "_platform.py"}:
        nodes = list(nodes_of(file))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        code = [node for node in nodes if isinstance(node, ast.Attribute | ast.Call)]
        code += {node for node in nodes if isinstance(node, ast.Constant)} - docstrings
        texts = [*imports_of(file), *map(ast.unparse, code)]
        assert not list(filter(ASKS_ABOUT_THE_PLATFORM.search, texts)), file


def test_no_two_classes_share_a_name():
    nodes = (node for file in PACKAGE.rglob("*.py") for node in nodes_of(file))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_core_has_no_any_and_imports_the_wire_for_annotations_alone():
    for file in (PACKAGE / "_core").glob("*.py"):
        assert "typing.Any" not in imports_of(file), file
        top_level = ast.parse(file.read_text()).body
        modules = [node.module for node in top_level if isinstance(node, ast.ImportFrom)]
        assert not [name for name in modules if name.startswith("yatta._wire")], file


def test_the_core_touches_no_socket_process_or_clock():
    for file in (PACKAGE / "_core").glob("*.py"):
        used = {name.split(".")[0] for name in imports_of(file)}
        assert not used & {"asyncio", "os", "socket", "subprocess", "threading", "time"}, file


@pytest.mark.parametrize("name", ["_rows", "_rules", "_limits", "_planner", "_schedules"])
def test_the_job_rules_touch_no_store_or_clock(name):
    used = set(imports_of(PACKAGE / "jobs" / f"{name}.py"))
    assert not {each.split(".")[0] for each in used} & {"asyncio", "os", "random", "time"}
    assert not [each for each in used if each.startswith(("yatta.jobs._stores", "yatta.runtime"))]


@pytest.mark.parametrize("module", ["yatta", "yatta._worker.fork_server"])
def test_importing_loads_no_server_cli_or_ray_code(module):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"uvicorn", "starlette", "click", "watchfiles", "ray", "sqlite3", "psutil"} & set(
        loaded
    )


def test_windows_gets_a_clear_error():
    code = "import ctypes, os, tempfile; os.name = 'nt'; import yatta"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert "Run it under WSL" in result.stderr

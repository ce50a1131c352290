"""Imports follow the arrows in docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import yatta

PACKAGE = Path(yatta.__file__).parent
LEAVES = {"_checks", "_cores", "_errors", "_platform"}
MAY_IMPORT = {
    "__init__": {"runtime", "asgi", "db", "prometheus", "ray", "testing", "_executor"},
    "_executor": {"runtime", "_core", "_wire", "_worker"},
    "testing": {"runtime", "_launch", "_wire", "_worker"},
    "prometheus": {"_admin", "runtime"},
    "_admin": {"runtime", "_core"},
    "ray": {"runtime", "_launch", "_wire"},
    "_task_context": {"_wire"},
    "__main__": {"_cli"},
    "_cli": {"_admin", "_server", "runtime"},
    "_server": {"_admin", "asgi", "runtime"},
    "asgi": {"runtime"},
    "db": set(),
    "runtime": {"_core", "_task_context", "_launch", "_wire"},
    "_core": set(),
    "_launch": {"_wire"},
    "_worker": {"_task_context", "_wire"},
    "_wire": set(),
    "_checks": set(),
    "_cores": set(),
    "_errors": set(),
    "_platform": set(),
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_the_arrows():
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports_of(file) if name.startswith("yatta.")}
        assert used <= {layer, *LEAVES, *MAY_IMPORT[layer]}, file


def test_the_core_touches_no_socket_process_or_clock():
    for file in (PACKAGE / "_core").glob("*.py"):
        used = {name.split(".")[0] for name in imports_of(file)}
        assert not used & {"asyncio", "os", "socket", "subprocess", "threading", "time"}, file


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

"""What the package depends on, and loads."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from yatta._server import uvicorn_check

ROOT = Path(__file__).parents[2]


def test_the_server_comes_with_the_plain_install_and_loads_only_when_used():
    parts = {"click", "httptools", "starlette", "uvicorn", "uvloop", "watchfiles"}
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert parts <= {each.partition(">")[0] for each in required}
    code = "import sys, yatta; yatta.asgi, yatta.db; print(*sys.modules)"
    observers = {"opentelemetry", "prometheus_client", "yatta._admin"}
    assert not (parts | observers) & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_uvicorn_has_no_upper_pin_and_the_versions_that_errors_name_are_tested():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"uvicorn>={uvicorn_check.OLDEST.removesuffix('.0')}" in required
    assert f"uvicorn=={uvicorn_check.NEWEST_TESTED}\n" in (ROOT / "constraints.txt").read_text()


def test_no_private_name_of_ray_is_used():
    names, ours, reached = set(), set(), set()
    for file in ROOT.glob("src/yatta/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Import():
                    names |= {alias.name for alias in node.names}
                case ast.ImportFrom():
                    names |= {f"{node.module}.{alias.name}" for alias in node.names}
                case ast.Attribute(value=owner, attr=name):
                    names.add(ast.unparse(node))
                    if file.parent.name == "ray":
                        (ours if ast.unparse(owner) == "self" else reached).add(name)
    # Ray's handles and contexts are reached through variables of any name.
    reached -= {"_make", "_replace"}  # public methods of every named tuple
    assert not [name for name in reached - ours if re.match(r"_(?!_)|__ray", name)]
    of_ray = {name for name in names if name.startswith("ray.")}
    assert "ray.init" in of_ray
    assert not [name for name in of_ray if re.search(r"\.(_|internal|experimental)", name)]

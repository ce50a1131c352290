"""The package installs and runs outside the checkout. No test here needs a package index."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from yatta._server import uvicorn_check

ROOT = Path(__file__).parents[2]
# Tasks report where their worker found Yatta, since the checkout is importable too.
PROGRAM = """
import asyncio, yatta

def in_cpu_pool():
    return yatta.__file__

async def in_io_pool():
    return yatta.__file__

async def main():
    async with yatta.create_runtime(cpu_workers=1, io_workers=1) as runtime:
        print(yatta.__file__, await runtime.run(in_cpu_pool), await runtime.run(in_io_pool))

if __name__ == "__main__":
    asyncio.run(main())
"""


def run(*command, cwd, **env):
    # A git hook exports GIT_DIR and the like, which would aim our commands at the real repository.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | env, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_and_call(requirement, folder):
    site = folder / "site"
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement, cwd=folder)
    (folder / "program.py").write_text(PROGRAM)
    output = run(sys.executable, "program.py", cwd=folder, PYTHONPATH=str(site))
    assert output.strip() == " ".join([str(site / "yatta" / "__init__.py")] * 3)


def test_the_wheel_is_typed_and_complete_and_runs(tmp_path):
    # With no flag, `build` makes the wheel from the sdist, so this checks both.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("yatta_runtime-*-py3-none-any.whl")

    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {str(file.relative_to(ROOT / "src")) for file in ROOT.glob("src/yatta/**/*.py")}
    templates = {
        str(file.relative_to(ROOT / "src")) for file in ROOT.glob("src/yatta/**/*.template")
    }
    assert "yatta/_cli/scaffold/.gitignore.template" in templates
    page = {str(file.relative_to(ROOT / "src")) for file in ROOT.glob("src/yatta/_admin/page/*")}
    assert "yatta/_admin/page/page.html" in page
    assert shipped == {"yatta/py.typed", *modules, *templates, *page}
    install_and_call(wheel, tmp_path)

    site = tmp_path / "site"
    run(site / "bin" / "yatta", "init", "shop", cwd=tmp_path, PYTHONPATH=str(site))
    assert sum(each.is_file() for each in (tmp_path / "shop").rglob("*")) == len(templates)


def test_the_server_comes_with_the_plain_install_and_loads_only_when_used():
    parts = {"click", "httptools", "starlette", "uvicorn", "uvloop", "watchfiles"}
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert parts <= {each.partition(">")[0] for each in required}
    code = "import sys, yatta; yatta.asgi, yatta.db; print(*sys.modules)"
    observers = {"opentelemetry", "prometheus_client", "yatta._admin"}
    assert not (parts | observers) & set(run(sys.executable, "-c", code, cwd=ROOT).split())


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


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_it_installs_from_a_git_url(tmp_path):
    # A repository of the working tree, so that this tests today's files and not the last commit.
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in (".gitignore", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, repository)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), ("commit", "--message", "Snapshot")):
        run("git", *author, *command, cwd=repository, GIT_CONFIG_GLOBAL=os.devnull)

    install_and_call(f"git+{repository.as_uri()}", tmp_path)

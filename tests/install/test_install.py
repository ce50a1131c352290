"""The package installs with one command, and runs outside the checkout. Run `make wheel` first."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[2]
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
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


def install_and_call(requirement, folder, **env):
    site, env = folder / "site", {"CFLAGS": "-O0", **env}  # which is quicker to compile
    command = "-m", "pip", "install", "--no-deps", "--target", site, requirement
    run(sys.executable, *command, cwd=folder, **env)
    (folder / "program.py").write_text(PROGRAM)
    output = run(sys.executable, "program.py", cwd=folder, PYTHONPATH=str(site))
    assert output.strip() == " ".join([str(site / "yatta" / "__init__.py")] * 3)


def only(*programs, folder):
    """A PATH with nothing else, and so no compiler."""
    (folder / "bin").mkdir()
    for name in programs:
        (folder / "bin" / name).symlink_to(shutil.which(name))
    return str(folder / "bin")


def newest(pattern):
    return max(ROOT.glob(f"dist/{pattern}"), key=os.path.getmtime)


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree, to test the files as they are and not the last commit."""
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src", ignore=shutil.ignore_patterns("*.so"))
    for name in (".gitignore", "README.md", "hatch_build.py", "pyproject.toml"):
        shutil.copy(ROOT / name, repository)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), ("commit", "--message", "Snapshot")):
        run("git", *author, *command, cwd=repository, GIT_CONFIG_GLOBAL=os.devnull)
    return repository


def test_from_a_git_url_with_no_compiler(clone, tmp_path):
    path = only("git", "uname", folder=tmp_path)
    install_and_call(f"git+{clone.as_uri()}", tmp_path, PATH=path, HOME=str(tmp_path))


def test_from_a_clone(clone, tmp_path):
    install_and_call(clone, tmp_path)
    assert not run("git", "status", "--short", cwd=clone)


def test_from_an_sdist_which_holds_nothing_generated(tmp_path):
    with tarfile.open(sdist := newest("*.tar.gz")) as archive:
        names = [name for name in archive.getnames() if "/src/" in name]
    assert not [name for name in names if name.endswith((".c", ".so"))]
    install_and_call(sdist, tmp_path)


def test_from_the_wheel_which_is_typed_and_complete(tmp_path):
    wheel = newest("*manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {n for n in archive.namelist() if ".dist-info/" not in n and not n.endswith("/")}
    files = {file.relative_to(ROOT / "src") for file in ROOT.glob("src/**/*") if file.is_file()}
    source = {str(file) for file in files if file.suffix not in (".pyc", ".so")}
    compiled = {str(file.with_suffix(SUFFIX)) for file in files if file.suffix == ".pxd"}
    assert {"yatta/py.typed", "yatta/_cli/scaffold/.gitignore.template"} <= source
    assert shipped == source | compiled
    install_and_call(wheel, tmp_path, PATH=only(folder=tmp_path))

    site = tmp_path / "site"
    run(site / "bin" / "yatta", "init", "shop", cwd=tmp_path, PYTHONPATH=str(site))
    written = sum(each.is_file() for each in (tmp_path / "shop").rglob("*"))
    assert written == sum(name.endswith(".template") for name in source)


def test_missing_headers_get_one_line_that_names_the_package(tmp_path):
    code = f"import hatch_build as b; b.HEADERS = b.Path({str(tmp_path)!r}); b.compile_all()"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode
    assert f"Install python{sysconfig.get_python_version()}-dev" in line

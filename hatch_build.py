"""Compiles each module that has a .pxd file, beside its source. Hatchling runs this as it builds.

Only what has changed is compiled again. CC and CFLAGS choose the compiler and add to its flags.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
SOURCE = ROOT / "src"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
HEADERS = Path(sysconfig.get_path("include"))

DIRECTIVES = (
    "language_level=3",
    "annotation_typing=False",  # annotations are for mypy, and C types are in the .pxd files
    "auto_pickle=False",
    "autotestdict=False",
    "nonecheck=True",  # an attribute of None raises, as in Python, and does not crash
)
C_FLAGS = ["-shared", "-fPIC", "-O2", "-g0", "-fwrapv", "-fno-strict-aliasing", "-DNDEBUG"]
if sys.platform == "darwin":
    C_FLAGS += ["-undefined", "dynamic_lookup"]


class CompileHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        return [] if installed_compiler() else ["ziglang"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data.update(pure_python=False, infer_tag=True)
        build_data["artifacts"] += [f"/{each.relative_to(ROOT)}" for each in compile_all()]


def compile_all() -> list[Path]:
    if not (HEADERS / "Python.h").exists():
        version = sysconfig.get_python_version()
        sys.exit(
            f"Yatta needs Python's headers, and {HEADERS} has no Python.h. Install "
            f"python{version}-dev (Debian, Ubuntu), python{version}-devel (Fedora, RHEL) "
            "or python3-dev (Alpine)."
        )
    compiler = installed_compiler() or [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
    command = [*compiler, *C_FLAGS, f"-I{HEADERS}", *shlex.split(os.environ.get("CFLAGS", ""))]
    modules = [each.with_suffix("") for each in sorted(SOURCE.rglob("*.pxd"))]
    stamps = {module: stamp_of(module, command) for module in modules}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(lambda each: compile_one(each, command, stamps[each]), modules))


def installed_compiler() -> list[str] | None:
    if "CC" in os.environ:
        return shlex.split(os.environ["CC"])
    return next(([name] for name in ("cc", "gcc", "clang") if shutil.which(name)), None)


def source_of(module: Path) -> Path:
    return pyx if (pyx := module.with_suffix(".pyx")).exists() else module.with_suffix(".py")


def stamp_of(module: Path, command: list[str]) -> str:
    """A digest of all that goes into a module. It is compiled into the module, as a string."""
    import Cython
    from Cython.Build.Dependencies import DependencyTree
    from Cython.Compiler.Main import CompilationOptions, Context, default_options

    options = CompilationOptions(default_options, include_path=[str(SOURCE)])
    files = DependencyTree(Context.from_options(options)).all_dependencies(str(source_of(module)))
    files |= set(SOURCE.rglob("*.h"))
    digest = hashlib.sha256(repr((Cython.__version__, DIRECTIVES, command)).encode())
    for contents in sorted(Path(each).read_bytes() for each in files):
        digest.update(contents)
    return f"yatta-build-{digest.hexdigest()}"


def compile_one(module: Path, command: list[str], stamp: str) -> Path:
    compiled = module.with_suffix(SUFFIX)
    if compiled.exists() and stamp.encode() in compiled.read_bytes():
        return compiled
    with tempfile.TemporaryDirectory() as folder:
        generated, output = Path(folder, f"{module.name}.c"), Path(folder, compiled.name)
        cython = [sys.executable, "-m", "cython", "-X", ",".join(DIRECTIVES), "-o", str(generated)]
        subprocess.run([*cython, source_of(module).relative_to(SOURCE)], cwd=SOURCE, check=True)
        with generated.open("a") as file:
            file.write(f'\nconst char yatta_build_stamp[] = "{stamp}";\n')
        subprocess.run([*command, f"-I{SOURCE}", generated, "-o", output], check=True)
        compiled.unlink(missing_ok=True)  # to write into it would crash any process that uses it
        shutil.move(output, compiled)
    return compiled

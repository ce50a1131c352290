"""The cells of a marimo notebook, which is stored as a Python file."""

import pytest

from recipes import page

pytest.importorskip("marimo")

NOTEBOOK = """
import marimo

app = marimo.App()

with app.setup:
    import dataclasses
    import pathlib
    import yatta

    runtime = yatta.create_runtime(cpu_workers=1, io_workers=0).blocking
    runtime.run(abs, 1)


@app.function
def double(n):
    return 2 * n


@app.cell
def _():
    @dataclasses.dataclass
    class Square:
        area: int

    models = {}

    def load():
        models["factor"] = 3

    def square(side):
        return Square(side * side)

    return Square, load, models, square


@app.cell
def _(Square, load, models, square):
    def _predict(n):
        return double(n) * models["factor"]

    _results = [runtime.run(square, 3) == Square(9), runtime.run(double, 2)]
    with yatta.Executor(1, initializer=load) as _pool:
        _results.append(_pool.submit(_predict, 5).result())
    pathlib.Path("results").write_text(str(_results))
    return


if __name__ == "__main__":
    app.run()
"""


@pytest.mark.parametrize(
    "command",
    ["notebook.py", "-m marimo export html notebook.py -o notebook.html"],
    ids=["as a script", "in the editor's kernel"],
)
def test_functions_and_classes_of_cells_cross(tmp_path, monkeypatch, command):
    for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MARIMO_SKIP_UPDATE_CHECK", "1")
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    page.run(tmp_path, *command.split())
    assert (tmp_path / "results").read_text() == "[True, 4, 30]"

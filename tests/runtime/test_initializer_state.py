"""A function that crosses by value sees what an executor's initializer has set."""

import subprocess
import sys
import threading

import pytest

import yatta
from support import scripts
from support.server import environment

CELLS = """
import numpy, yatta
model, cache, weights, rate, limits, calls = None, {}, numpy.zeros(3), 1, {"top": 1}, 0

def load():
    global model, calls
    model, calls = f"loaded {rate} {limits['top']}", 0
    fill()

def fill():
    cache["key"] = weights[0] = 7

def predict():
    global calls
    calls += 1
    return model, cache, int(weights[0]), rate, limits["top"], calls

with yatta.Executor(1, initializer=load) as pool:
    assert pool.submit(predict).result() == ("loaded 1 1", {"key": 7}, 7, 1, 1, 1)
    rate = limits["top"] = 2
    assert pool.submit(predict).result() == ("loaded 1 1", {"key": 7}, 7, 2, 2, 2)
    scaled = [eval(f"lambda: rate * {n}") for n in range(300)]
    assert [each.result() for each in map(pool.submit, scaled)] == list(range(0, 600, 2))
assert (model, cache, calls) == (None, {}, 0)
"""
SCRIPT = """
import yatta
model, cache, limits = None, {}, {"top": 1}

def load():
    global model
    model, cache["key"] = "loaded", limits["top"]

def predict():
    return model, cache

if __name__ == "__main__":
    def load_by_value():
        global model
        model, cache["key"] = "loaded", limits["top"]

    with yatta.Executor(1, initializer=%s) as pool:
        limits["top"] = 2
        for _ in range(2):
            seen = pool.submit(lambda: (model, cache, limits["top"])).result()
            assert seen == ("loaded", {"key": 1}, 2)
            assert pool.submit(predict).result() == ("loaded", {"key": 1})
"""


def test_a_notebook_keeps_the_globals_that_were_set_and_copies_the_rest():
    done = subprocess.run(
        [sys.executable],
        input=CELLS,
        env=environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("initializer", ["load", "load_by_value"])
def test_a_script_may_mix_functions_that_cross_by_name_and_by_value(tmp_path, initializer):
    done = scripts.run_script(tmp_path, SCRIPT % initializer)
    assert (done.returncode, done.stderr) == (0, "")


def test_enclosing_variables_and_class_attributes_are_kept():
    lock, loaded, rate = None, [], 1

    class State:
        model, version = None, 1

    def load():
        nonlocal lock
        lock, State.model = threading.Lock(), "loaded"
        loaded.append(rate)

    def look():
        return lock.locked(), loaded, rate, State.model, State.version

    with yatta.Executor(1, initializer=load) as pool:
        assert pool.submit(look).result() == (False, [1], 1, "loaded", 1)
        rate = State.version = 2
        assert pool.submit(look).result() == (False, [1], 2, "loaded", 2)


@pytest.mark.parametrize("first", [1, [1]])
def test_a_variable_that_the_initializer_could_have_set_but_did_not_follows_the_host(first):
    scope = {"__name__": "cells", "rate": first}
    exec("def load():\n global rate\n if rate is None: rate = 0\ndef look(): return rate", scope)
    enclosed = first

    def load():
        nonlocal enclosed
        scope_load()
        if enclosed is None:
            enclosed = 0

    scope_load, scope_look = scope["load"], scope["look"]
    with yatta.Executor(1, initializer=load) as pool:
        for each in (first, 2, first):
            scope["rate"] = enclosed = each
            assert pool.submit(lambda: (scope_look(), enclosed)).result() == (each, each)  # noqa: B023


IN_PLACE = """
import collections, dataclasses, numpy, yatta

@dataclasses.dataclass(slots=True)
class Box:
    item: int = 0

weights, recent, box = numpy.zeros(2), collections.deque(), Box()

def load():
    weights[0] = box.item = 7
    recent.append(7)

if __name__ == "__main__":
    with yatta.Executor(1, initializer=load) as pool:
        assert pool.submit(lambda: (weights[0], list(recent), box.item)).result() == (7, [7], 7)
"""


def test_a_lambda_sees_what_an_imported_initializer_changed_in_place(tmp_path):
    done = scripts.run_script(tmp_path, IN_PLACE)
    assert (done.returncode, done.stderr) == (0, "")

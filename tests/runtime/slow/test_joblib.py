"""The joblib backend, in scripts that have no `__main__` guard, as most that use joblib do."""

import textwrap

import pytest

from support import scripts

PROLOGUE = """
import os, time
import joblib, numpy, psutil, pytest, yatta
from joblib import Parallel, delayed

yatta.joblib.register()
joblib.parallel_config(backend="yatta")

def workers():
    return {each.pid for child in psutil.Process().children() for each in child.children()}

def pids(n_jobs=2, **options):
    return set(Parallel(n_jobs, **options)(delayed(os.getpid)() for _ in range(20)))
"""


@pytest.fixture
def run(tmp_path):
    def run(source):
        result = scripts.run_script(tmp_path, PROLOGUE + textwrap.dedent(source))
        assert (result.returncode, result.stderr) == (0, "")

    return run


def test_workers_are_reused_until_n_jobs_changes(run):
    run("""
        class Box:
            def __init__(self, number):
                self.number = number

        boxes = Parallel(2)(delayed(Box)(n) for n in range(3000))
        assert [(type(each), each.number) for each in boxes] == [(Box, n) for n in range(3000)]
        first = workers()
        assert len(first) == 2 and pids() <= first
        outer = Parallel(2, return_as="generator")(delayed(abs)(-n) for n in range(9))
        assert [n for n in outer if pids() <= first] == list(range(9))
        assert not pids(3) & first
        assert not psutil.wait_procs(map(psutil.Process, first & workers()), timeout=30)[1]
        assert pids(1) == {os.getpid()}
    """)


def test_an_error_a_crash_or_a_timeout_stops_the_rest_and_the_next_call_works(run):
    run("""
        class Refused(Exception):
            pass

        def refuse():
            raise Refused("no")

        with Parallel(2) as parallel:
            parallel(delayed(abs)(n) for n in range(4))
            first = workers()
            with pytest.raises(Refused):
                parallel([delayed(refuse)()])
            assert set(parallel(delayed(os.getpid)() for _ in range(9))) <= first
            with pytest.raises(yatta.WorkerCrashError):
                parallel([delayed(time.sleep)(600), delayed(os._exit)(1)])
            assert parallel(delayed(abs)(-n) for n in range(4)) == [0, 1, 2, 3]
        with pytest.raises(Exception) as caught:
            Parallel(2, timeout=0.2)(delayed(time.sleep)(600) for _ in range(9))
        assert caught.typename == "TimeoutError"
        with pytest.raises(yatta.PayloadError):
            Parallel(2)([delayed(id)(open(os.devnull))])
        assert len(pids()) <= 2
    """)


def test_nested_calls_and_limits_on_threads(run):
    run("""
        import threadpoolctl

        def blas_threads():
            return {each["num_threads"] for each in threadpoolctl.threadpool_info()}

        assert Parallel(2)([delayed(lambda: pids() == {os.getpid()})()]) == [True]
        assert Parallel(2)([delayed(lambda: os.getpid() in pids(backend="yatta"))()]) == [False]
        for limit in range(1, min(joblib.cpu_count(), 2) + 1):
            with joblib.parallel_config(backend="yatta", inner_max_num_threads=limit):
                assert Parallel(2)([delayed(blas_threads)()]) == [{limit}]

        def prepare(array):
            os.environ["TOTAL"] = f"{array.sum()} {blas_threads()}"

        with joblib.parallel_config(backend="yatta", inner_max_num_threads=1):
            parallel = Parallel(2, initializer=prepare, initargs=[numpy.ones(3)])
            assert parallel([delayed(os.getenv)("TOTAL")]) == ["3.0 {1}"]
    """)


def test_arrays_cross_as_on_loky(run):
    run("""
        large, small = numpy.ones(10**6), numpy.ones(10)
        look = delayed(lambda array: (array.flags.writeable, array[0]))
        with Parallel(2) as parallel:
            assert parallel(map(look, [large, small, large])) == [(False, 1), (True, 1), (False, 1)]
            large[0] = 2
            assert parallel([look(large)]) == [(False, 2)]
        assert Parallel(2, max_nbytes=None)([look(large)]) == [(True, 2)]
        output = numpy.memmap("output", dtype=int, shape=5, mode="w+")
        Parallel(2)(delayed(numpy.put)(output, n, n) for n in range(4))
        assert list(output) == [0, 1, 2, 3, 0]
    """)


def test_a_grid_search_agrees_with_one_process(run):
    run("""
        from sklearn.datasets import make_classification
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import GridSearchCV

        class Mine(LogisticRegression):
            pass

        data = make_classification(8_000, random_state=0)

        def scores(n_jobs):
            search = GridSearchCV(Mine(), {"C": [1e-4, 1]}, n_jobs=n_jobs, error_score="raise")
            return search.fit(*data).cv_results_["mean_test_score"]

        assert scores(2) == pytest.approx(scores(1)) and len(workers()) == 2
    """)


def test_a_failed_initializer_is_tried_again(run):
    run("""
        def load():
            open("model").close()

        with joblib.parallel_config(backend="yatta", initializer=load):
            with pytest.raises(RuntimeError, match="model"):
                pids()
            open("model", "w").close()
            assert pids()
    """)


def test_arguments_and_results_may_hold_what_cloudpickle_takes(run):
    run("""
        import math, types

        values = {"a": 1}.keys(), types.MappingProxyType({"a": 1}), math
        assert Parallel(2)(delayed(len)(each) for each in values[:2]) == [1, 1]
        assert Parallel(2)(delayed(max)([each]) for each in values) == list(values)
    """)


def test_a_module_that_is_registered_by_value_is_copied(run):
    run("""
        import cloudpickle, sys, types

        plugin = sys.modules["plugin"] = types.ModuleType("plugin")
        exec("def double(n): return 2 * n\\nclass Box: pass", vars(plugin))
        cloudpickle.register_pickle_by_value(plugin)
        calls = [delayed(plugin.double)(4), delayed(lambda: plugin.double(5))()]
        eight, ten, box = Parallel(2)([*calls, delayed(plugin.Box)()])
        assert (eight, ten, type(box)) == (8, 10, plugin.Box)
    """)


def test_tasks_see_what_the_initializer_loaded(run):
    run("""
        model = None

        def load(name):
            global model
            model = name

        with joblib.parallel_config(backend="yatta", initializer=load, initargs=["loaded"]):
            assert Parallel(2)(delayed(lambda: model)() for _ in range(3)) == ["loaded"] * 3
    """)

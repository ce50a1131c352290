"""The tqdm and scikit-learn recipes."""

from recipes import page


def test_tqdm_counts_a_map_to_its_end(tmp_path):
    page.save(tmp_path, "Flask", "tqdm")
    result = page.run(tmp_path, "progress.py")
    assert result.stdout == "196\n"  # the primes below 1 199
    bars = result.stderr.strip().splitlines()
    assert "0/200" in bars[0]
    assert "200/200" in bars[-1]


# Runs the recipe, then the same search in this process alone, and then asks where fits run.
COMPARE = """
import os, runpy
import joblib, psutil
from sklearn.base import clone
from sklearn.datasets import load_iris
import yatta

found = runpy.run_path("search.py", run_name="__main__")["search"]
data = load_iris(return_X_y=True)
alone = clone(found).set_params(n_jobs=1).fit(*data)
assert list(found.cv_results_["mean_test_score"]) == list(alone.cv_results_["mean_test_score"])
print(alone.best_params_)

def worker_pid(*_):
    yatta.current_task()  # it raises outside Yatta's workers
    return os.getpid()

warm = {each.pid for each in psutil.Process().children(recursive=True)}
with joblib.parallel_config(backend="yatta"):
    again = clone(found).set_params(scoring=worker_pid, error_score="raise").fit(*data)
assert set(again.cv_results_["split0_test_score"]) <= warm
"""


def test_a_grid_search_runs_on_warm_workers_and_finds_the_same(tmp_path):
    page.save(tmp_path, "scikit-learn")
    result = page.run(tmp_path, "-c", COMPARE)
    in_workers, alone = result.stdout.splitlines()
    assert (in_workers, result.stderr) == (alone, "")

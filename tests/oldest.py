"""Prints a pin for the lowest version that pyproject.toml allows of each package that Yatta uses.

With names as arguments, it prints only those packages' pins.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

EXTRAS = ("joblib", "otel", "postgres")  # Ray's lowest version is the one in constraints.txt


def pins():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    optional = [each for extra in EXTRAS for each in project["optional-dependencies"][extra]]
    for wanted in map(Requirement, [*project["dependencies"], *optional]):
        if wanted.marker is None or wanted.marker.evaluate():
            [lowest] = [each.version for each in wanted.specifier if each.operator == ">="]
            extras = f"[{','.join(wanted.extras)}]" if wanted.extras else ""
            yield wanted.name, f"{wanted.name}{extras}=={lowest}"


if __name__ == "__main__":
    for name, pin in pins():
        if name in sys.argv[1:] or not sys.argv[1:]:
            print(pin)

"""A linear model of made-up data. It is fitted once in each worker, by `load`."""

import logging

import numpy
from numpy.typing import NDArray

log = logging.getLogger(__name__)

weights: NDArray[numpy.float64]


def load() -> None:
    global weights
    features = numpy.random.default_rng(0).normal(size=(10_000, 3))
    weights = numpy.linalg.lstsq(features, features @ [1.0, 2.0, 3.0])[0].astype(numpy.float64)
    log.info("The model is loaded.")


def score(rows: NDArray[numpy.float64]) -> NDArray[numpy.float64]:
    return rows @ weights

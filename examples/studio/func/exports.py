import itertools
import logging
import math
from collections.abc import Iterator

log = logging.getLogger(__name__)


def primes_csv(count: int) -> Iterator[str]:
    primes = (n for n in itertools.count(2) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    rank = 0
    try:
        yield "rank,prime\r\n"
        for rank, prime in zip(range(1, count + 1), primes, strict=False):
            yield f"{rank},{prime}\r\n"
    finally:
        log.info("The export ended after %d rows.", rank)

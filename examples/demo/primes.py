"""Work that takes long enough to be caught in the middle."""

from math import isqrt


def count(start: int, stop: int) -> int:
    return sum(map(_is_prime, range(start, stop)))


def _is_prime(number: int) -> bool:
    if number % 2 == 0:
        return number == 2
    return number > 1 and all(number % each for each in range(3, isqrt(number) + 1, 2))

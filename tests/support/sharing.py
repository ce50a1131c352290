"""Handlers that read `Shared` values, and say what their process holds."""

import os

from yatta._wire import segments

kept = []
loads = []


class CountsLoads:
    def __reduce__(self):
        return _count_load, ()


def _count_load():
    loads.append(os.getpid())
    return "loaded"


def value_of(shared):
    return shared.value


def total(shared, *_):
    return float(shared.value.sum())


def value_and_loads(shared):
    return shared.value, len(loads)


def totals(shared, count):
    for _ in range(count):
        yield total(shared)


def keep(shared):
    kept.append(shared)
    return total(shared)


def total_of_kept():
    return total(kept[0])


def write_to(shared, key):
    shared.value[key][...] = shared.value[key]


def holdings():
    """How many segments this process has, and how many mappings of their files."""
    mappings = 0
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            mappings = sum("memfd:yatta-share" in line for line in maps)
    return sum(bool(each.size_bytes) for ref in segments.live.values() if (each := ref())), mappings

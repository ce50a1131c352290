"""Words for numbers, and escapes that make users' text safe for a terminal or a log."""

from collections.abc import Mapping

_UNITS_MS = {"d": 86_400_000, "h": 3_600_000, "min": 60_000, "s": 1000}


def printable(text: str) -> str:
    """Escape line breaks, terminal control codes and every other unprintable character."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def quoted(text: str) -> list[str]:
    """Indent each line of `text` behind a bar, so that none can pass for Yatta's own output."""
    return [f"    | {printable(line)}" for line in text.rstrip("\n").split("\n")]


def duration(ms: float) -> str:
    unit, size_ms = next((each for each in _UNITS_MS.items() if ms >= each[1]), ("ms", 1))
    amount = ms / size_ms
    return f"{round(amount, 2 if amount < 1 else 1 if amount < 10 else 0):g} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(counts: Mapping[str, int], most: int = 5) -> str:
    """Names with their counts, the commonest first: `KeyError (12), OSError (1)`."""
    ranked = sorted(counts.items(), key=lambda each: -each[1])
    names = ", ".join(f"{name} ({count:,})" for name, count in ranked[:most])
    return names if len(ranked) <= most else f"{names} and {len(ranked) - most} more"

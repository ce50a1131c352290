"""Makes users' text safe for a terminal or a log."""


def printable(text: str) -> str:
    """Spell out line breaks, terminal escapes and whatever else is not seen as itself."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def quoted(text: str) -> list[str]:
    """Its lines, each behind a bar, so that none can pass for one of ours."""
    return [f"    | {printable(line)}" for line in text.rstrip("\n").split("\n")]

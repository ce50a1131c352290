"""Makes users' text safe for a terminal or a log."""


def printable(text: str) -> str:
    """Escape line breaks, terminal control codes and every other unprintable character."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def quoted(text: str) -> list[str]:
    """Indent each line of `text` behind a bar, so that none can pass for Yatta's own output."""
    return [f"    | {printable(line)}" for line in text.rstrip("\n").split("\n")]

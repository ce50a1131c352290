import re


def find_all(pattern: str, text: str) -> list[str]:
    """A pattern from a stranger can backtrack for years."""
    try:
        return [match[0] for match in re.finditer(pattern, text)]
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"That is not a regular expression: {error}.") from None

"""Watches the imports of a worker."""


def install() -> None:
    pass

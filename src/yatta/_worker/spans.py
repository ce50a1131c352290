"""Makes a task's span the parent of those that its handler starts."""

from opentelemetry import context, propagate


def join(headers: dict[str, str]) -> None:
    context.attach(propagate.extract(headers))  # never detached: the task's context ends with it

"""Makes a task's span the parent of those that its handler starts."""

from opentelemetry import context, propagate


def join(headers: dict[str, str]) -> None:
    """Make the span in these W3C headers the current one."""
    # It is never detached, because the task's `contextvars` context ends with the task.
    context.attach(propagate.extract(headers))

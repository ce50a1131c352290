"""Yatta in a Django project. Importing this package does nothing, and does not import Django.

`setup` is the module to name in `preload`. It calls `_startup`, which sets Django up for workers,
and installs `_connections`, which treats each task as Django treats a request.

For `django.tasks`, which needs Django 6:
    _backend.py       `Backend`, which stores each task as a job
    _transactions.py  ties that job to the caller's transaction
    _checks.py        what `manage.py check` reports
    _test_runner.py   says when the project's queue is a scratch one
    tasks.py          the entrypoint of the subsystems that run them; _handlers.py runs one
    _declared.py      finds the tasks that the project has declared
    _results.py       turns a job into a `TaskResult`
"""

import typing as _typing

if _typing.TYPE_CHECKING:
    from yatta.django._backend import Backend as Backend
else:

    def __getattr__(name):
        if name != "Backend":
            raise AttributeError(f"module 'yatta.django' has no attribute {name!r}")
        import django

        if django.VERSION < (6,):
            raise ImportError(
                f"yatta.django.Backend needs Django 6 or later, and this is {django.__version__}."
            )
        from yatta.django._backend import Backend

        return Backend

"""Finds the tasks that a project has declared, in the same way in every process."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module

from django.apps import apps
from django.tasks import Task
from django.utils.module_loading import module_has_submodule


def find_tasks(more_modules: Iterable[str]) -> dict[str, Task]:
    """By `module_path`: those in each installed app's `tasks` module, and in `more_modules`."""
    of_apps = [
        f"{app.name}.tasks"
        for app in apps.get_app_configs()
        if module_has_submodule(app.module, "tasks")
    ]
    found: dict[str, Task] = {}
    for name in (*of_apps, *more_modules):
        for value in list(vars(import_module(name)).values()):
            if issubclass(type(value), Task):  # `isinstance` would evaluate a lazy object
                found.setdefault(value.module_path, value)
    return found

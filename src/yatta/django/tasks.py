"""Runs a project's `django.tasks`: `define_subsystem("default", "yatta.django.tasks")`.

Each task is a handler, named by its `module_path`. So a host claims only the tasks that its own
code declares, and a job's row is never more than a key into this module.
"""

from yatta.django._handlers import handlers_of_project as _handlers_of_project

_handlers = _handlers_of_project()
globals().update(_handlers)
__all__ = list(_handlers)

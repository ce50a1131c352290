"""The project's tables and its jobs share the database that DATABASE names."""

import os

DATABASE = os.environ["DATABASE"]
if DATABASE.startswith("postgresql://"):
    from psycopg.conninfo import conninfo_to_dict

    parts = conninfo_to_dict(DATABASE)
    default = {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"], "OPTIONS": parts}
else:
    default = {"ENGINE": "django.db.backends.sqlite3", "NAME": DATABASE}

DATABASES = {"default": default}
INSTALLED_APPS = ["shop"]
TIME_ZONE = "Asia/Tokyo"

OPTIONS = {"jobs": "shop.jobs.jobs", "modules": ["shop.more"], "max_attempts": 2, "backoff_ms": 0}
YATTA = {"BACKEND": "yatta.django.Backend", "QUEUES": ["default", "io"]}
TASKS = {
    "default": YATTA | {"OPTIONS": OPTIONS},
    "atomic": YATTA | {"OPTIONS": OPTIONS | {"database": "default"}},
    "hurried": YATTA | {"OPTIONS": OPTIONS | {"timeout_ms": 1_000, "max_attempts": 1}},
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}

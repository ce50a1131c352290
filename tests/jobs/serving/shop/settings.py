"""The project's tables are in DATABASE. So are its jobs, unless QUEUE names another place."""

import os

DATABASE = os.environ["DATABASE"]
QUEUE = os.environ.get("QUEUE", DATABASE)
if DATABASE.startswith("postgresql://"):
    from psycopg.conninfo import conninfo_to_dict

    parts = conninfo_to_dict(DATABASE)
    name = parts.pop("dbname")
    default = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "OPTIONS": parts}
else:
    default = {"ENGINE": "django.db.backends.sqlite3", "NAME": DATABASE}
    default["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}

DATABASES = {"default": default}
INSTALLED_APPS = ["shop"]
TIME_ZONE = "Asia/Tokyo"

OPTIONS = {"jobs": "shop.jobs.jobs", "modules": ["shop.more"], "max_attempts": 2, "backoff_ms": 0}
YATTA = {"BACKEND": "yatta.django.Backend", "QUEUES": ["default", "io"]}
TASKS = {
    "default": YATTA | {"OPTIONS": OPTIONS},
    "atomic": YATTA | {"OPTIONS": OPTIONS | {"database": "default"}},
    "hurried": YATTA | {"OPTIONS": OPTIONS | {"timeout_ms": 1_000, "max_attempts": 1}},
    "audited": {"BACKEND": "shop.backends.Audited", "OPTIONS": OPTIONS},
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}

"""A Django project as `startproject` makes it, with the page's files and a few orders."""

import shutil

import pytest

from recipes import page

ADDITIONS = {
    "settings.py": """
INSTALLED_APPS, MIDDLEWARE = ["shop"], ["django.middleware.common.CommonMiddleware"]
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"]},
    "loggers": {
        "shop": {"level": "INFO"},
        "audit": {"handlers": ["console"], "level": "INFO", "propagate": False},
    },
}
""",
    "models.py": """
from django.db import models

class Order(models.Model):
    customer = models.TextField()
    cents = models.IntegerField()
""",
    "urls.py": """
import os
from django.http import JsonResponse
from django.urls import path
from shop import views

def spent_here(request, customer):
    views.spent(request, customer)
    return JsonResponse({"pid": os.getpid()})

urlpatterns = [path("spent/<customer>", views.spent), path("spent-here/<customer>", spent_here)]
""",
}
FILL = """
from django.core.management import call_command
from shop.models import Order
call_command("migrate", run_syncdb=True)
for customer, cents in ("ada", 300), ("ada", 45), ("bob", 7):
    Order.objects.create(customer=customer, cents=cents)
"""


@pytest.fixture(scope="session")
def pristine_project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("django")
    page.run(folder, "-m", "django", "startproject", "shop", ".")
    (folder / "shop" / "urls.py").unlink()
    for name, text in ADDITIONS.items():
        with (folder / "shop" / name).open("a") as file:
            file.write(text)
    page.save(folder, "Django")
    page.run(folder, "manage.py", "shell", "-c", FILL)
    return folder


@pytest.fixture
def project(pristine_project, tmp_path):
    return shutil.copytree(pristine_project, tmp_path / "project")

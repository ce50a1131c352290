"""Under a project's own tests, no handler reaches its real database."""

import pytest

from recipes import page

TESTS = """
import yatta
from django.test import TransactionTestCase
from recipes import django_handlers as handlers
from shop.models import Order

OPTIONS = {"cpu_workers": 1, "preload": ["yatta.django.setup"]}
early = yatta.create_runtime(**OPTIONS)
early.blocking.start()  # before there is a test database

class Early(TransactionTestCase):
    def test_refused_unless_inline(self):
        Order.objects.create(customer="eve", cents=1)
        with self.assertRaisesRegex(yatta.YattaError, "testing.inline"):
            early.blocking.run(handlers.count)
        with yatta.testing.inline(early), early.blocking:
            self.assertEqual(early.blocking.run(handlers.count), 1)

class Late(TransactionTestCase):
    def test_every_kind_of_task_is_refused(self):
        io = yatta.define_subsystem("io", "recipes.django_handlers", workload="io")
        runtime = yatta.create_runtime(subsystems=[io], io_workers=1, **OPTIONS)
        with runtime.blocking as calls:
            for name in "count", "count_async":
                for handler in getattr(handlers, name), yatta.ref("io", name):
                    with self.assertRaisesRegex(yatta.YattaError, "testing.inline"):
                        calls.run(handler)
                    with self.assertRaisesRegex(yatta.YattaError, "testing.inline"):
                        with calls.map(handler, range(4), chunksize=4) as counts:
                            list(counts)
            for name in "rows", "rows_async":
                with self.assertRaisesRegex(yatta.YattaError, "testing.inline"):
                    with calls.stream(yatta.ref("io", name)) as rows:
                        list(rows)

    def test_a_setup_hook_cannot_connect(self):
        shop = yatta.define_subsystem("shop", "recipes.django_handlers", setup="count")
        with self.assertRaisesRegex(yatta.MountError, "testing.inline"):
            yatta.create_runtime(subsystems=[shop], **OPTIONS).blocking.start()
"""
CALL = """
from shop.reports import total_spent
from shop.runtime import runtime
try:
    print(runtime.blocking.run(total_spent, "ada"))
except Exception as error:
    print(error)
"""


@pytest.mark.parametrize("options", [[], ["--parallel", "2"]], ids=["serial", "parallel"])
def test_djangos_runner(project, options):
    (project / "shop" / "tests.py").write_text(TESTS)
    result = page.run(project, "manage.py", "test", *options)
    assert "Ran 3 tests" in result.stderr
    assert "never awaited" not in result.stderr


def test_pytest_django_is_told_from_a_program_that_a_test_starts(project):
    (project / "pytest_django.py").touch()
    assert page.run(project, "manage.py", "shell", "-c", CALL).stdout.endswith("345\n")
    as_pytest_does = "import os; os.environ['PYTEST_CURRENT_TEST'] = 'test_it (call)'"
    result = page.run(project, "manage.py", "shell", "-c", as_pytest_does + CALL)
    assert "testing.inline" in result.stdout


def test_a_model_sent_to_a_worker_without_django_gets_advice(project):
    code = """
import pytest, yatta
from shop.models import Order
with yatta.create_runtime(cpu_workers=1).blocking as calls:
    print(pytest.raises(yatta.PayloadError, calls.run, repr, Order()).value)
"""
    assert "yatta.django.setup" in page.run(project, "manage.py", "shell", "-c", code).stdout

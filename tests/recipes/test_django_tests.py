"""Under a project's own tests, no handler reaches its real database."""

import pytest

from recipes import page

TESTS = """
import django, yatta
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

    def test_a_worker_that_sets_django_up_by_itself_cannot_connect(self):
        with yatta.Executor(1, initializer=django.setup) as pool:
            self.assertEqual(pool.submit(abs, -1).result(), 1)
            for _ in range(2):
                with self.assertRaisesRegex(yatta.YattaError, "testing.inline"):
                    pool.submit(handlers.count).result()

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
    assert "Ran 4 tests" in result.stderr
    assert "never awaited" not in result.stderr


def test_pytest_django_is_told_from_a_program_whose_argument_is_test(project):
    as_test = "import sys; sys.argv[1:] = ['test']"
    assert page.run(project, "manage.py", "shell", "-c", as_test + CALL).stdout.endswith("345\n")
    as_pytest_django = "import sys; sys.modules['pytest_django.plugin'] = sys"
    result = page.run(project, "manage.py", "shell", "-c", as_pytest_django + CALL)
    assert "testing.inline" in result.stdout


def test_a_model_sent_to_a_worker_without_django_gets_advice(project):
    code = """
import pytest, yatta
from shop.models import Order
with yatta.create_runtime(cpu_workers=1).blocking as calls:
    print(pytest.raises(yatta.PayloadError, calls.run, repr, Order()).value)
"""
    assert "yatta.django.setup" in page.run(project, "manage.py", "shell", "-c", code).stdout

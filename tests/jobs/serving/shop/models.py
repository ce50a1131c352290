import django.tasks  # noqa: F401  (Django checks its backends only once this is imported)
from django.db import models


class Order(models.Model):
    customer = models.TextField()
    cents = models.IntegerField(default=0)


class Size(models.TextChoices):
    LARGE = "large"


class OutOfStock(Exception):
    pass

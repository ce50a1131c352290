"""A Django project, which slow/test_serving_django.py copies and runs."""

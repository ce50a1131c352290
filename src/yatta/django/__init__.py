"""Yatta in a Django project. Importing this package does nothing, and does not import Django.

`setup` is the module to name in `preload`. It calls `_startup`, which sets Django up for workers,
and installs `_connections`, which treats each task as Django treats a request.
"""

"""A module to preload, which holds 150 MB."""

TABLE = b"x" * 150 * 2**20

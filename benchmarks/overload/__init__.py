"""Offers pools more than they can do. Arrivals never wait for results, as on a real service."""

"""Rewrites a URL, as SQLAlchemy or a hosting provider writes it, for libpq."""

from __future__ import annotations

import re
from collections.abc import Container
from urllib.parse import unquote

# These tune a client's own pool or cache, or say that there is a pooler. Yatta needs none of that.
_HARMLESS = {
    "async_fallback", "connection_limit", "pgbouncer", "pool", "pool_timeout", "prepare_threshold",
    "prepared_statement_cache_size", "statement_cache_size", "supa",
}  # fmt: skip
_RENAMED = {"ssl": "sslmode", "timeout": "connect_timeout"}
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_SCHEMAS = "schema", "currentSchema", "search_path"


def for_libpq(url: str, keywords: Container[str]) -> str:
    """`keywords` are the parameters that libpq knows. No error quotes a value."""
    base, _, query = re.sub(r"^\w+(\+\w+)?:", "postgresql:", url).partition("?")
    kept: dict[str, list[str]] = {}
    for part in filter(None, query.split("&")):
        name, has_value, value = part.partition("=")
        if name in _SCHEMAS:
            name, value = "options", f"-csearch_path%3D{value}"
        elif name == "ssl":
            value = _SSL_MODES.get(value.lower(), value)
        if (name := _RENAMED.get(name, name)) in keywords and has_value:
            kept.setdefault(name, []).append(value)
        elif name not in _HARMLESS:
            # After a password with a stray &, it may be the rest of that.
            is_safe = has_value and name.isidentifier() and "password" not in kept
            which = f"the parameter {name!r}, which" if is_safe else "a parameter that"
            raise ValueError(
                f"The database's URL is not valid. It has {which} Yatta cannot honour. Use libpq's "
                "names, such as sslmode, and write each & in a password as %26."
            )
    hosts = [re.fullmatch(r"([^:/]+):(\d+)", unquote(each)) for each in kept.get("host", ())]
    if hosts and all(hosts):  # SQLAlchemy's way to name several servers
        kept["host"], kept["port"] = ([",".join(h[n] for h in hosts if h)] for n in (1, 2))
    if "options" in kept:
        kept["options"] = ["%20".join(kept["options"])]
    return f"{base}?{'&'.join(f'{name}={values[-1]}' for name, values in kept.items())}"

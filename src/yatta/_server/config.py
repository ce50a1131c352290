"""The options and timeouts that the supervisor and its members share."""

from __future__ import annotations

from dataclasses import dataclass

# The least time that the app's own shutdown gets, even if the drain has used up its timeout.
APP_SHUTDOWN_S = 1.0
# The time allowed after that for the runtime to end its workers.
RUNTIME_SHUTDOWN_S = 5.0
# A member's event loop that takes longer than this to run a callback is reported as blocked.
LOOP_PING_TIMEOUT_S = 0.5
# A member that takes longer than this to send a report is shown by its last one, marked stale.
REPORT_TIMEOUT_S = 1.0

# Carries the options to a member. Its command line would show a key's password to every user.
CONFIG_VARIABLE = "_YATTA_SERVE_CONFIG"


@dataclass(frozen=True)
class ServeConfig:
    """The options of `yatta serve`. Each member gets a copy, as JSON in its environment."""

    app: str
    host: str
    port: int
    processes: int
    reload: bool
    drain_timeout_ms: int
    pre_stop_ms: int
    admin_host: str
    admin_port: int | None
    log_format: str
    access_log: bool
    max_header_bytes: int
    max_body_bytes: int | None
    header_timeout_ms: int
    timeout_keep_alive_ms: int
    proxy_headers: bool
    forwarded_allow_ips: str
    root_path: str
    ssl_certfile: str | None
    ssl_keyfile: str | None
    ssl_keyfile_password: str | None
    ssl_ca_certs: str | None
    ssl_cert_reqs: int

    @property
    def stop_timeout_s(self) -> float:
        """How long a member may take to exit once it is told to.

        This covers every step of a stop, so a member that outlives it has a blocked event loop, and
        is killed.
        """
        waiting_s = (self.pre_stop_ms + self.drain_timeout_ms) / 1000
        return waiting_s + APP_SHUTDOWN_S + RUNTIME_SHUTDOWN_S


class ServeError(Exception):
    """A user's mistake that is shown as one line, with no traceback."""

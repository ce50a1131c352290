"""The options and timeouts that the supervisor and its members share."""

from __future__ import annotations

from dataclasses import dataclass

# The least time that the app's own shutdown gets, even if the drain has used up its timeout.
APP_SHUTDOWN_S = 1.0
# The time allowed after that for the runtime to end its workers.
RUNTIME_SHUTDOWN_S = 5.0
# How often a replaced member that is waiting for its jobs shows that its event loop still runs.
HEARTBEAT_S = 1.0
# A member's event loop that takes longer than this to run a callback is reported as blocked.
LOOP_PING_TIMEOUT_S = 0.5
# A member that takes longer than this to send a report is shown by its last one, marked stale.
REPORT_TIMEOUT_S = 1.0

# Carries the options to a member. Its command line would show a key's password to every user.
CONFIG_VARIABLE = "_YATTA_SERVE_CONFIG"


@dataclass(frozen=True)
class ServeConfig:
    """The options of `serve` or `work`. Each member gets a copy, as JSON in its environment."""

    app: str
    processes: int
    drain_timeout_ms: int
    admin_host: str
    admin_port: int | None
    log_format: str
    log_level: str | None = None
    subsystems: str | None = None  # for `work`, with commas between
    # `work` leaves the rest as they are here. Its admin port still obeys the limits.
    host: str = "127.0.0.1"
    port: int | None = None
    reload: bool = False
    pre_stop_ms: int = 0
    access_log: bool = False
    max_header_bytes: int = 65_536
    max_body_bytes: int = 2**30
    header_timeout_ms: int = 30_000
    body_timeout_ms: int = 60_000
    send_timeout_ms: int = 60_000
    # Longer than the minute for which load balancers commonly keep an idle connection. If the
    # server closed it first, a request that was already on its way would be lost.
    timeout_keep_alive_ms: int = 75_000
    proxy_headers: bool = False
    forwarded_allow_ips: str = ""
    root_path: str = ""
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_keyfile_password: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0

    @property
    def serves_http(self) -> bool:
        return self.port is not None

    @property
    def stop_timeout_s(self) -> float:
        """How long a member may take to exit once it is told to.

        This covers every step of a stop, so a member that outlives it has a blocked event loop, and
        is killed. For one that is waiting for its jobs, it counts from the last heartbeat.
        """
        waiting_s = (self.pre_stop_ms + self.drain_timeout_ms) / 1000
        return waiting_s + APP_SHUTDOWN_S + RUNTIME_SHUTDOWN_S


class ServeError(Exception):
    """A user's mistake that is shown as one line, with no traceback."""

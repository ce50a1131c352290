"""Runs `python ARGUMENTS` in a network namespace that has only loopback, set up for Ray.

By default a Ray head contacts cloud metadata addresses and a usage server, even after opting out.
"""

import fcntl
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def enter():
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    if not shutil.which("unshare") or subprocess.call([*unshare, "true"]):
        print("Skipped: Ray is started only in a network namespace, and none can be made here.")
        return 0
    return subprocess.call([*unshare, sys.executable, __file__, "--inside", *sys.argv[1:]])


def inside():
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "there is a route out"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "YATTA_RAY_ISOLATED": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")])),
            "HOME": scratch,
            "RAY_TMPDIR": scratch,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_AUTO_CONNECT": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        return subprocess.call([sys.executable, *sys.argv[2:]], env=os.environ | settings)


if __name__ == "__main__":
    sys.exit(inside() if sys.argv[1] == "--inside" else enter())

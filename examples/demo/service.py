"""Scaffold the receipts service, serve it on loopback, use it, restart it and stop it."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import closing
from http.client import HTTPConnection

from rich.console import Console

YATTA = [sys.executable, "-m", "yatta"]
SERVE = ["serve", "--host", "127.0.0.1", "--port", "0", "--processes", "2"]
TEA = {"name": "Tea", "quantity": 3, "unit_cents": 350}

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def show(title: str, text: str) -> None:
    console.print(title, style="bold")
    console.print(textwrap.indent(text.strip(), "    "), end="\n\n")


def log_until(server: subprocess.Popen[str], pattern: str) -> str:
    assert server.stderr is not None
    log = ""
    for line in server.stderr:
        log += line
        if re.search(pattern, line):
            return log
    sys.exit(f"The service ended early:\n{log}")


def request(address: str, path: str, expected: int, order: object = None) -> None:
    method, body = ("GET", None) if order is None else ("POST", json.dumps(order))
    with closing(HTTPConnection(address, timeout=30)) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        text = response.read().decode("utf-8-sig")
    show(f"{method} {path} {body or ''}", f"{response.status} {text}")
    if response.status != expected:
        sys.exit(f"The status should have been {expected}.")


def use(server: subprocess.Popen[str]) -> None:
    log = log_until(server, "Serving")
    show(f"$ yatta {' '.join(SERVE)}", log)
    address = re.findall(r"http://(\S+)", log)[-1]
    request(address, "/readyz", 200)
    request(address, "/receipts", 201, {"customer": "Ada", "items": [TEA], "tax_percent": 7.5})
    request(address, "/receipts", 422, {"customer": "Ada", "items": [TEA | {"quantity": 0}]})

    server.send_signal(signal.SIGHUP)
    request(address, "/receipts", 201, {"customer": "=1+1", "items": [TEA]})
    show("SIGHUP was sent just before that request.", log_until(server, "complete|abandoned"))
    request(address, "/receipts.csv", 200)


def main() -> None:
    with tempfile.TemporaryDirectory() as parent:
        said = subprocess.check_output([*YATTA, "init", "shop"], cwd=parent, text=True)
        show("$ yatta init shop", said)
        with subprocess.Popen(
            [*YATTA, *SERVE],
            cwd=f"{parent}/shop",
            env=os.environ | {"DATABASE": "receipts.db"},  # never one that the caller has named
            stderr=subprocess.PIPE,
            text=True,
        ) as server:
            try:
                use(server)
            finally:
                server.terminate()
                _, log = server.communicate()
        show(f"After SIGTERM, it exited with {server.returncode}.", log)
    sys.exit(server.returncode)


if __name__ == "__main__":
    main()

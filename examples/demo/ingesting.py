"""Upload documents to examples/ingest, kill a worker and then the host, and see them finish."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, ClassVar

import psutil
from service import YATTA, console, log_until, show

INGEST = Path(__file__).parents[1] / "ingest"
TEXT = "\n".join("\n".join(topics.values()).splitlines()[:1200])  # from Python's own manual
TIMEOUT_S = 90

Data = dict[str, Any]


class Webhook(BaseHTTPRequestHandler):
    """It refuses the first request, as one with a rate limit would."""

    answers: ClassVar[list[int]] = []

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.answers.append(204 if self.answers else 429)
        self.send_response_only(self.answers[-1])
        self.send_header("retry-after", "1")
        self.end_headers()


def request(address: str, path: str, body: str | None = None) -> Data:
    with closing(HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body and body.encode())
        answer: Data = json.load(connection.getresponse())
        return answer


def until(address: str, path: str, condition: Callable[[Data], object]) -> Data:
    give_up_at = time.monotonic() + TIMEOUT_S
    while time.monotonic() < give_up_at:
        with suppress(OSError, HTTPException):  # its host has just been killed
            if condition(answer := request(address, path)):
                return answer
        time.sleep(0.02)
    sys.exit(f"Gave up on {path}.")


def use(server: subprocess.Popen[str], environment: dict[str, str]) -> None:
    admin, address = re.findall(r"http://([\d.:]+)", log_until(server, "Serving"))
    large, small, unwanted = (
        f"/uploads/{request(address, f'/uploads?tenant={tenant}', text)['id']}"
        for tenant, text in (("acme", TEXT), ("bolt", TEXT[:3000]), ("acme", TEXT))
    )

    def after_steps(count: int) -> str:
        upload = until(address, large, lambda each: (each["progress"] or [0])[0] >= count)
        return "acme's upload has ended {} of {} steps.".format(*upload["progress"])

    def busy_worker(status: Data) -> Data | None:
        return next((w for each in status["members"] for w in each["workers"] if w["tasks"]), None)

    show("acme cancels its second upload.", json.dumps(request(address, f"{unwanted}/cancel", "")))
    progress = after_steps(4)
    worker = busy_worker(status := until(admin, "/status", busy_worker)) or {}
    psutil.Process(worker["pid"]).kill()
    show(f"The worker {worker['id']} gets SIGKILL.", progress)
    progress = after_steps(12)
    psutil.Process(status["members"][0]["pid"]).kill()
    show("Its host gets SIGKILL.", progress)

    for tenant, path in ("bolt", small), ("acme", large):
        upload = until(address, path, lambda each: each["state"] not in ("waiting", "running"))
        show(f"{tenant}'s upload is {upload['state']}.", json.dumps(upload["result"]))
    command = ["jobs", "show", small.rpartition("/")[2]]
    tree = subprocess.check_output([*YATTA, *command], cwd=INGEST, env=environment, text=True)
    show(f"$ yatta {' '.join(command)}", tree)
    words = len(re.findall(r"\w+", TEXT.casefold()))
    if (upload["result"] or {}).get("words") != words:
        sys.exit(f"The upload has {words:,} words.")
    answers = ", ".join(map(str, Webhook.answers))
    console.print(
        f"All {words:,} words were counted once. The webhook answered {answers}.",
        style="bold green",
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, HTTPServer(("127.0.0.1", 0), Webhook) as webhook:
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{webhook.server_port}"
        environment = os.environ | {"INGEST_FOLDER": folder, "INGEST_WEBHOOK": url, "no_proxy": "*"}
        options = "--host", "127.0.0.1", "--port", "0", "--admin-port", "0", "--processes", "1"
        with subprocess.Popen(
            [*YATTA, "serve", *options],
            cwd=INGEST,
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        ) as server:
            try:
                use(server, environment)
            finally:
                server.terminate()
                server.communicate()
        webhook.shutdown()


if __name__ == "__main__":
    main()

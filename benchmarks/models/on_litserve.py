"""Batching, the ZeroMQ queue (on Unix sockets), and workers that are restarted."""

import os

from litserve import LitAPI, LitServer
from starlette.requests import Request
from starlette.responses import Response

from benchmarks.models import model

settings = model.Settings.from_environment()


class Embed(LitAPI):
    def setup(self, device: str) -> None:
        self.model = model.load(settings.folder)

    def decode_request(self, request: Request) -> str:  # the annotation asks for the parsed JSON
        return str(request["text"])

    def predict(self, texts: list[str]) -> list[bytes]:
        return self.model(texts)

    def encode_response(self, output: bytes) -> Response:
        return Response(output, media_type="application/octet-stream")


if __name__ == "__main__":
    api = Embed(model.BATCH_SIZE, batch_timeout=settings.wait_ms / 1000, api_path="/embed")
    server = LitServer(
        api,
        accelerator="cpu",
        devices=1,
        workers_per_device=settings.workers,
        timeout=settings.deadline_ms / (2000 if settings.capacity else 1000),  # only in the queue
        fast_queue=True,
        restart_workers=True,
    )
    server.run("127.0.0.1", os.environ["PORT"], log_level="warning", generate_client_file=False)

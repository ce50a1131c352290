"""One stage with dynamic batching. The metrics are on the same port, so nothing else listens."""

import os

from mosec import Server, Worker

from benchmarks.models import model

settings = model.Settings.from_environment()


class Embed(Worker):
    resp_mime_type = "application/octet-stream"

    def __init__(self) -> None:
        super().__init__()
        self.predict = model.load(settings.folder)

    def forward(self, data: list[dict[str, str]]) -> list[bytes]:
        return self.predict([each["text"] for each in data])

    def serialize(self, data: bytes) -> bytes:
        return data


if __name__ == "__main__":
    os.environ |= {
        "MOSEC_ADDRESS": "127.0.0.1",
        "MOSEC_PORT": os.environ["PORT"],
        "MOSEC_TIMEOUT": str(settings.deadline_ms),
        "MOSEC_LOG_LEVEL": "warning",
    }
    if settings.capacity:
        os.environ["MOSEC_CAPACITY"] = str(settings.capacity * settings.deadline_ms // 2000)
    server = Server()
    server.append_worker(
        Embed,
        num=settings.workers,
        max_batch_size=model.BATCH_SIZE,
        max_wait_time=settings.wait_ms,
        route="/embed",
    )
    server.run()

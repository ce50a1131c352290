"""The workflow that takes in an upload, and its steps. Each step is safe to repeat."""

import json
import os
import re
import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen
from uuid import UUID

import yatta
from yatta.jobs import Flow, GiveUp, Later, Limit, job, workflow

FOLDER = Path(os.environ.get("INGEST_FOLDER", "ingest-data")).absolute()
WEBHOOK = os.environ.get("INGEST_WEBHOOK")
PAGE_S = float(os.environ.get("INGEST_PAGE_S", "0.2"))  # stands in for the time that OCR takes
LINES_IN_A_PAGE = 50
KEYWORDS = 5


@dataclass(frozen=True)
class Page:
    upload_id: UUID
    start: int  # in bytes
    end: int


@dataclass(frozen=True)
class Reading:
    words: int
    keywords: dict[str, int]


@workflow
def ingest(flow: Flow, upload_id: UUID) -> Reading:
    pages = flow.run(split, upload_id)
    whole = _combined(flow.map(read, pages))
    flow.options(expires_ms=86_400_000).run(announce, upload_id, whole)
    return whole


def split(upload_id: UUID) -> list[Page]:
    ends = [0]
    with file_of(upload_id).open("rb") as file:
        while any([file.readline() for _ in range(LINES_IN_A_PAGE)]):  # noqa: C419
            ends.append(file.tell())
    return [Page(upload_id, start, end) for start, end in pairwise(ends)]


@job(limit=Limit("pages", per_group=2), timeout_ms=60_000)
def read(page: Page) -> Reading:
    with file_of(page.upload_id).open("rb") as file:
        file.seek(page.start)
        words = re.findall(r"\w+", file.read(page.end - page.start).decode().casefold())
    time.sleep(PAGE_S)
    return Reading(len(words), dict(Counter(each for each in words if 4 < len(each) < 40)))


@job(limit=Limit("webhook", rate=60, per_ms=60_000), max_attempts=8, timeout_ms=30_000)
def announce(upload_id: UUID, reading: Reading) -> None:
    if WEBHOOK is None:
        return
    body = json.dumps({"upload_id": str(upload_id), "words": reading.words}).encode()
    headers = {
        "content-type": "application/json",
        "idempotency-key": str(yatta.current_task().job_id),
    }
    try:
        urlopen(Request(WEBHOOK, body, headers)).close()
    except HTTPError as error:
        with error:
            if error.code == 429:
                seconds = error.headers.get("retry-after", "")
                raise Later(1000 * int(seconds) if seconds.isdigit() else 5000) from None
            if error.code < 500:
                raise GiveUp(f"The webhook answered {error.code}.") from None
            raise


def file_of(upload_id: UUID) -> Path:
    return FOLDER / f"{upload_id}.txt"


def _combined(readings: list[Reading]) -> Reading:
    counts = Counter[str]()
    for each in readings:
        counts.update(each.keywords)
    return Reading(sum(each.words for each in readings), dict(counts.most_common(KEYWORDS)))

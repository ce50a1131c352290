"""When a schedule's ticks fall, and which make a job. Like the rules, this reads no clock."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from yatta import _checks as check
from yatta.jobs._rows import SECOND, NewJob, Row, ScheduleRow

NEVER = 2**62
_YEAR_9000 = 221_845_392_000  # a corrupt row can hold a time that `datetime` cannot
_FIELDS = "five fields: minute, hour, day of the month, month and day of the week"


@dataclass(frozen=True, slots=True)
class Cron:
    cron: str
    timezone: str

    def check(self, now: int) -> None:
        check.text("timezone", self.timezone, "a zone's name, such as 'Europe/Paris'")
        if not isinstance(self.cron, str):
            raise TypeError(f"cron must be a string of {_FIELDS}, not {self.cron!r}")
        if len(self.cron.split()) != 5:
            raise ValueError(f"cron must have {_FIELDS}, not {self.cron!r}")
        try:
            tick = self.tick_after(now)
        except CronSimError as error:
            raise ValueError(f"{error} in cron={self.cron!r}. It has {_FIELDS}.") from None
        if tick == NEVER:
            raise ValueError(f"cron={self.cron!r} names a day that never comes")

    def tick_after(self, time: int) -> int:
        """The first tick that is later than `time`."""
        zone, after = _zone(self.timezone), min(max(time // SECOND, 0), _YEAR_9000)
        # cronsim is given only what the wall clock reads, because with a zone it skips ticks
        # after a change of half an hour. If the clocks are about to go back, so does the search.
        start = datetime.fromtimestamp(after, zone)
        repeated = timedelta(seconds=start.replace(fold=1).timestamp() - after)
        readings = CronSim(self.cron, start.replace(tzinfo=None, fold=0) - repeated)
        minute, hour, *_ = self.cron.split()
        is_time_of_day = "*" not in (minute[0], hour[0]) and len(readings.hours) < 24
        later: list[int] = []
        for reading in readings:
            moments = _moments(reading, zone)
            if is_time_of_day:
                while not moments:  # the clocks skip it, so it fires when they have changed
                    moments = _moments(reading := reading + timedelta(minutes=1), zone)
                del moments[1:]
            later += (moment for moment in moments if moment > after)
            if moments and moments[0] > after:
                return min(later) * SECOND
        return NEVER


@dataclass(frozen=True, slots=True)
class Schedule(Cron):
    name: str
    job: NewJob

    @property
    def definition(self) -> str:
        job = self.job
        # This is part of the stored format: any other text would make every schedule look changed.
        described = [
            self.cron.split(), self.timezone, job.graph_id, job.handler, job.arguments,
            job.priority, job.max_attempts, job.backoff_ms, job.timeout_ms,
        ]  # fmt: skip
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def declare(self, row: ScheduleRow | None, now: int) -> ScheduleRow:
        """A schedule owes nothing for ticks before it was made, changed or put back."""
        row = row or ScheduleRow(self.name, self.definition, now)
        owed_from = (row.undeclared_until or 0) if row.definition == self.definition else now
        return row._replace(
            definition=self.definition,
            settled_until=max(row.settled_until, owed_from),
            job_definition=row.job_definition or row.definition,
            graph_id=self.job.graph_id,
            cron=" ".join(self.cron.split()),
            timezone=self.timezone,
        )

    def fire(
        self, row: ScheduleRow, last_job: Row | None, now: int
    ) -> tuple[ScheduleRow, NewJob | None]:
        """Settle every tick that is due, with one job for them all, or none if the last is live."""
        if row.settled_until >= now or (tick := self.tick_after(row.settled_until)) > now:
            return row, None
        if (
            last_job is not None
            and (last_job.ended_at is None or last_job.host is not None)
            and row.job_definition == self.definition
            and (last_job.graph_id, last_job.handler) == self.job[:2]
        ):
            return row._replace(settled_until=now), None
        row = row._replace(settled_until=now, job_definition=self.definition)
        return row, self.job._replace(run_at=tick)


def stored_tick_after(row: ScheduleRow, time: int) -> int:
    """The next tick of a schedule that this host does not declare, as far as its row says."""
    try:
        return Cron(row.cron or "", row.timezone or "").tick_after(time)
    except (CronSimError, ValueError):
        return NEVER


def _moments(reading: datetime, zone: tzinfo) -> list[int]:
    """When the zone's clocks read this, in seconds: once, or twice, or never."""
    first, second = (int(reading.replace(tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1))
    return [] if first > second else sorted({first, second})


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"There is no time zone {name!r}. Use a name such as 'Europe/Paris'; "
            "if this machine has no zone files, install tzdata."
        ) from None

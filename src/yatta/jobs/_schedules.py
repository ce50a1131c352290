"""When a schedule's ticks fall, and which make a job. Like the rules, this reads no clock."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from yatta import _checks as check
from yatta.jobs._rows import MILLISECOND, NEVER, SECOND, NewJob, Row, ScheduleRow

_YEAR_9000 = 221_845_392_000  # a corrupt row can hold a time that `datetime` cannot
_FIELDS = "five fields: minute, hour, day of the month, month and day of the week"
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_EVERY = re.compile(r"every ([1-9]\d{0,12}) ms")  # how `every_ms` is kept, in place of a cron line
_MIN_EVERY_MS = 100
_OFFSET = re.compile(r"UTC([+-]\d\d:\d\d)")


def as_cron(cron: object, every_ms: object) -> str:
    if (cron is None) == (every_ms is None):
        raise TypeError("Give a schedule either cron or every_ms")
    if every_ms is not None:
        whole = int(every_ms) if isinstance(every_ms, float) and every_ms.is_integer() else every_ms
        check.count("every_ms", whole, _MIN_EVERY_MS, check.MAX_MS)
        return f"every {whole} ms"
    if not isinstance(cron, str):
        raise TypeError(f"cron must be a string of {_FIELDS}, not {cron!r}")
    if len((line := _NICKNAMES.get(cron.strip().lower(), cron)).split()) != 5:
        raise ValueError(
            f"cron must have {_FIELDS}, not {cron!r}. Or it may be one of {', '.join(_NICKNAMES)}"
        )
    return line


def zone_name(zone: object) -> str:
    """Other hosts know a schedule's zone by this."""
    if isinstance(zone, tzinfo):
        if isinstance(name := getattr(zone, "key", None) or getattr(zone, "zone", None), str):
            return name  # from zoneinfo, or from pytz
        if (offset := zone.utcoffset(None)) is None:
            raise ValueError(
                f"timezone={zone!r} has no name. Use ZoneInfo('Europe/Paris') or the like"
            )
        return timezone(offset).tzname(None)
    check.text("timezone", zone, "a zone's name, such as 'Europe/Paris'")
    return str(zone)


@dataclass(frozen=True, slots=True)
class Cron:
    cron: str
    timezone: str

    def check(self, now: int) -> None:
        _zone(self.timezone)
        try:
            tick = self.tick_after(now)
        except CronSimError as error:
            raise ValueError(f"{error} in cron={self.cron!r}. It has {_FIELDS}.") from None
        if tick == NEVER:
            raise ValueError(f"cron={self.cron!r} names a day that never comes")

    def tick_after(self, time: int) -> int:
        """The first tick that is later than `time`."""
        if every := _EVERY.fullmatch(self.cron):
            span = int(every[1]) * MILLISECOND
            return min((time // span + 1) * span, NEVER)
        zone, after = _zone(self.timezone), min(max(time // SECOND, 0), _YEAR_9000)
        # cronsim is given only what the wall clock reads, because with a zone it skips ticks
        # after a change of half an hour. If the clocks are about to go back, so does the search.
        start = datetime.fromtimestamp(after, zone)
        repeated = timedelta(seconds=start.replace(fold=1).timestamp() - after)
        line = re.sub(r"(?i)(?<!SUN)-SUN\b", "-7", self.cron)  # cronsim takes Sunday for 0
        readings = CronSim(line, start.replace(tzinfo=None, fold=0) - repeated)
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
        if offset := _OFFSET.fullmatch(name):
            return datetime.strptime(offset[1], "%z").tzinfo or UTC
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"There is no time zone {name!r}. Use a name such as 'Europe/Paris'; "
            "if this machine has no zone files, install tzdata."
        ) from None

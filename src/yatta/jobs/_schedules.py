"""When a schedule's ticks fall, and which make a job. Like the rules, this reads no clock."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from yatta import _checks as check
from yatta.jobs._rows import SECOND, NewJob, Row, ScheduleRow

NEVER = 2**62
_YEAR_9000 = 221_845_392_000  # a corrupt row can hold a time that `datetime` cannot
_FIELDS = "five fields: minute, hour, day of the month, month and day of the week"


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    cron: str
    timezone: str
    job: NewJob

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
        start = datetime.fromtimestamp(
            min(max(time // SECOND, 0), _YEAR_9000), _zone(self.timezone)
        )
        ticks = (int(each.timestamp()) * SECOND for each in CronSim(self.cron, start))
        # During an hour that the clocks repeat, cronsim can offer a time from its first pass.
        return next((tick for tick in ticks if tick > time), NEVER)

    def declare(self, row: ScheduleRow | None, now: int) -> ScheduleRow:
        """A new or changed schedule owes nothing for the ticks before now."""
        described = json.dumps([self.cron.split(), self.timezone, self.job], sort_keys=True)
        definition = hashlib.sha256(described.encode()).hexdigest()
        if row is None:
            return ScheduleRow(self.name, definition, now, None)
        if row.definition == definition:
            return row
        return row._replace(definition=definition, settled_until=max(row.settled_until, now))

    def fire(
        self, row: ScheduleRow, last_job: Row | None, now: int
    ) -> tuple[ScheduleRow, NewJob | None]:
        """Settle every tick that is due, with one job for them all, or none if the last is live."""
        if row.settled_until >= now or (tick := self.tick_after(row.settled_until)) > now:
            return row, None
        is_live = last_job is not None and (last_job.ended_at is None or last_job.host is not None)
        return row._replace(settled_until=now), None if is_live else self.job._replace(run_at=tick)


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"There is no time zone {name!r}. Use a name such as 'Europe/Paris'; "
            "if this machine has no zone files, install tzdata."
        ) from None

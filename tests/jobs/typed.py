"""The handlers of the subsystem "typed", whose annotations name classes."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING
from uuid import UUID

import pydantic

import yatta

if TYPE_CHECKING:
    from nowhere import Unknown


class Plan(enum.StrEnum):
    FREE = "free"
    PAID = "paid"


@dataclass(frozen=True)
class Line:
    price: Decimal
    plan: Plan = Plan.FREE
    size: tuple[int, int] = (1, 2)


@dataclass
class Order:
    id: UUID
    lines: list[Line] = field(default_factory=list)


class Customer(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)

    full_name: str = pydantic.Field(alias="fullName")
    site: pydantic.HttpUrl
    since: datetime
    token: pydantic.SecretStr | None = None


class Guest(pydantic.BaseModel):
    number: int


@dataclass
class Visit:
    who: Customer | Guest


def describe(
    order: Order | None,
    /,
    *plans: Plan,
    visit: Visit | None = None,
    count: int = 0,
    other: Unknown = None,
    **by_plan: dict[Plan, Line],
):
    return repr((order, plans, visit, count, other, by_plan))


async def greet(customer: Customer):
    return repr(customer)


@yatta.jobs.job(max_attempts=2)
@yatta.batched()
def total(lines: list[Line]):
    return [each.price for each in lines]

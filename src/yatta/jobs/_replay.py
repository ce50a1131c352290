"""In a worker: one run of a workflow from the top, in which each recorded step gives its outcome.

It has no effects. What it asks for is collected, and the host commits that together with its wait.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from yatta._errors import PayloadError, YattaError
from yatta._task_context import raise_if_interrupted
from yatta._wire.json_values import arguments_from_json, fingerprint, from_json
from yatta.jobs._errors import WorkflowChanged
from yatta.jobs._history import MAX_STEPS, MAX_WAITS, SLEEP, Parking, RunHistory, WaitsFor
from yatta.jobs._job import error_of
from yatta.jobs._options import JobOptions, unstorable_arguments
from yatta.jobs._rows import DONE, Row, parsed
from yatta.runtime._control import Ref

_SHOWN_CHARS = 120  # of its arguments, in a step's key
_SPLIT_UP = (
    "Split it into workflows that are steps of another, or have its last step enqueue it anew"
)


class Parked(BaseException):
    """Unwinds a workflow that has to wait."""


@dataclass(slots=True, eq=False)
class StepState:
    id: int  # as `Parking` names it
    state: str | None  # None until it has ended and stopped
    result: str | None = None
    result_types: str | None = None


class Replay:
    def __init__(self, history: RunHistory) -> None:
        if history.problem:
            raise PayloadError(history.problem)
        self._recorded = {each[0]: each for each in history.steps}
        self._failures = {each[0]: Row._make(each) for each in history.failures}
        self._events = {(name, number): value for name, number, value in history.events}
        self._last = WaitsFor.of(history.waits_for)
        priority, group, self._context = history.inherited
        self.options = JobOptions().with_inherited(priority, group)
        self._counts: dict[str, int] = {}
        self._asked: dict[str, StepState] = {}
        self._new: list[tuple[Any, ...]] = []
        self._revived: list[int] = []
        self._seen: dict[int, None] = {}  # the failures, in order
        self._acted_on = 0  # how many of those came before a new step
        self._wait_counts = Counter[str]()
        self._position = 0
        self._awaited: Sequence[StepState] | None = None  # once it has parked
        self._event: tuple[str, int, int | None] | None = None
        self._is_over = False

    def is_repeating(self) -> bool:
        """Whether the code that runs now has run before, or is only being unwound."""
        is_behind = self._position < self._last.position and not self._new
        return not self._is_over and (is_behind or self._awaited is not None)

    def check_is_running(self) -> None:
        if self._is_over:
            raise RuntimeError(
                "This flow belongs to a run that has ended. Use it only in the workflow that was "
                "given it, and do not keep it in a global, a thread or a callback."
            )
        if self._awaited is not None:
            raise Parked

    def start(
        self,
        ref: Ref,
        args: Sequence[object],
        kwargs: object,
        options: JobOptions,
        name: str | None,
    ) -> StepState:
        key = self._key_for(ref, args, kwargs) if name is None else f"={name}"
        if key in self._asked:
            raise ValueError(f"Two steps are named {name!r}. Give each a name of its own.")
        if (recorded := self._recorded.get(key)) is not None:
            step = StepState(*recorded[1:])
            if step.state != DONE and self._is_stale(step.id):
                self._revived.append(step.id)
                step.state = None
        elif len(self._recorded) + len(self._new) < MAX_STEPS:
            raise_if_interrupted()
            job = options.new_job(ref, args, kwargs, self._context)
            step = StepState(~len(self._new), None)
            self._new.append(tuple(job._replace(step_key=key)))
            self._acted_on = len(self._seen)
        else:
            raise YattaError(f"A workflow may have {MAX_STEPS} steps. {_SPLIT_UP}.")
        self._asked[key] = step
        return step

    def join(self, steps: Sequence[StepState]) -> None:
        """Returns only if they have all ended."""
        self._position += 1
        if unended := [each for each in steps if each.state is None]:
            self._park(unended)

    def result_of(self, step: StepState) -> Any:
        if step.state != DONE:
            self._seen[step.id] = None
            raise error_of(self._failures[step.id])
        try:
            return from_json(step.result or "", step.result_types)
        except ValueError:
            why = parsed(step.result_types) if step.result is None else "it is corrupt"
            problem = f"Step {step.id} is done, but its result could not be stored: {why}."
            raise PayloadError(problem) from None

    def sleep(self, duration: int) -> None:
        """One after a failure is counted apart, or after a retry it would stand for another."""
        self.receive(f"{SLEEP}{len(self._seen)}", duration)

    def receive(self, name: str, timeout: int | None) -> list[Any]:
        """The event's value in a list, which is empty if the time ran out."""
        self._position += 1
        self._wait_counts[name] += 1
        if (which := (name, self._wait_counts[name])) not in self._events:
            if self._wait_counts.total() > MAX_WAITS:
                raise YattaError(f"A workflow may sleep or receive {MAX_WAITS} times. {_SPLIT_UP}.")
            self._event = (*which, timeout)
            self._park([])
        if (value := self._events[which]) is None:
            return []
        if not (stored := arguments_from_json(value)):
            raise PayloadError(f"The stored event {name!r} is corrupt.")
        return stored[0]

    def finish(self, error: BaseException | None) -> Parking | None:
        """The workflow has returned, or raised `error`. None means that its result stands."""
        self._is_over = True
        if self._awaited is None and error is not None:
            raise error
        if self._awaited is not None and not isinstance(error, Parked):
            if error is not None and not isinstance(error, Exception):
                raise error
            raise YattaError(
                "The workflow caught the exception that unwinds it when it has to wait, or raised "
                "another meanwhile. Around a call of its flow, write `except Exception`, not "
                "`except BaseException` or a bare `except`; and let no `finally` return or raise."
            ) from error
        self._check_unchanged()
        running = {each[1] for each in self._recorded.values() if each[2] is None}
        unended = sorted(running.union(self._revived))
        unended += (~place for place in range(len(self._new)))
        if self._awaited is None and not unended:
            for step in self._asked.values():
                if step.state != DONE and step.id not in self._seen:
                    raise error_of(self._failures[step.id])
            return None
        awaited = set(unended) if self._awaited is None else {each.id for each in self._awaited}
        final = [
            n
            for n in list(self._seen)[: self._acted_on]
            if self._failures[n].generation is not None
        ]
        position = self._position + (self._awaited is None)
        steps = _last_run(unended, awaited)
        return Parking(self._new, self._revived, final, steps, self._event, position)

    def _park(self, steps: Sequence[StepState]) -> NoReturn:
        self._awaited = steps
        raise Parked

    def _key_for(self, ref: Ref, args: Sequence[object], kwargs: object) -> str:
        try:
            text = fingerprint(args, kwargs)
        except ValueError as error:
            raise unstorable_arguments(ref, error) from None
        if len(text) > _SHOWN_CHARS:
            text = f"{text[:_SHOWN_CHARS]}... {hashlib.sha256(text.encode()).hexdigest()[:32]}"
        call = f"{ref.graph_id}.{ref.handler}\t{text}"
        self._counts[call] = count = self._counts.get(call, 0) + 1
        return f"{call}\t{count}"

    def _is_stale(self, step_id: int) -> bool:
        generation = row.generation if (row := self._failures.get(step_id)) else None
        return generation is not None and generation < self._last.generation

    def _check_unchanged(self) -> None:
        """Raise if a new step seems to have replaced a recorded one of the same handler."""
        if not self._new or len(self._asked) - len(self._new) == len(self._recorded):
            return
        new = {_handler_in(key): key for key, step in reversed(self._asked.items()) if step.id < 0}
        passed = sorted(
            (each[1], key)
            for key, each in self._recorded.items()
            if key not in self._asked and key[0] != "=" and _handler_in(key) in new
        )
        if passed := [each for each in passed if each[0] > self._last.accepted_id]:
            step_id, key = passed[0]
            raise WorkflowChanged(
                f"The workflow asked for {_shown(new[_handler_in(key)])}, and passed over its "
                f"step {step_id}, {_shown(key)}. It started nothing. If a clock, chance or the "
                "order of a set made that argument, make it in a step, and retry. If the change "
                "is meant, retry with accept_changes."
            )


def _handler_in(key: str) -> str:
    return key.partition("\t")[0]


def _shown(key: str) -> str:
    return " ".join(key.split("\t")[:2])


def _last_run(unended: list[int], awaited: set[int]) -> tuple[int, int] | None:
    """The last steps in a row that are all awaited. Any earlier ones get a wait of their own."""
    run: list[int] = []
    for step_id in reversed(unended):
        if step_id in awaited:
            run.append(step_id)
        elif run:
            break
    return (run[-1], run[0]) if run else None

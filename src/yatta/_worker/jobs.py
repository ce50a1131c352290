"""A job in a worker: its arguments come as JSON, and its result goes back as JSON."""

from __future__ import annotations

from typing import Any

from yatta._wire.annotations import rebuild_arguments
from yatta._wire.handlers import Function
from yatta._wire.job_policy import (
    NO_POLICY,
    FunctionName,
    JobPolicy,
    Later,
    function_name,
    policy_of,
    workflow_of,
)
from yatta._wire.json_values import (
    MAX_BYTES,
    BadArgumentsError,
    arguments_from_json,
    to_json,
    with_sorted_sets,
)
from yatta._wire.specs import JobReply
from yatta._wire.values import text_of

_ENVELOPE_BYTES = 64


def policies_of(graph_id: str, handlers: dict[str, Function]) -> dict[str, JobPolicy]:
    """Of those that have one. An `on_failure` that is among these handlers is named as such."""
    policies = {name: p for name, each in handlers.items() if (p := policy_of(each)) != NO_POLICY}
    own = {function_name(each): (graph_id, name) for name, each in handlers.items() if policies}
    for name, policy in policies.items():
        if isinstance(policy.on_failure, FunctionName) and policy.on_failure in own:
            policies[name] = policy._replace(on_failure=own[policy.on_failure])
    return policies


def stored_arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    if (arguments := arguments_from_json(text)) is None:
        raise BadArgumentsError("The job's stored arguments are corrupt, so it was not run.")
    return arguments


class JobCall:
    """One attempt. A workflow's also has its history."""

    def __init__(self, function: Function, text: str, *history: object) -> None:
        self.args, self.kwargs = stored_arguments(text)
        make_run = workflow_of(function)
        self._workflow = make_run(*history) if make_run else None
        if self._workflow:
            self.args.insert(0, self._workflow.flow)
        rebuild_arguments(function, self.args, self.kwargs)
        if self._workflow:
            self.args, self.kwargs = with_sorted_sets([self.args, self.kwargs])

    def reply(self, result: object, error: BaseException | None, max_bytes: int) -> JobReply:
        """For what the handler returned or raised. It raises if the attempt has failed."""
        if isinstance(error, Later):
            return reply_for(error, max_bytes)
        if self._workflow and (parking := self._workflow.finish(error)):
            return parking
        if error is not None:
            raise error
        return reply_for(result, max_bytes)


def reply_for(result: object, max_payload_bytes: int) -> JobReply:
    """`Later` goes as a result, so that it does not count among the handler's errors."""
    if isinstance(result, Later):
        return float(result.delay_ms)
    room = max_payload_bytes - _ENVELOPE_BYTES
    try:
        data, types = to_json(result, "result", min(MAX_BYTES, room))
    except Exception as error:  # a value's own code may raise anything
        return None, text_of(error)
    if types is None:
        return data
    if len(data.encode()) + len(types) > room:
        return None, f"it takes more than {room} bytes as JSON"
    return data, types

"""Checks the protocol of _wire/ring.h in every order of its steps, with a worker that may die.

Each step is one access to shared memory or to a socket. A plain store waits in its core's buffer
for any length of time, unless a fence or an atomic exchange follows. That is the reordering which
loses wake-ups. To show that the check can fail, it is also run with each safeguard taken out.

The rings hold two frames each, so that both sides also wait for room.
"""

from collections import deque

import pytest

CAPACITY = 2
PING = "ping"
# What the host does, in order. At any time it may read replies instead, if it has been woken.
SCRIPTS = [
    (("send", 1, 2, 3), ("revoke",), ("send", 4)),
    (("send", 1), ("poll",), ("send", 2), ("revoke",), ("poll",)),
]


class State(dict):
    """Flat, so that it is cheap to copy and to hash. A side's buffer holds its pending stores."""

    def key(self):
        return tuple(self.values())

    def load(self, side, name):
        return dict(self[side, "buffer"]).get(name, self[name])

    def store(self, side, name, value):
        self[side, "buffer"] += ((name, value),)

    def commit(self, side, count=None):
        buffer = self[side, "buffer"]
        self.update(buffer[:count])
        self[side, "buffer"] = buffer[count:] if count else ()


class Model:
    """A side's program counter is a stack of steps. Each step returns the steps that follow it."""

    def __init__(self, script, without=None):
        self.script, self.without = script, without

    def first_state(self):
        state = State(unclaimed=0, script=0, is_dead=False, is_reaped=False, is_pinged=False)
        for ring in ("requests", "replies"):
            for end in ("writer", "reader"):
                state[ring, end, "position"] = state[ring, end, "private"] = 0
                state[ring, end, "awake"] = end == "writer"
                state[ring, end, "wake-up"] = False
            state[ring, "data"] = state[ring, "backlog"] = ()
        for side in ("host", "worker"):
            state[side, "buffer"] = state[side, "steps"] = ()
        state.update(inbox=(), held=(), began=(), answered=(), revoked=(), crashed=())
        return state

    # What ring.h and ring.pyx do.

    def available(self, state, side, ring, end):
        position = state.load(side, (ring, other(end), "position"))
        own = state[ring, end, "private"]
        return CAPACITY - (own - position) if end == "writer" else position - own

    def publish(self, state, side, ring, end, count):
        state[ring, end, "private"] += count
        state.store(side, (ring, end, "position"), state[ring, end, "private"])
        return [("fence", "waker's fence"), ("check_awake", ring, other(end))]

    def fence(self, state, side, name):
        if name != self.without:
            state.commit(side)

    def check_awake(self, state, side, ring, end):
        if not state.load(side, (ring, end, "awake")):
            return [("exchange_awake", ring, end)]
        return None

    def exchange_awake(self, state, side, ring, end):
        state.commit(side)
        was_awake, state[ring, end, "awake"] = state[ring, end, "awake"], True
        return None if was_awake else [("wake", ring, end)]

    def wake(self, state, side, ring, end):
        state[ring, end, "wake-up"] = True

    def ask_to_wake(self, state, side, ring, end):
        state.store(side, (ring, end, "awake"), False)
        return [("fence", "sleeper's fence")]

    def stay_awake(self, state, side, ring, end):
        state.store(side, (ring, end, "awake"), True)

    def write(self, state, side, ring, *frames):
        state[ring, "backlog"] += frames
        return [("flush", ring, False)]

    def flush(self, state, side, ring, has_asked):
        if not (backlog := state[ring, "backlog"]):
            return None
        if not (count := min(len(backlog), self.available(state, side, ring, "writer"))):
            return None if has_asked else [("ask_to_wake", ring, "writer"), ("flush", ring, True)]
        state[ring, "data"] += backlog[:count]
        state[ring, "backlog"] = backlog[count:]
        return [*self.publish(state, side, ring, "writer", count), ("flush", ring, False)]

    def read(self, state, side, ring):
        if not (count := self.available(state, side, ring, "reader")):
            return None
        frames = state[ring, "data"][state[ring, "reader", "private"] :][:count]
        return [*self.publish(state, side, ring, "reader", count), (f"on_{ring}", *frames)]

    def wait(self, state, side, ring, end):
        return [("ask_to_wake", ring, end), ("recheck", ring, end), ("stay_awake", ring, end)]

    def recheck(self, state, side, ring, end):
        is_ready = self.without != "recheck" and self.available(state, side, ring, end)
        return None if is_ready else [("sleep", ring, end)]

    def sleep(self, state, side, ring, end):
        state[ring, end, "wake-up"] = False

    # The worker.

    def serve(self, state, side):
        if state["replies", "backlog"]:
            return [("wait", "replies", "writer"), ("flush", "replies", False)]
        if not state["inbox"]:
            if self.available(state, side, "requests", "reader"):
                return [("read", "requests")]
            return [("wait", "requests", "reader")]
        frame, state["inbox"] = state["inbox"][0], state["inbox"][1:]
        if frame == PING:
            return [("write", "replies", PING)]
        if self.without == "atomic claim":
            return [("begin", frame, state["unclaimed"] - 1)] if state["unclaimed"] else None
        if not state["unclaimed"]:
            return None
        state["unclaimed"] -= 1
        return [("begin", frame)]

    def on_requests(self, state, side, *frames):
        state["inbox"] += frames

    def begin(self, state, side, task, unclaimed=None):
        if unclaimed is not None:
            state["unclaimed"] = unclaimed
        state["began"] += (task,)
        return [("write", "replies", task)]

    # The host.

    def send(self, state, side, *tasks):
        state["held"] += tasks
        steps = [("grant", len(tasks)), ("write", "requests", *tasks)]
        return steps[::-1] if self.without == "early grant" else steps

    def grant(self, state, side, count):
        state["unclaimed"] += count

    def revoke(self, state, side):
        kept = len(state["held"]) - state["unclaimed"]
        state["revoked"] += state["held"][kept:]
        count, state["unclaimed"], state["held"] = state["unclaimed"], 0, state["held"][:kept]
        if count and not state["is_reaped"] and self.without != "ping":
            state["is_pinged"] = True
            return [("write", "requests", PING)]
        return None

    def poll(self, state, side):
        return [("stay_awake", "replies", "reader"), ("drain",)]

    def drain(self, state, side):
        return [("ask_to_wake", "replies", "reader"), ("read", "replies")]

    def on_replies(self, state, side, *frames):
        for frame in frames:
            if frame == PING:
                state["is_pinged"] = False
            else:
                assert state["held"][:1] == (frame,), "a reply is for the oldest task"
                state["held"], state["answered"] = state["held"][1:], (*state["answered"], frame)

    def reap(self, state, side):
        state["is_reaped"] = True
        return [("drain",), ("revoke",), ("fail_the_rest",)]

    def fail_the_rest(self, state, side):
        state["crashed"], state["held"] = state["held"], ()

    def next_instruction(self, state, side):
        state["script"] += 1
        return [self.script[state["script"] - 1]]

    def host_choices(self, state):
        if state["is_reaped"]:
            return
        if state["is_dead"]:
            yield (("reap",),)
        if state["replies", "reader", "wake-up"]:
            yield ("sleep", "replies", "reader"), ("drain",)
        if state["requests", "backlog"] and state["requests", "writer", "wake-up"]:
            yield ("sleep", "requests", "writer"), ("flush", "requests", False)
        for action, *_ in self.script[state["script"] :][:1]:
            if not (action == "send" and state["is_pinged"]):
                yield (("next_instruction",),)

    # The search.

    def step(self, state, side, steps):
        (name, *arguments), after = steps[0], State(state)
        after[side, "steps"] = (*(getattr(self, name)(after, side, *arguments) or ()), *steps[1:])
        return after

    def successors(self, state):
        for side in ("host", "worker"):
            if state[side, "buffer"]:
                (after := State(state)).commit(side, 1)
                yield after
        for steps in (
            [state["host", "steps"]] if state["host", "steps"] else self.host_choices(state)
        ):
            yield self.step(state, "host", steps)
        steps = state["worker", "steps"] or (("serve",),)
        is_asleep = steps[0][0] == "sleep" and not state[(*steps[0][1:], "wake-up")]
        if not (state["is_dead"] or is_asleep) and len(state["worker", "buffer"]) < 3:
            yield self.step(state, "worker", steps)

    def killed(self, state):
        after = State(state, is_dead=True, inbox=())
        after.commit("worker")  # the kernel has done that much before it reports an exit
        after["worker", "steps"] = ()
        return after

    def check(self):
        """Returns how many states there are."""
        first = self.first_state()
        seen, pending = {first.key()}, deque([first])
        while pending:
            state = pending.pop()
            assert not set(state["revoked"]) & set(state["began"]), "a revoked task never begins"
            if not (following := list(self.successors(state))):
                self.check_at_rest(state)
            for after in following if state["is_dead"] else [*following, self.killed(state)]:
                if (key := after.key()) not in seen:
                    seen.add(key)
                    pending.append(after)
        return len(seen)

    def check_at_rest(self, state):
        assert not state["held"], "no task is left waiting"
        assert state["is_dead"] or state["script"] == len(self.script), "no wake-up is lost"
        published = state["replies", "data"][: state["replies", "writer", "position"]]
        assert set(published) - {PING} == set(state["answered"]), "no reply is lost"
        assert set(state["began"]) <= {*state["answered"], *state["crashed"]}
        assert len(state["crashed"]) <= 1, "only the task that was running fails with its worker"


def other(end):
    return "reader" if end == "writer" else "writer"


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_task_has_one_owner_and_no_wake_up_is_lost(script):
    assert Model(script).check() > 1000


@pytest.mark.parametrize(
    "safeguard",
    ["waker's fence", "sleeper's fence", "recheck", "atomic claim", "early grant", "ping"],
)
def test_the_check_fails_without_any_one_safeguard(safeguard):
    with pytest.raises(AssertionError):
        Model(SCRIPTS[0], without=safeguard).check()

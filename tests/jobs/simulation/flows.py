"""Workflows that a seed writes, and what plain Python would make of them."""

import json
from random import Random

from yatta import ref
from yatta._worker.jobs import JobCall
from yatta.jobs import JobCancelledError, JobFailedError, workflow

WORKFLOW = ref("g", "w")
HABITS = "innocent", "innocent", "innocent", "flaky", "flaky", "poison"


@workflow
def program(flow, kind, label):
    random, outcomes, started = Random(label), [], []
    for place in range(random.randint(1, 4)):
        name, handler = f"{label}.{place}", ref("g", random.choice("abc"))
        habit, is_caught = random.choice(HABITS), random.random() < 0.6
        view = flow.options(max_attempts=2, expires_ms=random.choice([None, None, 5_000]))
        move = random.choice(["run", "run", "start", "map", "nest", "sleep", "receive"])
        try:
            if move == "run":
                outcomes.append(view.run(handler, habit, name))
            elif move == "start":
                started.append(view.start(handler, habit, name))
            elif move == "map":
                outcomes.append(view.map(handler, [[habit, f"{name}.{n}"] for n in range(3)]))
            elif move == "nest" and label.count(".") < 2:
                outcomes.append(flow.run(WORKFLOW, kind, name))
            elif move == "sleep":
                flow.sleep(1_500)
            elif move == "receive":
                outcomes.append(flow.receive("news", timeout_ms=2_000))
        except TimeoutError:
            outcomes.append("late")
        except (JobFailedError, JobCancelledError):
            if not is_caught:
                raise
            outcomes.append("lost")
    return outcomes + [each.result() for each in started[1:]]


def run_workflow(job):
    """As a worker would. Returns its reply, or raises."""
    call = JobCall(program, job.arguments, tuple(job.history), ())
    try:
        result = program(*call.args)
    except BaseException as error:
        return call.reply(None, error, 1 << 20)
    return call.reply(result, None, 1 << 20)


def habit_and_label(arguments):
    args = json.loads(arguments)[0]
    habit, *label = args[0] if isinstance(args[0], list) else args
    return habit, label[0] if label else None


class PlainFlow:
    """Gives each step's outcome at once, from how that step has in fact ended."""

    def __init__(self, row, jobs, events):
        steps = (each for each in jobs.values() if each.parent_id == row.id)
        self._steps = {habit_and_label(each.arguments)[1]: each for each in steps}
        self._events, self.unasked = iter(events), set(self._steps)

    def options(self, **_):
        return self

    def start(self, _, habit, label):
        self.unasked.remove(label)
        return type("Step", (), {"result": lambda _: self._outcome(label)})()

    def run(self, handler, habit, label):
        return self.start(handler, habit, label).result()

    def map(self, handler, items):
        return [each.result() for each in [self.start(handler, *item) for item in items]]

    def sleep(self, _):
        pass

    def receive(self, *_, **__):
        if (value := next(self._events)) is None:
            raise TimeoutError
        return json.loads(value)[0][0]

    def _outcome(self, label):
        if (step := self._steps[label]).state != "done":
            raise JobFailedError("", job=None)
        return json.loads(step.result) if step.handler == "w" else label


def check_workflows(before, after, events_of, seen):
    for row in after.values():
        parent, old = after.get(row.parent_id), before.get(row.id)
        assert parent or row.parent_id is None, "a tree is deleted together"
        assert not (parent and parent.ended_at) or row.ended_at, "no step outlives its workflow"
        assert not (parent and parent.ended_at and not parent.host and row.host)
        if parent and old and old.ended_at and not row.ended_at:
            assert old.generation is not None
            seen["revived"] += 1
        seen["final"] += bool(parent) and row.generation is None
        if row.handler == "w" and row.state == "done" and old and old.state != "done":
            flow = PlainFlow(row, after, events_of(row.id))
            assert json.loads(row.result) == program(flow, *json.loads(row.arguments)[0])
            assert not flow.unasked
            seen["workflow done"] += 1

"""A worker process, faked: it does one small thing each time that it is stepped.

It keeps what makes the real one hard to supervise. Requests and replies wait in pipes, a task is
claimed with an anonymous token, and its two signs of death can come in either order. A distant one
also has a network between it and the host.
"""

from collections import deque

from yatta._core.interface import Exit


class Run:
    """What a worker was sent: one call, or a batch of them."""

    def __init__(self, task, process):
        self.task, self.process = task, process
        self.calls = [each.future for each in task.calls()]
        self.behaviours = {call.behaviour for call in self.calls}


class Process:
    def __init__(self, world, worker, pid):
        self.world, self.worker, self.pid = world, worker, pid
        self.distant = world.distant
        self.lag_s = 0.02 if self.distant else 0.0
        self.network = deque()  # what the host has said that has not reached this machine
        self.requests = deque()
        self.replies = deque()
        self.tokens = 0
        self.unaccounted = 0  # tasks sent that were neither begun nor, as the host knows, revoked
        self.running = {}
        self.asked_to_stop = set()
        self.mounted = set()
        self.begun = 0
        self.exit = None
        self.signs = []  # of its death, that the host has yet to see
        self.exit_seen = False

    # The core's link.

    def send(self, tasks):
        self.world.checks.on_send(self.worker, tasks)
        self.unaccounted += len(tasks)
        self._post(self._receive_tasks, [Run(task, self) for task in tasks])

    def revoke(self):
        if self.exit_seen:
            count, self.unaccounted = self.unaccounted, 0
            return count
        if self.distant:
            return self._post(lambda: self._reply("revoked", self._take_tokens()))
        self.unaccounted -= self.tokens
        return self._take_tokens()

    def ping(self):
        self._post(self.requests.append, ("ping", None))

    def mount(self, subsystem):
        self._post(self.requests.append, ("mount", subsystem))

    def unmount(self, subsystem):
        self._post(self.requests.append, ("unmount", subsystem))

    def stop(self):
        self._post(self.requests.append, ("stop", None))

    def interrupt(self, task):
        assert not any(each.future for each in task.calls()), "only unwanted work is interrupted"
        self._post(self.asked_to_stop.add, task.id)

    def request_stack(self):
        pass

    def request_live_stacks(self):
        pass

    def kill(self):
        self._post(self.die, Exit(signal=9))

    # What happens to it.

    def step(self):
        """Says whether there was anything to do."""
        random = self.world.random
        if self.exit is not None:
            return False
        moving = [run for run in self.running.values() if not self._runs_on(run)]
        can_read = self.requests and (self.worker.multitask or not self.running)
        if self.network and (random.random() < 0.6 or not (can_read or moving)):
            action, arguments = self.network.popleft()
            action(*arguments)
        elif can_read and (random.random() < 0.7 or not moving):
            kind, subject = self.requests.popleft()
            getattr(self, f"_on_{kind}")(subject)
        elif moving:
            self._work(random.choice(moving))
        else:
            return False
        return True

    def die(self, exit):
        if self.exit is None:
            self.exit = exit
            self.running.clear()
            self.signs = self.world.random.sample(["channel", "exit"], 2)

    def vanish(self):
        """Its machine is lost, with whatever was on the way, and nobody can say what had begun."""
        self.die(Exit(trouble="was lost with its node"))
        self.replies.clear()
        self.unaccounted = 0

    def _post(self, action, *arguments):
        if self.distant:
            self.network.append((action, arguments))
        else:
            action(*arguments)

    def _receive_tasks(self, runs):
        self.tokens += len(runs)
        self.requests += [("run", run) for run in runs]

    def _take_tokens(self):
        count, self.tokens = self.tokens, 0
        return count

    def _reply(self, *reply):
        self.replies.append(reply)

    def _on_run(self, run):
        if self.tokens:
            self.tokens -= 1
            self.unaccounted -= 1
            self.begun += 1
            self.world.checks.on_begin(run, self)
            run.began_at = self.world.now
            self.running[run.task.id] = run
            if "importing" in run.behaviours:
                self._reply("import_began", run.task.id)

    def _on_ping(self, _):
        self._reply("pong")

    def _on_mount(self, subsystem):
        if self.world.injects("failed_mount"):
            self._reply("mounted", ImportError("broken"))
        elif self.world.injects("deadly_mount"):
            self.die(Exit(signal=11))
        else:
            self.mounted.add(subsystem)
            self._reply("mounted", None)

    def _on_unmount(self, subsystem):
        self.mounted.discard(subsystem)
        self._reply("mounted", None)

    def _on_stop(self, _):
        self.die(Exit(code=0))

    def _runs_on(self, run):
        unasked = "endless" in run.behaviours and run.task.id not in self.asked_to_stop
        return self.world.work_is_endless and (unasked or "stubborn" in run.behaviours)

    def _work(self, run):
        world, (call, *_) = self.world, run.calls
        asked = run.task.id in self.asked_to_stop
        if "poison" in run.behaviours and world.faults_are_on:
            self.die(Exit(signal=11))
        elif "stream" in run.behaviours and not asked and world.random.random() < 0.6:
            self._reply("item", call)
        else:
            del self.running[run.task.id]
            if "importing" in run.behaviours:
                self._reply("import_ended", run.task.id)
            if world.injects("over_memory_limit"):
                self._reply("over_memory_limit")
            if run.task.route.batching:
                for each in run.calls:
                    each.process = None
                self._reply("batch", run.task, run.began_at, "raises" in run.behaviours)
            else:
                self._reply("result", call, run.began_at, 1e-6 if call.quick else 0.01)

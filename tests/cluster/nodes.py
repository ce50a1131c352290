"""A real Ray cluster of several nodes, on this machine."""

import os
import time
from contextlib import contextmanager, suppress

import psutil
import ray
from ray.cluster_utils import Cluster

SMALL = {"object_store_memory": 200 * 2**20}


class Nodes:
    """The head has no CPU, so every cpu worker is on one of the others."""

    def __enter__(self):
        assert "YATTA_RAY_ISOLATED" in os.environ, "start Ray only through isolate.py"
        head = {"num_cpus": 0, "include_dashboard": False, "resources": {"TPU": 0}, **SMALL}
        self._cluster = Cluster(initialize_head=True, head_node_args=head)
        self.address = self._cluster.address
        self.add(num_cpus=2, licence=1)
        self.add(num_cpus=2)
        return self

    def __exit__(self, *_):
        ray.shutdown()
        self._cluster.shutdown()

    def add(self, num_cpus, **resources):
        return self._cluster.add_node(num_cpus=num_cpus, resources={"TPU": 0, **resources}, **SMALL)

    @contextmanager
    def extra(self, **resources):
        """A node for a test to harm."""
        node = self.add(0, **resources)
        try:
            yield node
        finally:
            for process in processes_of(node):
                with suppress(psutil.Error):
                    process.kill()
            self._cluster.remove_node(node, allow_graceful=False)

    def check_nothing_is_left(self):
        give_up_at = time.monotonic() + 30
        while left := actors_and_workers():
            assert time.monotonic() < give_up_at, left
            psutil.wait_procs(left, timeout=0.1)


def processes_of(node):
    raylet = node.all_processes["raylet"][0].process.pid
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(raylet), *psutil.Process(raylet).children(recursive=True)]
    return []


def actors_and_workers():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if "ray::Relay" in command or "yatta._worker" in command:
                found.append(process)
    return found

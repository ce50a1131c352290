import os

import pytest

from yatta._cores import usable_cores, usable_memory_bytes

V1 = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


def write_cgroups(tmp_path, membership, files):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **tree}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(os.fsencode(text + "\n"))


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/docker/abc", {V1[0]: "400000", V1[1]: "100000"}, 4),
        ("3:cpu,cpuacct:/", {V1[0]: "-1", V1[1]: "100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("nonsense\n\n0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/caf\udce9", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "200000 0"}, 16),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    write_cgroups(tmp_path, membership, files)
    assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "5000"}),
        ("0::/a/b", {"a/memory.high": "5000", "a/memory.max": "6000", "a/b/memory.max": "max"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_memory_follows_the_tightest_cgroup(tmp_path, membership, files):
    assert usable_memory_bytes(tmp_path) > 2**27
    write_cgroups(tmp_path, membership, files)
    assert usable_memory_bytes(tmp_path) == 5000

"""The default thread count follows what the system allows this process."""

import pytest

from circlet.kernels import host_target
from circlet.support import limits

V2 = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "39 36 0:35 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


CASES = {
    "no groups": ("", "", {}, 8),
    "no quota": ("0::/", V2, {"cpu.max": "max 100000"}, 8),
    "at the root": ("0::/", V2, {"cpu.max": "200000 100000"}, 2),
    "half a core": ("0::/", V2, {"cpu.max": "50000 100000"}, 1),
    "above the affinity": ("0::/", V2, {"cpu.max": "1600000 100000"}, 8),
    "a service": ("0::/a.slice/b:c", V2, {"a.slice/b:c/cpu.max": "30000 10000"}, 3),
    "a stricter parent": ("0::/a/b/c", V2, {"a/cpu.max": "2 1", "a/b/c/cpu.max": "4 1"}, 2),
    "a sibling": ("0::/a/b", V2, {"a/c/cpu.max": "1 1"}, 8),
    "v1, no quota": ("2:cpu:/", "", quota("cpu", -1), 8),
    "v1, mounts unknown": ("2:cpu,cpuacct:/a", "", quota("cpu/a", 250000), 3),
    "v1, a parent": (
        "3:cpuset:/other\n2:cpu,cpuacct:/a/b\n0::/a/b",
        f"{CPUSET}\n{V1.format('/')}",
        quota("cpu,cpuacct/a", 200000)
        | quota("cpu,cpuacct/a/b", -1)
        | quota("cpu,cpuacct/other", 100000),
        2,
    ),
    "v1, within a container's own group": (
        "2:cpu,cpuacct:/docker/1f/job",
        V1.format("/docker/1f"),
        quota("cpu,cpuacct", 400000) | quota("cpu,cpuacct/job", 300000),
        3,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_strictest_quota_above_the_process_counts(monkeypatch, tmp_path, case):
    groups, mounts, quotas, cores = CASES[case]
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in quotas.items()}
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limits.usable_cores(tmp_path) == cores


@pytest.mark.parametrize("cores", [1, 3])
def test_the_default_is_a_thread_for_each_usable_core(monkeypatch, cores):
    monkeypatch.setattr("circlet.kernels.target.usable_cores", lambda: cores)
    assert host_target().threads == cores

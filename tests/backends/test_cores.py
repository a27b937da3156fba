"""The count of usable cores follows the affinity, the topology and the cgroup quotas."""

import os

import pytest

from gpullm.backends.cores import usable_cores

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="these are Linux's files")


@pytest.fixture
def count(tmp_path, monkeypatch):
    """On a machine of 16 cores, where CPUs n and n + 16 are one core."""

    def counted(files, allowed=range(32)):
        path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        siblings = {path.format(cpu): f"{cpu % 16},{cpu % 16 + 16}\n" for cpu in range(32)}
        for name, text in (siblings | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(allowed))
        return usable_cores(tmp_path)

    return counted


@pytest.mark.parametrize(("allowed", "cores"), [(range(32), 16), ([0, 1, 16, 17], 2), ([0, 1, 2, 19], 4)])
def test_sibling_threads_count_once(count, allowed, cores):
    assert count({}, allowed) == cores


def test_the_tightest_quota_above_the_process_counts(count):
    quotas = {"jobs/ours/cpu.max": "max 100000\n", "jobs/cpu.max": "250000 100000\n", "cpu.max": "800000 100000\n"}
    files = {f"sys/fs/cgroup/{name}": text for name, text in quotas.items()}
    assert count(files | {"proc/self/cgroup": "0::/jobs/ours\n"}) == 3


@pytest.mark.parametrize(("quota", "cores"), [(-1, 16), (400000, 4), (1000, 1)])
def test_a_container_of_the_first_version_sees_its_group_as_the_root(count, quota, cores):
    files = {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": f"{quota}\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}
    assert count(files | {"proc/self/cgroup": "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n"}) == cores

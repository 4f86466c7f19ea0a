import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import snugfit
from snugfit.spec.sizes import GIB, MIB
from snugfit.system import cores, host

V1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/job\n4:memory:/job/step\n",
    "sys/fs/cgroup/memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": GIB,
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": 900 * MIB,
    "sys/fs/cgroup/memory/job/memory.stat": f"rss 1\ntotal_inactive_file {100 * MIB}\n",
}
# As a container sees it: the path is the host's, but the mount is the container's own group.
V2 = {
    "proc/self/cgroup": "0::/docker/abc\n",
    "sys/fs/cgroup/memory.max": GIB,
    "sys/fs/cgroup/memory.current": 900 * MIB,
    "sys/fs/cgroup/memory.stat": f"anon 1\ninactive_file {60 * MIB}\nactive_file {40 * MIB}\n",
}


def make_root(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n".replace("\n\n", "\n"))
    return root


THROTTLED = V2 | {"sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/memory.high": GIB}
HIDDEN_PARENT = {
    "proc/self/cgroup": "4:memory:/pod/container\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 900 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {GIB}\ntotal_active_file {100 * MIB}\n",
}


@pytest.fixture
def machine(monkeypatch):
    """It has 16 GiB, of which 10 are free and this process holds 300 MiB."""
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GIB, available=10 * GIB))
    monkeypatch.setattr(host, "resident_bytes", lambda: 300 * MIB)


@pytest.mark.parametrize("files", [V1, V2, THROTTLED, HIDDEN_PARENT], ids=["v1", "v2", "high", "hidden parent"])
def test_a_container_bounds_the_limit_less_what_others_hold(tmp_path, machine, files):
    root = make_root(tmp_path, files)
    most = 300 * MIB + int(224 * MIB * host.FREE_SHARE)  # page cache can be reclaimed, so 224 MiB are free
    assert host.limit_bytes(None, root) == most
    assert host.limit_bytes(524 * MIB, root) == 524 * MIB
    for asked in (GIB, 8 * GIB):
        with pytest.warns(UserWarning, match=r"container's RAM \(1.00 GiB\)"):
            assert host.limit_bytes(asked, root) == most


def test_a_process_alone_in_its_container_may_have_all_of_it(tmp_path, machine, recwarn):
    assert host.limit_bytes(GIB, make_root(tmp_path, V2 | {"sys/fs/cgroup/memory.current": 350 * MIB})) == GIB
    assert not recwarn.list


@pytest.mark.parametrize("files", [{}, V2 | {"sys/fs/cgroup/memory.max": "max"}], ids=["none", "unlimited"])
def test_without_a_container_the_machine_bounds_the_limit(tmp_path, machine, files):
    root = make_root(tmp_path, files)
    assert host.limit_bytes(10 * GIB, root) == 10 * GIB
    for asked in (12 * GIB, 800 * GIB):
        with pytest.warns(UserWarning, match=r"machine's RAM \(16.00 GiB\)"):
            assert host.limit_bytes(asked, root) == 300 * MIB + int(10 * GIB * host.FREE_SHARE)


def test_a_plan_never_counts_on_more_than_the_ram(llama):
    ram = host.psutil.virtual_memory().total
    with pytest.warns(UserWarning, match="lowered to what is free"):
        assert snugfit.plan(llama, memory=10 * ram).limit_bytes < ram
    assert snugfit.plan(llama, hardware=f"cpu={10 * ram}").limit_bytes == 10 * ram


def v1_quota(microseconds, mount="cpu,cpuacct"):
    folder = f"sys/fs/cgroup/{mount}/job"
    return V1 | {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("files", "variable", "threads"),
    [
        (V2 | {"sys/fs/cgroup/cpu.max": "250000 100000"}, "", 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, "", 1),
        (V2 | {"sys/fs/cgroup/cpu.max": "900000 100000"}, "", 4),
        (V2 | {"sys/fs/cgroup/cpu.max": "max 100000"}, "", 4),
        (V2 | {"sys/fs/cgroup/cpu.max": "100000 100000"}, "4", 4),
        (v1_quota(300_000), "", 3),
        (v1_quota(300_000, mount="cpu"), "", 3),
        (v1_quota(-1), "", 4),
    ],
)
def test_threads_are_held_to_the_cpu_quota(tmp_path, monkeypatch, request, files, variable, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    torch.set_num_threads(4)
    assert cores.use_threads(None, make_root(tmp_path, files)) == torch.get_num_threads() == threads


def test_a_plan_counts_only_the_threads_that_the_quota_allows(llama, monkeypatch, request):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(host.cgroup, "cpu_quotas", lambda root: [1.5])
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    assert snugfit.plan(llama).hardware.threads == 1

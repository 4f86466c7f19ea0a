import pytest

from snugfit.devices import cpu
from snugfit.spec.sizes import GIB, MIB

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


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_container_bounds_the_limit(tmp_path, monkeypatch, files):
    monkeypatch.setattr(cpu, "resident_bytes", lambda: 300 * MIB)
    root = make_root(tmp_path, files)
    assert cpu.limit_bytes(8 * GIB, root) == GIB
    assert cpu.limit_bytes(512 * MIB, root) == 512 * MIB
    # Page cache can be reclaimed, so 224 MiB are free.
    assert cpu.limit_bytes(None, root) == 300 * MIB + int(224 * MIB * cpu.FREE_SHARE)


@pytest.mark.parametrize("files", [{}, V2 | {"sys/fs/cgroup/memory.max": "max"}], ids=["none", "unlimited"])
def test_without_a_container_the_limit_stands(tmp_path, files):
    assert cpu.limit_bytes(800 * GIB, make_root(tmp_path, files)) == 800 * GIB

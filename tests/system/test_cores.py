import os

import pytest
import torch

import snugfit
from snugfit.system import cores


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


HYPERTHREADS = each_cpu("topology/core_cpus_list", ["0,4", "1,5", "2,6", "3,7"] * 2)
OLD_KERNEL = each_cpu("topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3"])
INTEL_HYBRID = each_cpu("topology/core_cpus_list", ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7]) | {
    "sys/devices/cpu_core/cpus": "0-3"
}
BIG_LITTLE = each_cpu("cpu_capacity", [414] * 4 + [1024] * 4)
THREE_KINDS = each_cpu("cpu_capacity", [250] * 4 + [750] * 3 + [1024])


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(files, allowed=range(8)):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        return tmp_path

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    with cores.restoring_threads():
        yield make


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({}, range(8), 8),
        ({}, [3, 5], 2),
        (HYPERTHREADS, range(8), 4),
        (HYPERTHREADS, [0, 4], 1),
        (HYPERTHREADS, [0, 5, 6], 3),
        (HYPERTHREADS | {"sys/fs/cgroup/cpu.max": "350000 100000"}, range(8), 3),
        (HYPERTHREADS | {"sys/fs/cgroup/cpu.max": "10000 100000"}, range(8), 1),
        (OLD_KERNEL, range(4), 2),
        (INTEL_HYBRID, range(8), 2),
        (INTEL_HYBRID, range(4, 8), 4),
        (BIG_LITTLE, range(8), 4),
        (BIG_LITTLE, range(3), 3),
        (THREE_KINDS, range(8), 4),
        (each_cpu("cpu_capacity", [1024, "", "?", 100]), range(4), 4),
        (each_cpu("topology/core_cpus_list", ["", "?"]), range(2), 2),
    ],
)
def test_the_default_is_a_thread_for_each_fast_physical_core(machine, files, allowed, threads):
    assert cores.default_threads(machine(files, allowed)) == threads


@pytest.mark.parametrize(
    ("asked", "variable", "own", "threads"),
    [(None, "", 8, 4), (None, "", 3, 3), (None, "8", 8, 8), (6, "", 1, 6), (2, "8", 8, 2)],
)
def test_whose_count_wins(machine, monkeypatch, asked, variable, own, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    torch.set_num_threads(own)
    assert cores.use_threads(asked, machine(HYPERTHREADS)) == torch.get_num_threads() == threads


def test_a_plan_counts_the_threads_and_leaves_the_callers_alone(llama):
    before = torch.get_num_threads()
    few, many = (snugfit.plan(llama, threads=threads) for threads in (1, 33))
    assert (few.hardware.threads, many.hardware.threads, torch.get_num_threads()) == (1, 33, before)
    assert many.memory.runtime > few.memory.runtime
    assert snugfit.plan(llama, hardware="cpu=4GiB", threads=5).hardware.threads == 5


def test_a_loaded_model_keeps_its_threads(stored):
    with cores.restoring_threads():
        engine = snugfit.Engine(stored, threads=3)
        snugfit.plan(stored, threads=1)
        assert engine.plan.hardware.threads == torch.get_num_threads() == 3


def test_ranks_share_the_threads(llama):
    assert snugfit.plan(llama, tp=2, threads=6).shares[0].hardware.threads == 3


@pytest.mark.parametrize("threads", [0, -1, 1025, 1.5, True, "2"])
def test_a_bad_count_is_refused(llama, threads):
    with pytest.raises(snugfit.InputError, match="threads must be a whole number from 1 to 1,024"):
        snugfit.plan(llama, threads=threads)

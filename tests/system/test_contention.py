from snugfit.system.contention import ThreadGovernor, queued_seconds

STEP_SECONDS = 0.01


def simulate(free_cores, threads=8):
    """The threads of each step, when `free_cores` gives the cores that other processes leave at each."""
    now = queued = 0.0
    governor, counts = ThreadGovernor(lambda: now, lambda: queued), []
    for free in free_cores:
        counts.append(governor.threads(threads))
        now, queued = now + STEP_SECONDS, queued + max(counts[-1] - free, 0) * STEP_SECONDS
    return counts


def test_an_idle_machine_keeps_every_thread():
    assert set(simulate([8] * 500)) == {8}


def test_threads_give_way_to_busy_processes_and_come_back():
    counts = simulate([6] * 2000 + [8] * 600)
    assert min(counts) == 6
    assert counts[:2000].count(6) > 1900
    assert set(counts[-150:]) == {8}


def test_one_thread_is_always_left():
    assert min(simulate([0] * 100, threads=2)) == 1


def test_waiting_only_grows():
    assert 0 <= queued_seconds() <= queued_seconds()


def test_a_brief_wait_costs_no_thread():
    assert set(simulate(([8] * 50 + [6] * 3) * 10)) == {8}

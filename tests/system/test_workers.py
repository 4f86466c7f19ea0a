import threading
import time
from functools import partial

import pytest
import torch

from snugfit.system.workers import single_threaded_workers, torch_threads


@pytest.fixture(params=[1, 3])
def workers(request):
    with torch_threads(request.param):
        with single_threaded_workers() as found:
            yield found
        assert torch.get_num_threads() == found.count == request.param


def test_jobs_run_at_once_each_on_one_thread_in_the_callers_mode(workers):
    together, seen = threading.Barrier(workers.count), []

    def job():
        together.wait(30)
        seen.append((torch.get_num_threads(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()))

    workers.run([job] * workers.count)
    with torch.inference_mode():
        list(workers.results([job] * workers.count))
    assert seen == [(1, False, False)] * workers.count + [(1, False, True)] * workers.count


def test_results_come_in_order_and_few_are_made_ahead(workers):
    started = []

    def job(index):
        started.append(index)
        time.sleep(0.003 * (index % 3 == 0))
        return index

    for index, result in enumerate(workers.results(partial(job, index) for index in range(20))):
        assert result == index
        assert len(started) <= index + 1 + 2 * workers.count


def test_at_most_so_many_work_at_a_time(workers):
    busy = []

    def job():
        busy.append(1)
        time.sleep(0.002)
        return len(busy), busy.pop()

    assert max(workers.at_most(2).results([job] * 20))[0] <= 2


@pytest.mark.parametrize("way", ["run", "results"])
def test_a_failure_is_raised_once_no_job_is_running(workers, way):
    busy, done = [], []

    def job(index):
        busy.append(1)
        time.sleep(0.002)
        done.append(busy.pop() / (index - 4))

    with pytest.raises(ZeroDivisionError):
        list(getattr(workers, way)(partial(job, index) for index in range(1000)) or ())
    assert not busy
    assert len(done) < 900

from dataclasses import replace

import pytest

from snugfit.planner.quantize_time import format_duration, notice, quantize_seconds
from snugfit.spec.anatomy import OUTER, Anatomy, Param
from snugfit.spec.hardware import Speeds
from snugfit.spec.settings import Recipe

LINEAR = Param("up", (8192, 2048), "bfloat16", "0", "linear")
DENSE = Anatomy("llama", "bfloat16", (LINEAR,), ("0", OUTER), 50_000, 4096)


def seconds(anatomy=DENSE, method="default", mixed=False, training=(), threads=2, int16=False):
    return quantize_seconds(anatomy, Recipe(method), mixed, Speeds(training=dict(training)), threads, int16)


def test_more_work_takes_longer():
    assert seconds(method="rtn") < seconds(method="hqq") < seconds() < seconds(mixed=True) < seconds(method="best")
    assert seconds(replace(DENSE, params=(LINEAR,) * 10)) == pytest.approx(10 * seconds())


def test_a_mixture_pays_for_solving_every_expert_but_for_running_few():
    mixture = replace(DENSE, params=(replace(LINEAR, shape=(64, *LINEAR.shape)),), active_experts=2)
    assert seconds(mixture, "rtn") == pytest.approx(64 * seconds(method="rtn"))
    assert 2 * seconds() < seconds(mixture) < 32 * seconds()


def test_it_follows_the_machine():
    assert seconds(threads=2) / 4 < seconds(threads=8) < seconds(threads=2)
    assert seconds(training={"float32": 50e9}) == pytest.approx(2 * seconds(training={"float32": 100e9}))
    assert seconds(training={"float32": 50e9, "bfloat16": 200e9}) < seconds(training={"float32": 50e9})
    assert seconds(int16=True) < seconds()


def test_the_quick_way_is_named_only_if_it_spares_a_long_wait():
    assert notice(2, "--method rtn", 1) is None
    assert notice(540, "--method rtn", 20) == "Quantizing will take about 9 minutes."
    assert notice(900, "--method rtn", 800) == "Quantizing will take about 15 minutes."
    assert notice(900, "--method rtn", 41).endswith("--method rtn would take about 40 seconds, at a cost in quality.")


def test_durations():
    found = [format_duration(each) for each in (1, 87, 89, 1300, 5900, 9100)]
    assert found == ["5 seconds", "85 seconds", "2 minutes", "20 minutes", "100 minutes", "2.5 hours"]

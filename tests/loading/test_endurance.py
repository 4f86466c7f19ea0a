"""Memory stays flat through long work. Each run has a fresh process, whose resident set is its own doing."""

import gc

import pytest
from faults import Child
from tiny import save_tiny, token_ids

import snugfit
from snugfit.spec.sizes import MIB
from snugfit.system.host import release_memory, resident_bytes

pytestmark = pytest.mark.full


class Gauge(snugfit.Progress):
    """Reads the resident set and counts Python's objects, after a tenth of the tokens or steps and after the last."""

    def __init__(self, total):
        self.total, self.count, self.readings = total, 0, []

    def put(self, *_):
        self.count += 1
        if self.count in (self.total // 10, self.total):
            release_memory(collect=True)
            self.readings.append((resident_bytes(), len(gc.get_objects())))

    trained = put

    def end(self):
        pass


def generate(folder, options):
    gauge, model = Gauge(2000), snugfit.load(folder, context=2048, **options)
    model.generate(token_ids(), max_new_tokens=2000, do_sample=True, eos_token_id=None, streamer=gauge)
    return gauge.readings


def train(folder, data, output, options):
    gauge, one = Gauge(200), {"device": "cpu", "tp": 1, "pp": 1, "dp": 1}
    snugfit.train(folder, data, output, steps=200, batch=2, save_every=20, progress=gauge, **one, **options)
    return gauge.readings


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """One token's logits are 78 KiB, so keeping anything of each token or step would show."""
    save_tiny(
        folder := tmp_path_factory.mktemp("long"), num_hidden_layers=2, vocab_size=20_000, max_position_embeddings=2048
    )
    return folder


def check_flat(readings):
    (early_bytes, early_objects), (late_bytes, late_objects) = readings
    assert late_bytes - early_bytes < 3 * MIB
    assert late_objects - early_objects < 150


@pytest.mark.parametrize("options", [{"bits": 4, "method": "rtn"}, {"bits": None}], ids=["fused", "dense"])
def test_two_thousand_tokens(long, options):
    check_flat(Child(generate, long, options).result())


@pytest.mark.parametrize(
    "options", [{"bits": 4, "method": "rtn"}, {"task": "full", "offload": "disk"}], ids=["lora", "full"]
)
def test_two_hundred_steps(long, pairs, tmp_path, options):
    check_flat(Child(train, long, pairs, tmp_path / "out", options).result())

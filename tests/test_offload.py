from concurrent.futures import ThreadPoolExecutor
from threading import current_thread

import pytest
import torch
from checks import generated_logits, load_with, logits, relative_error
from tiny import save_tiny, tiny_model, token_ids

from snugfit import InputError
from snugfit.spec import anatomy
from snugfit.store.reader import Store


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that even a tiny matrix is read in several."""
    monkeypatch.setattr(anatomy, "SLAB_BYTES", 1024)


@pytest.fixture
def reads(monkeypatch):
    """(name, expert, thread) of every slab read from a store."""
    log, read_slab = [], Store.read_slab

    def logged(self, param, expert, *args):
        log.append((param.name, expert, current_thread().name))
        return read_slab(self, param, expert, *args)

    monkeypatch.setattr(Store, "read_slab", logged)
    return log


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_streamed_output_is_identical(stored, slots):
    resident, streamed = load_with(stored), load_with(stored, tier="streamed", slots=slots)
    for run in (logits, generated_logits, logits):
        assert torch.equal(run(streamed), run(resident))


def test_an_unquantized_checkpoint_streams_too(llama):
    assert relative_error(logits(load_with(llama, tier="streamed", bits="none")), logits(tiny_model("llama"))) < 1e-5


def test_all_but_the_embedding_is_read_ahead(stored, reads):
    logits(load_with(stored, tier="streamed"))
    assert {name for name, _, thread in reads if thread == "MainThread"} == {"model.embed_tokens.weight"}
    assert len({name for name, *_ in reads}) == 2 + 4 * 7


def test_only_the_chosen_experts_are_read(tmp_path, reads):
    save_tiny(tmp_path / "moe", "mixtral")
    logits(load_with(tmp_path / "moe", tier="streamed", bits=4, method="rtn"), token_ids(length=1))
    assert len({expert for name, expert, _ in reads if name == "model.layers.0.mlp.experts.down_proj"}) == 2


def test_any_order_of_use_is_right(stored):
    resident, streamed = load_with(stored), load_with(stored, tier="streamed")
    x = torch.randn(3, 64)
    with torch.no_grad():
        for index in (3, 3, 0, 2, 1):
            assert torch.equal(streamed.model.layers[index].mlp(x), resident.model.layers[index].mlp(x))


def test_threads_can_share_a_streamed_model(stored):
    model = load_with(stored, tier="streamed")
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(found, logits(load_with(stored))) for found in pool.map(logits, [model] * 3))


def test_a_failed_read_is_reported_and_recovered_from(stored, own):
    path = own(stored) / "weights-00002.safetensors"
    model, data = load_with(path.parent, tier="streamed"), path.read_bytes()
    path.write_bytes(data[:5000])
    with pytest.raises(InputError, match="cut short"):
        logits(model)
    path.write_bytes(data)
    assert torch.equal(logits(model), logits(load_with(stored)))

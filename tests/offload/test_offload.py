import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import current_thread

import pytest
import torch
from checks import generated_logits, load_with, logits, relative_error
from tiny import save_tiny, tiny_model, token_ids
from torch.nn.functional import linear

import snugfit
from snugfit import InputError
from snugfit.formats.stored.reader import DirectReader
from snugfit.io.tensors import OpenFile
from snugfit.loading.assembly import prepare
from snugfit.loading.planning import plan_here
from snugfit.spec import anatomy
from snugfit.spec.options import parse_options
from snugfit.spec.progress import QUIET


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that even a tiny matrix is read in several."""
    monkeypatch.setattr(anatomy, "SLAB_BYTES", 1024)


WAYS = {
    "page cache": {},
    "reader threads": {"page_cache": False},
    "kernel": {"page_cache": False, "changes": {"kept_grids": True}},
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture
def reads(monkeypatch):
    """(name, expert, thread) of every slab read past the page cache, in Python."""
    log, read_slab = [], DirectReader.read_slab

    def logged(self, param, expert, *args):
        log.append((param.name, expert, current_thread().name))
        return read_slab(self, param, expert, *args)

    monkeypatch.setattr(DirectReader, "read_slab", logged)
    return log


@pytest.mark.sample(4)
@pytest.mark.parametrize("slots", [1, 2, 8])
def test_streamed_output_is_identical(stored, slots, way):
    resident, streamed = load_with(stored), load_with(stored, tier="streamed", slots=slots, **way)
    for run in (logits, generated_logits, logits):
        assert torch.equal(run(streamed), run(resident))


def test_an_unquantized_checkpoint_streams_too(llama):
    assert relative_error(logits(load_with(llama, tier="streamed", bits="none")), logits(tiny_model("llama"))) < 1e-5


def test_all_but_the_embedding_is_read_ahead(stored, reads):
    logits(load_with(stored, tier="streamed", page_cache=False))
    assert {name for name, _, thread in reads if thread == "MainThread"} == {"model.embed_tokens.weight"}
    assert len({name for name, *_ in reads}) == 2 + 4 * 7


def test_only_the_chosen_experts_are_read(tmp_path, reads):
    save_tiny(tmp_path / "moe", "mixtral")
    model = load_with(tmp_path / "moe", tier="streamed", bits=4, method="rtn", page_cache=False)
    reads.clear()  # of the trial at load
    logits(model, token_ids(length=1))
    assert len({expert for name, expert, _ in reads if name == "model.layers.0.mlp.experts.down_proj"}) == 2


@pytest.mark.parametrize("bits", [4, "none"])
def test_the_busiest_experts_stay_in_memory(tmp_path, reads, bits):
    save_tiny(tmp_path / "moe", "mixtral")
    name, options = "model.layers.0.mlp.experts.down_proj", {"bits": bits, "method": "rtn"}
    resident = load_with(tmp_path / "moe", **options)
    pooled = load_with(tmp_path / "moe", "streamed", changes={"kept_experts": {name: 2}}, page_cache=False, **options)
    assert relative_error(logits(pooled), logits(resident)) <= 1e-5 * (bits == "none")
    x, stacks = torch.randn(1, 96), [model.get_parameter(name) for model in (pooled, resident)]
    for busy in ({0, 3}, {1, 3}):
        for expert in [*busy] * 400 + [2]:
            linear(x, stacks[0][expert])
        reads.clear()
        assert all(torch.allclose(*(linear(x, stack[e]) for stack in stacks), atol=1e-5) for e in range(4))
        assert bits == "none" or {expert for read, expert, _ in reads if read == name} == {0, 1, 2, 3} - busy


def test_the_kernel_reads_ahead_by_itself(stored, reads):
    logits(load_with(stored, tier="streamed", **WAYS["kernel"]))
    assert {name for name, *_ in reads} == {"model.embed_tokens.weight"}


def test_a_file_system_without_direct_reads_is_named(stored, monkeypatch):
    monkeypatch.setattr(OpenFile, "direct", None)
    with pytest.warns(UserWarning, match="cannot bypass the page cache"):
        model = load_with(stored, tier="streamed", **WAYS["kernel"])
    assert torch.equal(logits(model), logits(load_with(stored)))


def test_any_order_of_use_is_right(stored, way):
    resident, streamed = load_with(stored), load_with(stored, tier="streamed", **way)
    x = torch.randn(3, 64)
    with torch.no_grad():
        for index in (3, 3, 0, 2, 1):
            assert torch.equal(streamed.model.layers[index].mlp(x), resident.model.layers[index].mlp(x))


def test_threads_can_share_a_streamed_model(stored, way):
    model = load_with(stored, tier="streamed", **way)
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(found, logits(load_with(stored))) for found in pool.map(logits, [model] * 3))


def test_a_failed_read_is_reported_and_recovered_from(stored, own, way):
    path = own(stored) / "weights-00002.safetensors"
    model, data = load_with(path.parent, tier="streamed", **way), path.read_bytes()
    path.write_bytes(data[:5000])
    with pytest.raises(InputError, match="cut short"):
        logits(model)
    path.write_bytes(data)
    assert torch.equal(logits(model), logits(load_with(stored)))


def test_a_resident_model_is_mapped_or_copied_and_outlives_its_files(stored, own):
    folder = own(stored)
    copied = snugfit.load(folder, page_cache=False)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    mapped = snugfit.load(folder)
    assert str(folder) in Path("/proc/self/maps").read_text()
    shutil.rmtree(folder)
    assert torch.equal(logits(mapped), logits(copied))


def test_a_mapping_ends_with_its_model_though_the_store_stays_open(stored, own):
    """`eval` loads two models in turn."""
    load = prepare(plan_here(folder := own(stored), parse_options()), QUIET)
    logits(load().model)
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()

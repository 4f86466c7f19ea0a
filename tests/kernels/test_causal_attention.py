"""The compiled causal attention, against torch's in float64."""

import pytest
import torch
from checks import relative_error
from torch.nn.functional import scaled_dot_product_attention
from tuning import train

from snugfit.kernels.cpu import causal_attention, native

each_kernel = pytest.mark.parametrize("kernel", native.INSTRUCTION_SETS[:-1])
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}


def operands(batch, heads, key_heads, tokens, size, dtype=torch.float32):
    """Queries, keys, values and the result's gradient, each with other strides."""
    torch.manual_seed(tokens)
    query = torch.randn(batch, tokens, heads, size + 3)[..., :size].transpose(1, 2)
    key, value = torch.randn(batch, key_heads, tokens, size), torch.randn(batch, tokens, key_heads, size)
    return [each.to(dtype) for each in (query, key, value.transpose(1, 2), torch.randn(batch, heads, size, tokens).mT)]


def both_passes(attend, *tensors):
    inputs = [each.detach().requires_grad_() for each in tensors[:3]]
    out = attend(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, tensors[3])


def compiled(kernel, tensors, scale=None):
    return both_passes(lambda *inputs: causal_attention.attend(*inputs, scale, kernel), *tensors)


def reference(tensors, scale=None):
    def attend(*inputs):
        return scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True)

    return both_passes(attend, *(each.double() for each in tensors))


@each_kernel
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_both_passes_are_torchs(kernel, dtype):
    shapes = [(1, 2, 2, 2, 16), (2, 6, 2, 63, 48), (1, 3, 1, 64, 64), (2, 2, 2, 65, 112), (1, 4, 2, 230, 256)]
    for shape, scale in zip(shapes, (None, 0.3, None, 1 / 64, None), strict=True):
        tensors = operands(*shape, dtype)
        for found, expected in zip(compiled(kernel, tensors, scale), reference(tensors, scale), strict=True):
            assert found.dtype == dtype
            assert relative_error(found.double(), expected) < TOLERANCES[dtype], shape


@each_kernel
@pytest.mark.parametrize("offset", [-12, 12])
def test_scores_far_from_zero_do_not_overflow(kernel, offset):
    query, key, *others = operands(1, 2, 1, 101, 16)
    tensors = query + 12, key + offset, *others
    for found, expected in zip(compiled(kernel, tensors), reference(tensors), strict=True):
        assert relative_error(found.double(), expected) < 2e-3


@each_kernel
@pytest.mark.parametrize("spoiled", range(3))
def test_a_nan_reaches_the_result(kernel, spoiled):
    tensors = operands(1, 1, 1, 70, 16)
    tensors[spoiled][0, 0, 3, 5] = torch.nan
    assert compiled(kernel, tensors)[0][0, 0, 3].isnan().any()


@each_kernel
def test_the_count_of_threads_changes_no_bit(kernel):
    tensors, before, found = operands(2, 6, 2, 150, 32), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(compiled(kernel, tensors))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


def test_other_shapes_are_not_taken():
    query, key, value, turned = operands(1, 4, 2, 8, 16)
    assert causal_attention.takes(query, key, value)
    others = [
        (query[:, :3], key, value),
        (query[:, :, :4], key, value),
        (query, key, value.half()),
        (turned, key, value),
    ]
    others += [operands(1, 2, 2, 8, size)[:3] for size in (24, 272)]
    assert not any(causal_attention.takes(*each) for each in others)


@pytest.mark.skipif(len(native.INSTRUCTION_SETS) < 2, reason="needs the compiled kernel")
def test_training_takes_it_in_recomputed_blocks_too(llama, pairs, tmp_path, monkeypatch):
    passes, run = [], causal_attention._run
    monkeypatch.setattr(causal_attention, "_run", lambda *call: passes.append(call[2] is not None) or run(*call))
    train(llama, pairs, tmp_path / "out", steps=1, batch=1, recompute=True)
    assert passes.count(False) >= 2 * passes.count(True) > 0

import copy

import pytest
import torch
from checks import dequantized, logits, relative_error
from tiny import tiny_config, tiny_model, token_ids
from torch import nn
from transformers import T5ForConditionalGeneration, ViTForImageClassification

import snugfit
from snugfit import InputError
from snugfit.weights.weight_tensor import WeightTensor


def vit():
    pixels = torch.randn(4, 3, 32, 32)
    return ViTForImageClassification(tiny_config("vit", image_size=32, num_labels=20)), lambda m: m(pixels).logits


def t5():
    model = T5ForConditionalGeneration(tiny_config("t5", d_kv=16, is_encoder_decoder=True, is_decoder=False))
    return model, lambda m: m(token_ids(4), decoder_input_ids=token_ids(4)).logits


def torch_encoder():
    x = torch.randn(4, 20, 64)
    return nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), lambda m: m(x)


def experts():
    return tiny_model("gpt_oss", num_experts_per_tok=4), logits  # all of them: a changed choice would be a jump


def conv1d():
    return tiny_model("gpt2"), logits


@pytest.mark.parametrize("make", [vit, t5, torch_encoder, experts, conv1d])
@pytest.mark.parametrize("method", ["default", "best"])
def test_any_module_is_quantized_in_place(make, method):
    torch.manual_seed(0)
    module, run = make()
    original = copy.deepcopy(module.eval())
    assert snugfit.quantize_module(module, 6, method=method, calibrate=run if method == "best" else None) is module
    report = module.snugfit_report
    assert sum(report.weights_by_bits.values()) > 0.6 * sum(param.count for param in report.params)
    assert all(isinstance(module.get_parameter(p.name), WeightTensor) == bool(p.scheme) for p in report.params)
    with torch.no_grad():
        assert relative_error(run(module), run(dequantized(original, module))) < 1e-3
        assert 0 < relative_error(run(module), run(original)) < 0.2


def test_a_failure_leaves_the_module_as_it_was():
    module = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    module[1].weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match=r"1\.weight holds NaN"):
        snugfit.quantize_module(module)
    assert not isinstance(module[0].weight, WeightTensor)


def test_what_cannot_be_quantized_is_refused():
    with pytest.raises(InputError, match="no linear layer"):
        snugfit.quantize_module(nn.Conv2d(8, 8, 3))
    with pytest.raises(InputError, match="quantized already"):
        snugfit.quantize_module(snugfit.quantize_module(nn.Linear(64, 64)))
    with pytest.raises(InputError, match="needs calibrate"):
        snugfit.quantize_module(nn.Linear(64, 64), method="best")

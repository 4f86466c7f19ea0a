"""The gradients of an adapter on experts, beside PEFT's on the dequantized model in float32. Prints JSON.

python benchmarks/expert_gradients.py ADAPTER TEXT WORK
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import snugfit
from snugfit.training.optimizer import Optimizer

CHARACTERS = 1200


def keep_gradients(optimizer: Optimizer, *_: float) -> None:
    """In place of a step, so that the gradients are saved as an adapter, in PEFT's layout."""
    for trained in optimizer.tensors:
        for piece in trained.pieces:
            trained.set_weights(piece, trained.read_gradient(piece))


def adapter_tensors(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [tensor for name, tensor in model.named_parameters() if "lora_" in name]


def adapted(base: Path, adapter: Path, dtype: torch.dtype) -> torch.nn.Module:
    return PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base, dtype=dtype), adapter, is_trainable=True
    )


def flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradients(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return flat(tensor.grad for tensor in adapter_tensors(model))


def main(adapter: Path, text: Path, work: Path) -> dict[str, float]:
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    packed = snugfit.quantize(base, work / "packed", bits=4, dtype="float32").path
    dense, passage = snugfit.export(packed, work / "dense", "hf").path, text.read_text()[:CHARACTERS].strip()
    (data := work / "passage.jsonl").write_text(json.dumps({"text": passage}))
    sources = {"4 bits": packed, "dequantized": dense}
    options = {"adapter": adapter, "force_adapter": True, "steps": 1, "batch": 1, "dtype": "float32", "device": "cpu"}
    with mock.patch.object(Optimizer, "step", keep_gradients):
        for name, source in sources.items():
            snugfit.train(source, data, work / name, **options | ({"bits": "none"} if source == dense else {}))
    tokenizer = AutoTokenizer.from_pretrained(dense)
    ids = torch.tensor([[*tokenizer(passage).input_ids, tokenizer.eos_token_id]])
    found = {name: flat(adapter_tensors(adapted(dense, work / name, torch.float32))) for name in sources}
    found["bfloat16"], expected = (gradients(adapted(dense, adapter, t), ids) for t in (torch.bfloat16, torch.float32))
    return {name: float((own - expected).norm() / expected.norm()) for name, own in found.items()}


if __name__ == "__main__":
    print(json.dumps(main(*map(Path, sys.argv[1:]))))

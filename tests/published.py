"""Tiny checkpoints with layers that other tools' own libraries have packed: see fixtures/quantized/make.py."""

import json
from pathlib import Path

from checks import edit_json
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import save_tiny

FIXTURES = Path(__file__).parent / "fixtures" / "quantized"


def published(folder, name, change=None):
    """A checkpoint with the fixture's layers, and the model that has their values."""
    model = save_tiny(folder, intermediate_size=128).requires_grad_(False)
    tensors, own = load_file(folder / "model.safetensors"), load_file(FIXTURES / f"{name}.safetensors")
    for key in [key for key in own if key.startswith("expected.")]:
        model.get_parameter(name_of := key.removeprefix("expected.")).data = own.pop(key)
        del tensors[name_of]
    save_file(tensors | own | (change(own) if change else {}), folder / "model.safetensors")
    with safe_open(FIXTURES / f"{name}.safetensors", "pt") as file:
        edit_json(folder / "config.json", quantization_config=json.loads(file.metadata()["settings"]))
    return model

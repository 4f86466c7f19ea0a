"""What the tests of exports share: adapters from PEFT, and a real llama.cpp."""

import json
import shutil
import subprocess
import warnings

import numpy as np
import pytest
import torch
from checks import dense_state
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import snugfit

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp's programs on PATH")


def export(*arguments, **options):
    """Without the warning for each change, since the tests look at the changes themselves."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return snugfit.export(*arguments, **options)


def save_adapter(base, folder, targets="all-linear"):
    torch.manual_seed(2)
    config = LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
        model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def as_stock(original, stored, **options):
    """A plain float32 model with the weights that snugfit runs."""
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32, attn_implementation="eager")
    model.load_state_dict(dense_state(snugfit.load(stored, dtype="float32", **options)))
    return model.requires_grad_(False)


def llama_cpp(program, *arguments):
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, check=False, timeout=600)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result


def llama_cpp_tokens(model, text):
    (path := model.with_suffix(".txt")).write_bytes(text.encode())
    output = llama_cpp("llama-tokenize", "-m", model, "-f", path, "--ids", "--no-escape", "--log-disable").stdout
    return json.loads(output.splitlines()[-1])


def llama_cpp_predictions(model, text, context):
    """The first window's tokens, and log-probabilities after each token of its second half but the last."""
    (path := model.with_suffix(".txt")).write_bytes(text.encode())
    saved, exact = model.with_suffix(".logits"), ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1)
    options = "-c", context, "-b", context, "--chunks", 1, "--kl-divergence-base", saved, *exact
    llama_cpp("llama-perplexity", "-m", model, "-f", path, *options)
    data = saved.read_bytes()
    vocab_size = int(np.frombuffer(data, np.int32, 1, 12)[0])
    ids = np.frombuffer(data, np.int32, context, 20)
    # Each row is a float32 scale and minimum, and then 16 bits for each token.
    rows = np.frombuffer(data, np.uint16, offset=20 + 4 * context).reshape(context // 2 - 1, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T[..., None]
    return torch.tensor(ids[None]).long(), torch.tensor(rows[:, 4 : 4 + vocab_size] * scale + least)

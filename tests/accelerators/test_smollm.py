"""SmolLM2-135M-Instruct as published, against the host's greedy tokens."""

import gc

import pytest
import torch
from checks import within_plan
from transformers import AutoModelForCausalLM, AutoTokenizer

import snugfit
from snugfit.backends.registry import backend_for

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 7  # the eighth is an exact tie in bfloat16, which any two processors may break differently


@pytest.fixture(scope="module")
def prompt():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    return AutoTokenizer.from_pretrained(NAME).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )


def greedy(model, prompt):
    inputs = {name: tensor.to(model.device) for name, tensor in prompt.items()}
    return model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False).tolist()


@pytest.fixture(scope="module")
def expected(prompt):
    return greedy(AutoModelForCausalLM.from_pretrained(NAME), prompt)


@pytest.mark.full
def test_split_over_every_device(kind, prompt, request):
    model = snugfit.load(NAME, device=kind, context=256)
    plan = model.snugfit_plan
    assert greedy(model, prompt) == request.getfixturevalue("expected")
    assert sum(bool(stage.blocks) for stage in plan.accelerators) == backend_for(kind).count()
    assert within_plan(plan)


def test_on_a_device_a_third_of_its_size(kind, prompt, request):
    gc.collect()
    backend, device = backend_for(kind), torch.device(kind, 0)
    limit = snugfit.plan(NAME, device="cpu", bits="none").anatomy.weight_bytes // 3
    limit += backend.allocated_bytes(device) + backend.workspace_bytes  # the vendor's libraries are extra
    model = snugfit.load(NAME, device=device, memory=limit, bits="none")
    assert greedy(model, prompt) == request.getfixturevalue("expected")
    assert model.snugfit_plan.pinned
    assert within_plan(model.snugfit_plan)

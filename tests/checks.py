"""Ways to load a model and compare it with a plain one."""

import copy
import json
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from tiny import tiny_config, tiny_image_text_model, tiny_model, token_ids
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, LogitsProcessorList

import snugfit
from snugfit.backends.survey import measured_peaks
from snugfit.engine.load import engine_parts, with_engine
from snugfit.engine.sampler import Sampler
from snugfit.engine.sequence import Sequence
from snugfit.kernels import verification
from snugfit.kernels.cpu import native
from snugfit.loading.assembly import prepare
from snugfit.loading.planning import plan_here
from snugfit.planner.accelerators import all_in_tier
from snugfit.spec.options import parse_options
from snugfit.spec.progress import QUIET
from snugfit.weights.weight_tensor import WeightTensor


def load_with(folder, tier=None, slots=4, changes=None, **options):
    """As snugfit.load, but with every matrix in `tier`, streamed or pinned, however small the model."""
    planned = plan_here(folder, parse_options(**options))
    plan = all_in_tier(planned.plan, tier, slots) if tier else planned.plan
    page_cache = options.get("page_cache", True)
    planned = replace(planned, plan=replace(plan, page_cache=page_cache, **changes or {}))
    return with_engine(planned, prepare(planned, QUIET)())


def dense_state(model):
    return {name: t.dequantize() if isinstance(t, WeightTensor) else t for name, t in model.state_dict().items()}


def dequantized(original, quantized):
    """A copy of the stock model with the quantized one's weights."""
    dense = copy.deepcopy(original)
    dense.load_state_dict(dense_state(quantized))
    return dense


def relative_error(found, expected):
    return verification.relative_error(found.cpu(), expected.cpu())


def logits(model, ids=None):
    with torch.no_grad():
        return model(input_ids=token_ids() if ids is None else ids).logits


def generated_logits(model, steps=4):
    """Of a prompt and then of fixed tokens, one at a time through the cache."""
    ids = token_ids(length=20 + steps).to(model.device)
    result = model.generate(
        ids[:, :20],
        attention_mask=torch.ones_like(ids[:, :20]),
        max_new_tokens=steps,
        do_sample=False,
        eos_token_id=None,
        forced_eos_token_id=None,
        prefix_allowed_tokens_fn=lambda _, so_far: [int(ids[0, min(len(so_far), 19 + steps)])],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits).cpu()


def engine_logits(model, neighbours=0):
    """As `generated_logits`, from the engine, while `neighbours` of other lengths come and go."""
    ids, seen, core = token_ids(length=24)[0].tolist(), [], engine_parts(model).core

    def force(so_far, scores):
        seen.append(scores[0].clone())
        return torch.nn.functional.one_hot(torch.tensor([ids[so_far.shape[1]]]), scores.shape[1]).to(scores)

    def start(tokens, length, processor):
        greedy = SimpleNamespace(do_sample=False)
        core.submit(
            sequence := Sequence(
                tokens,
                length,
                Sampler(greedy, processor and LogitsProcessorList([processor]), 0, model.device, None),
                stop,
            )
        )
        return sequence

    def stop(token):
        return False

    others = [start(ids[::-1][: 3 + 20 * n], 9 + 24 * n, None) for n in range(neighbours)]
    for sequence in (start(ids[:20], 24, force), *others):
        core.run_until(sequence)
        assert sequence.error is None, sequence.error
    return torch.stack(seen).cpu()


def check_family(family, folder, original=None):
    """Plans, quantizes, and runs resident and streamed. Returns the quantizer's report."""
    original = original or tiny_model(family)
    original.save_pretrained(folder / "original")
    if type(original.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:  # only the multimodal config around it is
        tiny_config(family).save_pretrained(folder / "original")
    assert snugfit.plan(folder / "original", context=64).fits
    report = snugfit.quantize(folder / "original", folder / "stored", bits=8, group_size=32, device="cpu")
    # Prompts go in chunks of 8, so that they cross the cache as long ones do.
    resident = load_with(folder / "stored", device="cpu", context=64, forward_tokens=8)
    streamed = load_with(folder / "stored", device="cpu", context=64, forward_tokens=8, tier="streamed")
    if type(resident) is not type(original):
        original = _text_part(original, resident)
    expected = original.state_dict()
    for name, tensor in dense_state(resident).items():
        assert relative_error(tensor, expected[name]) < 0.02, f"{name} is not the checkpoint's"
    dense = dequantized(original, resident)
    for run in (logits, generated_logits):
        found = run(resident)
        assert (error := relative_error(found, run(dense))) < 2e-3, f"{run.__name__} differ from dense by {error:.2g}"
        assert torch.equal(run(streamed), found), f"{run.__name__} differ when streamed"
    assert (error := relative_error(engine_logits(resident), generated_logits(dense)[:, 0])) < 2e-3, (
        f"the engine's logits differ by {error:.2g}"
    )
    together = engine_logits(load_with(folder / "stored", device="cpu", context=64, forward_tokens=8, batch=3), 2)
    assert (error := relative_error(together, engine_logits(resident))) < 2e-3, f"batched, it is off by {error:.2g}"
    return report


def check_image_text(family, folder):
    """Text through an image-text family: unquantized, and quantized in the engine. Returns the quantizer's report."""
    (original := tiny_image_text_model(family)).save_pretrained(folder / "original")
    options, expected = {"device": "cpu", "context": 64, "forward_tokens": 8}, logits(original, token_ids(length=24))
    model = snugfit.load(folder / "original", bits="none", **options)
    assert (error := relative_error(generated_logits(model)[:, 0], expected[0, 19:23])) < 2e-3, f"off by {error:.2g}"
    assert (error := relative_error(engine_logits(model), expected[0, 19:23])) < 2e-3, (
        f"the engine is off by {error:.2g}"
    )
    report = snugfit.quantize(folder / "original", folder / "stored", bits=8, group_size=32, device="cpu")
    resident, streamed = (load_with(folder / "stored", tier, batch=3, **options) for tier in (None, "streamed"))
    assert torch.equal(engine_logits(streamed), engine_logits(resident)), "it differs when streamed"
    assert (error := relative_error(engine_logits(resident, 2), expected[0, 19:23])) < 0.2, f"8 bits lose {error:.2g}"
    return report


def check_export(folder):
    """Of what `check_family` stored: stock transformers loads the same weights, and gets the same logits."""
    snugfit.export(folder / "stored", folder / "exported", "hf")
    stock, problems = AutoModelForCausalLM.from_pretrained(folder / "exported", output_loading_info=True)
    assert not any(problems.values()), f"exported, it has {problems}"
    own = load_with(folder / "stored", device="cpu", context=64, forward_tokens=8)
    expected = stock.state_dict()
    for name, tensor in dense_state(own).items():
        assert relative_error(tensor, expected[name]) < 1e-6, f"{name} is exported wrongly"
    assert (error := relative_error(logits(own), logits(stock))) < 2e-3, f"exported, it is off by {error:.2g}"


def check_split(stored, kind):
    """Over every device of a kind, resident and from pinned memory, against the host's torch path."""
    options = {"context": 64, "forward_tokens": 8}
    with mock.patch.object(native, "INSTRUCTION_SETS", ()), warnings.catch_warnings(action="ignore"):
        expected = generated_logits(load_with(stored, device="cpu", **options))
    for tier in (None, "pinned"):
        model = load_with(stored, tier, device=kind, **options)
        assert (error := relative_error(generated_logits(model), expected)) < 1e-3, f"split, it is off by {error:.2g}"
        assert (error := relative_error(engine_logits(model), expected[:, 0])) < 1e-3, (
            f"the engine is off by {error:.2g}"
        )
        assert tier or within_plan(model.snugfit_plan)


def within_plan(plan):
    measured = measured_peaks(plan.accelerator_peaks)
    for stage in plan.accelerators:
        assert measured[stage.name] <= stage.peak_bytes <= stage.limit_bytes, (measured, stage.name, stage.memory)
    return bool(plan.accelerators)


def _text_part(whole, like):
    part = type(like)(whole.config.get_text_config()).eval()
    found = {name.replace("language_model.", ""): tensor for name, tensor in whole.state_dict().items()}
    part.load_state_dict({name: found[name] for name in part.state_dict()})
    return part


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(*arguments):
    """The command line of a separate snugfit process."""
    return [sys.executable, "-m", "snugfit", *map(str, arguments)]

"""Ways to train a tiny model, and plain references to compare that with."""

import json
from dataclasses import replace
from unittest import mock

import torch
from checks import relative_error
from peft import PeftModel
from safetensors.torch import load_file
from tiny import tiny_tokenizer
from transformers import AutoModelForCausalLM

import snugfit
from snugfit.planner.accelerators import all_in_tier
from snugfit.spec.training import StateTiers
from snugfit.spec.tuning import Schedule
from snugfit.training import run
from snugfit.training.optimizer import Optimizer
from snugfit.training.tokens import shuffled

PAIRS = [("Hi", "Yo"), ("Why is the sky blue?", "Air scatters short waves most of all, and so on."), ("2+2", "4")]
PAIRS += [("A long question with a short answer", "No"), ("Name a bird", "A wren"), ("b", "Some more words")]
SETTINGS = {"steps": 4, "batch": 3, "lr": 3e-3, "warmup": 2, "weight_decay": 0.1, "clip": 0.5, "dtype": "float32"}
DROPOUT = {"llama": {"attention_dropout": 0.2}, "mixtral": {"attention_dropout": 0.2}}  # GPT-2 has its own
NO_DROPOUT = {"gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}}


def write_pairs(path, pairs=PAIRS):
    path.write_text("".join(json.dumps({"prompt": asked, "completion": answer}) + "\n" for asked, answer in pairs))
    return path


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def train(model, data, output, tier=None, state_tiers=None, changes=None, **options):
    """As snugfit.train, with a frozen base in `tier`, trained matrices in `state_tiers`, and a changed layout."""
    plan_for = run.plan_for

    def planned(*arguments):
        made = plan_for(*arguments)
        plan = all_in_tier(made.plan, tier, 3) if tier else made.plan
        kept = dict(plan.training.state_tiers)
        for param in plan.anatomy.params if state_tiers else ():
            if param.name in kept and kept[param.name].gradient:
                movable = param.is_matrix and options.get("task") == "full"
                kept[param.name] = state_tiers if movable else StateTiers(moments=state_tiers.moments)
        return replace(made, plan=replace(plan, training=replace(plan.training, state_tiers=kept, **changes or {})))

    with mock.patch.object(run, "plan_for", planned):
        return snugfit.train(model, data, output, **{"device": "cpu", "tp": 1, "pp": 1, "dp": 1} | SETTINGS | options)


def gradients(*arguments, **options):
    """Of each step, flat and before clipping."""
    found, step = [], Optimizer.step

    def record(self, *settings):
        pieces = (
            t.read_gradient(p).cpu().clone() for t in sorted(self.tensors, key=lambda t: t.name) for p in t.pieces
        )
        found.append(torch.cat([*pieces]))
        step(self, *settings)

    with mock.patch.object(Optimizer, "step", record):
        train(*arguments, **{"steps": 2} | options)
    return torch.stack(found)


def plain_training(model, pairs=PAIRS, extra=lambda sequences: 0):
    """SETTINGS in a textbook loop over padded batches, with an `extra` loss. Returns each step's loss and norm."""
    tokenizer, size, steps = tiny_tokenizer(), SETTINGS["batch"], SETTINGS["steps"]
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() > 1]}, {"params": [p for p in trained if p.dim() < 2]}]
    optimizer = torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0}], weight_decay=SETTINGS["weight_decay"])
    course, figures = Schedule(steps, None, SETTINGS["lr"], warmup=SETTINGS["warmup"]), []
    for step in range(steps):
        ids, labels = [], []
        for place in range(step * size, (step + 1) * size):
            asked, answer = pairs[shuffled(place, len(pairs), 0)]
            prompt, reply = tokenizer.encode(f"<s>user:{asked}</s><s>assistant:"), tokenizer.encode(f"{answer}</s>")
            ids.append(torch.tensor(prompt + reply))
            labels.append(torch.tensor([-100] * len(prompt) + reply))
        pad = torch.nn.utils.rnn.pad_sequence
        logits = model.train()(input_ids=pad(ids, True), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), pad(labels, True, -100)[:, 1:].flatten())
        (loss + extra(ids)).backward()
        figures.append((loss.item(), float(torch.nn.utils.clip_grad_norm_(trained, SETTINGS["clip"]))))
        for group in optimizer.param_groups:
            group["lr"] = course.rate(step + 1, steps)
        optimizer.step()
        optimizer.zero_grad()
    return figures


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def flat(model):
    return torch.cat([p.detach().flatten() for _, p in sorted(model.named_parameters(), key=lambda pair: pair[0])])


def check_figures(output, expected, tolerance=1e-4):
    found = [(line["loss"], line["grad_norm"]) for line in metrics(output)]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=tolerance, atol=0)


def check_full(folder, data, output, frozen=(), trainer=train, tolerance=1e-4, **options):
    """Step for step against torch's AdamW, and then as stock transformers loads the result."""
    result, reference = trainer(folder, data, output, task="full", freeze=frozen, **options), stock(folder)
    start = flat(reference)
    for name, parameter in reference.named_parameters():
        parameter.requires_grad_(not any(f".{part}." in f".{name}" for part in frozen))
    check_figures(output, plain_training(reference), tolerance)
    assert relative_error(flat(stock(output)) - start, flat(reference) - start) < 100 * tolerance
    return result


def check_lora(folder, data, output, trainer=train, tolerance=1e-4, **options):
    """Step for step against PEFT from the same start, and then as stock PEFT loads the result."""
    kind = {key: options[key] for key in ("targets", "dora") if key in options}
    train(folder, data, start := output.with_name("start"), steps=1, lr=1e-12, rank=4, bits="none", **kind)
    result = trainer(folder, data, output, rank=4, bits="none", **options)
    reference = PeftModel.from_pretrained(stock(folder), start, is_trainable=True)
    before = flat(reference)
    check_figures(output, plain_training(reference), tolerance)
    found = flat(PeftModel.from_pretrained(stock(folder), output))
    assert relative_error(found - before, flat(reference) - before) < 100 * tolerance
    return result


def weights(output):
    (file,) = output.glob("*model.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def within_plan(result):
    for stage in result.plan.accelerators:
        assert result.measured_peak_bytes[stage.name] <= stage.peak_bytes <= stage.limit_bytes, stage.memory
    return bool(result.plan.accelerators)

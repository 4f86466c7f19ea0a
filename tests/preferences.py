"""Preference data, and DPO and KTO in a textbook loop."""

import json

import torch
from tiny import tiny_tokenizer
from tuning import PAIRS, SETTINGS

from snugfit.training.tokens import shuffled

PAIR_ROWS = [{"prompt": asked, "chosen": answer, "rejected": f"Not {answer[::-2]}"} for asked, answer in PAIRS]
KTO_ROWS = [{"prompt": asked, "completion": answer, "label": n % 3 < 2} for n, (asked, answer) in enumerate(PAIRS)]


def write_rows(path, rows, ending=""):
    """`ending` is added to each prompt."""
    changed = (row | {"prompt": row["prompt"] + ending} if ending else row for row in rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in changed))
    return path


def plain_preferences(model, reference, rows, beta):
    """SETTINGS at a constant rate. Returns each step's loss and gradient norm."""
    tokenizer, size, figures = tiny_tokenizer(), SETTINGS["batch"], []
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() > 1]}, {"params": [p for p in trained if p.dim() < 2]}]
    optimizer = torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0}], weight_decay=SETTINGS["weight_decay"])

    def gain(asked, answer):
        prompt, reply = tokenizer.encode(f"<s>user:{asked}</s><s>assistant:"), tokenizer.encode(f"{answer}</s>")
        own, usual = (
            each(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            for each in (model, reference)
        )
        return (own - usual.detach())[range(len(reply)), reply].sum()

    for step in range(SETTINGS["steps"]):
        indices = [shuffled(place, len(rows), 0) for place in range(step * size, (step + 1) * size)]
        batch = [rows[index] for index in indices]
        if "chosen" in rows[0]:
            margins = [gain(row["prompt"], row["chosen"]) - gain(row["prompt"], row["rejected"]) for row in batch]
            loss = -torch.nn.functional.logsigmoid(beta * torch.stack(margins)).mean()
        else:
            others = [rows[index - index % size + (index - 1) % size] for index in indices]
            drifts = [gain(row["prompt"], other["completion"]) for row, other in zip(batch, others, strict=True)]
            drift = torch.stack(drifts).mean().clamp(min=0).detach()
            margins = [(gain(row["prompt"], row["completion"]) - drift) * (1 if row["label"] else -1) for row in batch]
            loss = (1 - (beta * torch.stack(margins)).sigmoid()).mean()
        loss.backward()
        figures.append((loss.item(), float(torch.nn.utils.clip_grad_norm_(trained, SETTINGS["clip"]))))
        for group in optimizer.param_groups:
            group["lr"] = SETTINGS["lr"] * min((step + 1) / SETTINGS["warmup"], 1)
        optimizer.step()
        optimizer.zero_grad()
    return figures

"""Peak resident memory against the limit and the plan: from empty caches, and then with the context full."""

import argparse
import json
import tempfile
from pathlib import Path

from harness import LARGE, MIB, SMALL, Run, Scorecard, python, snugfit

CASES = (("2GiB", 2048), ("1GiB", 512))
# Random models with the small model's tokenizer: (changes to its config, context).
SHAPES = {
    "Long context": ({"num_hidden_layers": 30}, 20_480),
    "Wide layers": ({"num_hidden_layers": 2, "hidden_size": 4096, "intermediate_size": 14_336, "head_dim": 128,
                     "num_attention_heads": 32, "num_key_value_heads": 8}, 4096),
}  # fmt: skip
WRITE = """
import json, sys, torch, transformers as t
name, folder, changes = sys.argv[1:]
config = t.AutoConfig.from_pretrained(name, **json.loads(changes))
t.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
t.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
"""


def record(card: Scorecard, name: str, run: Run) -> None:
    plan = run.result["plan"]
    planned, limit = (plan["devices"][0][key] for key in ("peak_bytes", "limit_bytes"))
    sizes = (f"{size / MIB:,.0f}" for size in (plan["disk_bytes"], planned, run.peak_bytes))
    card.row(name, plan["bits"], *sizes, f"{run.seconds:.0f}", f"{run.result['decode_tokens_per_second']:.1f}")
    card.target(f"{name}: peak / limit", run.peak_bytes / limit, most=1)
    card.target(f"{name}: plan / peak", planned / run.peak_bytes, least=1, most=1.15)


def shapes(card: Scorecard) -> None:
    for label, (changes, context) in SHAPES.items():
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
            python("-c", WRITE, SMALL, f"{folder}/dense", json.dumps(changes | {"max_position_embeddings": context}))
            snugfit("quantize", f"{folder}/dense", "-o", f"{folder}/stored", "--method", "rtn")
            options = "--context", context, "--prompt", "sky" + " blue" * (context - 64), "--ignore-eos", "--top-p", 0.9
            record(card, f"{label}, {context:,} tokens", snugfit("run", f"{folder}/stored", *options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--only", choices=("limits", "shapes"))
    options, card = parser.parse_args(), Scorecard()
    card.header("Run", "Bits", "Streamed, MiB", "Planned, MiB", "Peak RSS, MiB", "Seconds", "Decode, tokens/s")
    for memory, context in () if options.only == "shapes" else CASES:
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
            caches = {"SNUGFIT_CACHE": f"{folder}/snugfit", "HF_HUB_CACHE": f"{folder}/hub"}
            run = "run", options.model, "--memory", memory, "--context", context, "--seed", 0
            cold = snugfit(*run, "--prompt", "Why is the sky blue?", "--max-new-tokens", 100, **caches)
            record(card, f"{memory}, cold", cold)
            full = snugfit(*run, "--prompt", "sky" + " blue" * (context - 64), "--ignore-eos", "--top-p", 0.9, **caches)
            record(card, f"{memory}, context full", full)
    if options.only != "limits":
        shapes(card)
    card.finish()


if __name__ == "__main__":
    main()

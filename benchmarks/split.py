"""How evenly the weights are split, beside accelerate's balanced device map. It needs no device and no weights."""

import tempfile
from collections import Counter

import torch
from accelerate import infer_auto_device_map
from accelerate.utils import compute_module_sizes, get_balanced_memory
from harness import MIB, Scorecard
from transformers import LlamaConfig, LlamaForCausalLM

import snugfit

DEVICE_BYTES = 32 * 1024 * MIB
LLAMA_13B = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40, "num_attention_heads": 40}
CASES = [("Llama-2-13B", LLAMA_13B, 4, 1.03), ("Llama-2-7B", {}, 8, 1.12)]


def accelerate_split(config: LlamaConfig, count: int) -> list[int]:
    with torch.device("meta"):
        model = LlamaForCausalLM(config).half()
    options = {"no_split_module_classes": list(model._no_split_modules), "dtype": torch.float16}
    memory = get_balanced_memory(model, dict.fromkeys(range(count), DEVICE_BYTES), **options)
    sizes, loads = compute_module_sizes(model), Counter()
    for name, device in infer_auto_device_map(model, memory, **options).items():
        loads[device] += sizes[name]
    return [loads[device] for device in range(count)]


def unevenness(loads: list[int]) -> float:
    return max(loads) * len(loads) / sum(loads)


def main() -> None:
    card = Scorecard("accelerate")
    card.header("Model, devices", "Split by", "Fullest / mean", "Idle", "MiB on each")
    for name, sizes, count, most in CASES:
        config = LlamaConfig(dtype="float16", max_position_embeddings=4096, **sizes)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            plan = snugfit.plan(folder, hardware=f"npu:0-{count - 1}={DEVICE_BYTES}", tp=1, pp=1, dp=1)
        splits = {
            "accelerate, weights": accelerate_split(config, count),
            "snugfit, weights": [device.weight_bytes for device in plan.devices],
            "snugfit, peaks": [device.peak_bytes for device in plan.devices],
        }
        for label, loads in splits.items():
            each = " ".join(f"{load / MIB:,.0f}" for load in loads)
            card.row(f"{name}, {count}", label, f"{unevenness(loads):.3f}", loads.count(0), each)
            if label.startswith("snugfit"):
                card.target(f"{name}: {label}", unevenness(loads), most=most)
    card.finish()


if __name__ == "__main__":
    main()

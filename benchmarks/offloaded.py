"""Prints the tokens a second of accelerate's disk offload. Arguments: the model, its budget in MiB, and a folder."""

import sys

from decode import decode_speed
from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    name, budget, folder = sys.argv[1:]
    options = {"device_map": "auto", "max_memory": {"cpu": f"{budget}MiB"}, "offload_folder": folder}
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto", **options)
    prompt = AutoTokenizer.from_pretrained(name)("Why is the sky blue?", return_tensors="pt").input_ids
    print(decode_speed(model, prompt, 6))

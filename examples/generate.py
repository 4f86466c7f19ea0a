"""Quantizes a model while transformers loads it, chats with it, and saves it: generate.py MODEL FOLDER."""

import sys

from transformers import AutoModelForCausalLM, pipeline

import snugfit

name, folder = sys.argv[1:]
config = snugfit.SnugfitConfig(bits=4, memory="2GiB", context=256)
AutoModelForCausalLM.from_pretrained(name, quantization_config=config).save_pretrained(folder)

chat = pipeline("text-generation", folder)  # after `import snugfit`, the folder loads like any other
print(chat([{"role": "user", "content": "Why is the sky blue?"}], max_new_tokens=30)[0]["generated_text"][-1])

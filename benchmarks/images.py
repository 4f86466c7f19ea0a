"""A vision-language model at 8 bits beside transformers in float32: the answer about a picture, and the peak.

python benchmarks/images.py PICTURE...
"""

import sys

from harness import MIB, Scorecard, python, snugfit

MODEL, QUESTION, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this picture?", 24
PEER = """
import json, sys, transformers
name, picture, question, tokens = sys.argv[1:]
processor = transformers.AutoProcessor.from_pretrained(name)
model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
turn = {"role": "user", "content": [{"type": "image", "path": picture}, {"type": "text", "text": question}]}
inputs = processor.apply_chat_template(
    [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
ids = model.generate(**inputs, max_new_tokens=int(tokens), do_sample=False)[0, inputs.input_ids.shape[1] :]
print(json.dumps(processor.decode(ids, skip_special_tokens=True)))
"""


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    card = Scorecard()
    card.header("Picture", "Answered by", "Answer", "Seconds", "Peak, MiB")
    for picture in sys.argv[1:]:
        options = "--bits", 8, "--image", picture, "--temperature", 0, "--max-new-tokens", TOKENS
        own, peer = snugfit("run", MODEL, QUESTION, *options), python("-c", PEER, MODEL, picture, QUESTION, TOKENS)
        answers = own.result["text"].strip(), peer.result.strip()
        for name, run, answer in zip(("snugfit", "transformers"), (own, peer), answers, strict=True):
            card.row(picture, name, repr(answer), round(run.seconds), run.peak_bytes // MIB)
        card.target(f"{picture}, the same answer", answers[0] == answers[1], least=1)
        card.target(f"{picture}, plan / peak", own.result["plan"]["devices"][0]["peak_bytes"] / own.peak_bytes, least=1)
    card.finish()


if __name__ == "__main__":
    main()

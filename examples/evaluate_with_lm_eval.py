"""Scores answers through lm-eval's Hugging Face wrapper: evaluate_with_lm_eval.py MODEL.

`lm_eval.simple_evaluate(model=judged, tasks=["hellaswag"])` runs whole tasks with the same wrapper.
"""

import sys

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import snugfit

model = snugfit.load(sys.argv[1], bits=4, memory="2GiB", context=256, batch=2, forward_tokens=256)
judged = HFLM(model, batch_size=2, max_length=256)

pairs = [("The capital of France is", city) for city in (" Paris", " Rome")]
print(judged.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs]))

"""Tiny image-text models with real processors, and what transformers makes of a conversation with pictures."""

import json

import numpy as np
import torch
from PIL import Image
from tiny import MIXED, MROPE, tiny_config, tiny_image_text_model, tiny_tokenizer

from snugfit.vision.processors import load_processor

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
MARKERS = ["<image>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
ID = {marker: 258 + index for index, marker in enumerate(MARKERS)}
QWEN = {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]}
QWEN |= {"vision_start_token_id": ID["<|vision_start|>"], "vision_end_token_id": ID["<|vision_end|>"]}
EYES = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64, "patch_size": 14}
TILES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TILES |= {"image_size": 32, "patch_size": 8}
HYBRID = MIXED | {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}


def picture(seed, width=90, height=60):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def save_image_model(folder, family):
    """Returns the model and its processor."""
    tokenizer, qwen = tiny_tokenizer(), family.startswith("qwen")
    tokenizer.add_special_tokens({"extra_special_tokens": MARKERS})
    written = "<|vision_start|><|image_pad|><|vision_end|>" if qwen else "<image>"
    tokenizer.chat_template = template = TEMPLATE.replace("IMAGE", written)
    if qwen:
        own = {"qwen2_5_vl": {"fullatt_block_indexes": [1]}, "qwen3_vl": {"deepstack_visual_indexes": [0, 1]}}
        text = {"text_config": tiny_config("qwen3_5_text", **HYBRID)} if family == "qwen3_5" else {}
        model = tiny_image_text_model(family, vision_config=EYES | own.get(family, {}), **QWEN, **text)
        images = {"image_processor_type": "Qwen2VLImageProcessor", "size": {"shortest_edge": 784, "longest_edge": 9000}}
        kind = "Qwen2_5_VLProcessor" if family == "qwen2_5_vl" else "Qwen3VLProcessor"
        settings = {"processor_class": kind, "image_processor": images}
    elif family == "idefics3":
        model = tiny_image_text_model(family, vision_config=TILES, image_token_id=ID["<image>"], scale_factor=2)
        images = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        images |= {"image_processor_type": "Idefics3ImageProcessor"}
        settings = {"processor_class": "Idefics3Processor", "image_seq_len": 4, "image_processor": images}
        tokenizer.add_special_tokens(
            {"extra_special_tokens": [*MARKERS, "<fake_token_around_image>", "<end_of_utterance>"]}
        )
    else:
        model = tiny_image_text_model(
            family,
            vision_config=TILES | {"model_type": "clip_vision_model"},
            image_token_id=ID["<image>"],
            vision_feature_layer=-1,
        )
        images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 32}
        settings = {"processor_class": "LlavaProcessor", "patch_size": 8, "image_processor": images}
        settings |= {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return model, load_processor(folder, tokenizer, False)


def conversation(*contents):
    """Turns of the user and the assistant in turn, each a list of texts and pictures."""

    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}

    return [{"role": ("user", "assistant")[n % 2], "content": [*map(part, own)]} for n, own in enumerate(contents)]


def stock_answer(model, processor, messages, count):
    """Greedy tokens, and the log-probability of each."""
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    with torch.no_grad():
        found = model.generate(**inputs, max_new_tokens=count, **options)
    return found.sequences[0, -count:].tolist(), torch.cat(found.logits).log_softmax(-1).amax(-1).tolist()

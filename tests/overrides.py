"""Adapters from PEFT with saved modules, LoRA on the embedding and the head, and trained tokens."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import tiny_tokenizer
from tuning import stock

ADDED = 5
NEW_TOKENS = [f"[new{number}]" for number in range(ADDED)]
LAST = -1  # stands for the last token of the vocabulary
KINDS = {
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved both": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved and kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved layers": {"modules_to_save": ["mlp", "norm", "ln_f"]},
    "biases": {"bias": "all"},
    "embedding lora": {"target_modules": ["embed_tokens"], "alpha_pattern": {"embed_tokens": 1}},
    "embedding lora kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "head lora": {"target_modules": ["lm_head"]},
    "dora on both": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "tokens": {"trainable_token_indices": [LAST, 3, 40]},
    "other tokens in the head": {"trainable_token_indices": {"embed_tokens": [LAST, 3], "lm_head": [9, LAST]}},
}


def save_overriding(base, folder, kind, added=0, whole="auto"):
    """Returns the adapter as PEFT loads it. With `added`, the vocabulary is resized and the tokenizer is saved too."""
    torch.manual_seed(3)

    def resized(to_mean):
        model = stock(base)
        model.resize_token_embeddings((old := model.config.vocab_size) + added, mean_resizing=False)
        tables = [layer for layer in model.modules() if isinstance(layer, torch.nn.Embedding)]
        for layer in (*tables, model.get_output_embeddings()) if to_mean else ():
            layer.weight.data[old:] = layer.weight.data[:old].mean(0)
        return model

    options, model = dict(KINDS[kind]), resized(to_mean=False)
    attention = "c_attn" if model.config.model_type == "gpt2" else "q_proj"
    options["target_modules"] = [attention, *options.get("target_modules", [])]
    if tokens := options.get("trainable_token_indices"):
        options["trainable_token_indices"] = _counted(tokens, model.config.vocab_size)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=2, **options))
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=whole)
        if added > 0:
            tokenizer = tiny_tokenizer()
            spare = [f"[unused{number}]" for number in range(len(tokenizer), model.config.vocab_size - added)]
            tokenizer.add_tokens([*spare, *NEW_TOKENS])
            tokenizer.save_pretrained(folder)
        return PeftModel.from_pretrained(resized(to_mean=True), folder).eval()


def _counted(tokens, vocab_size):
    if isinstance(tokens, dict):
        return {name: _counted(each, vocab_size) for name, each in tokens.items()}
    return [token % vocab_size for token in tokens]


def every_token(model):
    """A batch with each token of the vocabulary."""
    size = model.config.vocab_size
    return (torch.arange(-(-size // 32) * 32) % size).view(-1, 32)

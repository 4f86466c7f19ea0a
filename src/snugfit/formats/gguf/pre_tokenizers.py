"""How llama.cpp's tokenizers split text into words, and where they stop. It follows llama-vocab.cpp."""

SPACE = "\u2581"  # as SentencePiece writes it

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _SIGNS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|DIGITS|{_SIGNS}[\r\n]*|{_SPACES}"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+SUFFIX|{_LEAD}{_UPPER}+{_LOWER}*SUFFIX|DIGITS|{_SIGNS}[\r\n/]*|{_SPACES}"
_MARKED = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
# Each pre-tokenizer's name in llama.cpp, the patterns that it splits by in turn, and its `ignore_merges`.
PRE_TOKENIZERS = (
    ("gpt-2", (_GPT2,), False),
    ("smollm", (r"\p{N}", _GPT2), False),
    ("qwen2", (_WORDS.replace("DIGITS", r"\p{N}"),), False),
    ("qwen35", (_MARKED,), False),
    ("llama-bpe", (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), True),
    ("dbrx", (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), False),
    ("tekken", (_CASED.replace("DIGITS", r"\p{N}").replace("SUFFIX", ""),), True),
    ("gpt-4o", (_CASED.replace("DIGITS", r"\p{N}{1,3}").replace("SUFFIX", f"{_SUFFIX}?"),), False),
)
# llama.cpp stops at these, whatever the file says.
KNOWN_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>")
# Other names for the same.
SYNONYMS = {
    **dict.fromkeys(("phi-2", "mpt", "olmo", "exaone4", "granite-docling"), "gpt-2"),
    **dict.fromkeys(("refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b"), "smollm"),
    **dict.fromkeys(("deepseek-r1-qwen", "megrez", "stablelm2", "hunyuan"), "qwen2"),
    **dict.fromkeys(("llama3", "llama-v3", "falcon3", "midm-2.0"), "llama-bpe"),
    "smaug-bpe": "dbrx",
    "pixtral": "tekken",
    "llama4": "gpt-4o",
}

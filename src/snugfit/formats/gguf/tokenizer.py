"""A tokenizer, its chat template and a generation config for transformers, from a GGUF file's metadata."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType

from snugfit.formats.gguf.pre_tokenizers import KNOWN_STOPS, PRE_TOKENIZERS, SPACE, SYNONYMS
from snugfit.modeling.tokenizer import AS_WRITTEN
from snugfit.spec.errors import InputError

Json = dict[str, Any]

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_MORE_STOPS = ("<eos>", "<|end|>", "<|return|>", "<|call|>")
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class TokenizerFiles:
    def __init__(self, metadata: Mapping[str, Any], name: str) -> None:
        self._metadata, self._name = metadata, name
        self._kind = self._get("model")
        if self._kind not in ("gpt2", "llama"):
            raise InputError(f"{name} has a tokenizer of the kind {self._kind!r:.40}, which snugfit does not read.")
        self._tokens: list[str] = self._get("tokens", [])
        self._types: list[int] = self._get("token_type") or [TokenType.NORMAL] * len(self._tokens)
        if not self._tokens or len(self._types) != len(self._tokens):
            raise InputError(f"The tokenizer of {name} is damaged: its tokens and their types do not match.")
        self._pre = SYNONYMS.get(self._get("pre"), self._get("pre"))
        usual = {"bos": 1, "eos": 2, "unknown": 0} if self._kind == "llama" else {}
        found = {key: self._get(f"{key}_token_id", usual.get(key)) for key in ("bos", "eos", "unknown", "padding")}
        ids = {key: index for key, index in found.items() if index in range(len(self._tokens))}
        # transformers makes each named token special, and would then cut an ordinary one out of every word.
        plain = TokenType.NORMAL, TokenType.BYTE
        self._special = {
            key: index
            for key, index in ids.items()
            if self._types[index] not in plain or key == "eos" or self._adds(key)
        }

    def token_ids(self) -> Json:
        """For the model's config."""
        return {
            "bos_token_id": self._special.get("bos"),
            "eos_token_id": self._special.get("eos"),
            "pad_token_id": None,
        }

    def tokenizer(self) -> Json:
        """tokenizer.json."""
        kinds = zip(self._tokens, self._types, strict=True)
        vocab = {token: index for index, (token, kind) in enumerate(kinds) if kind != TokenType.UNUSED}
        parts = self._sentencepiece(vocab) if self._kind == "llama" else self._byte_level(vocab)
        parts["model"] |= {"type": "BPE", "vocab": vocab}
        return {"version": "1.0", "added_tokens": self._added(vocab), "post_processor": self._around()} | parts

    def tokenizer_config(self) -> Json:
        names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
        config: Json = {names[key]: self._tokens[index] for key, index in self._special.items()}
        prefix = "tokenizer.chat_template"
        templates = {key: text for key, text in self._metadata.items() if f"{key}.".startswith(f"{prefix}.")}
        if len(templates) > 1:
            named = ((key[len(prefix) + 1 :] or "default", text) for key, text in templates.items())
            config["chat_template"] = [{"name": name, "template": text} for name, text in named]
        elif templates:
            (config["chat_template"],) = templates.values()
        return config | {
            "tokenizer_class": "TokenizersBackend",
            "clean_up_tokenization_spaces": False,
            AS_WRITTEN: True,
        }

    def generation_config(self) -> Json:
        named = [self._special.get("eos"), self._get("eot_token_id"), self._get("eom_token_id")]
        texts = {*KNOWN_STOPS, *_MORE_STOPS} - ({"<|end|>"} if "<|return|>" in self._tokens else set())  # as in gpt-oss
        known = [n for n, token in enumerate(self._tokens) if token in texts and self._types[n] != TokenType.NORMAL]
        stops = [index for index in dict.fromkeys([*named, *known]) if index in range(len(self._tokens))]
        config: Json = {"eos_token_id": stops or None, "bos_token_id": self._special.get("bos")}
        found = {key: self._metadata.get(f"general.sampling.{key}") for key in (*_SAMPLING, "penalty_repeat")}
        given = {key: round(value, 6) for key, value in found.items() if isinstance(value, int | float)}
        if given.get("temp", 0) > 0:
            config |= {"do_sample": True} | {ours: given[key] for key, ours in _SAMPLING.items() if key in given}
        return config | ({"repetition_penalty": penalty} if (penalty := given.get("penalty_repeat", 1)) != 1 else {})

    def _byte_level(self, vocab: Mapping[str, int]) -> Json:
        if not (found := [(patterns, whole) for name, patterns, whole in PRE_TOKENIZERS if name == self._pre]):
            raise InputError(
                f"{self._name} splits words by {self._pre or 'no named rule'!r:.40}, which snugfit does not know, so "
                "its tokens would be wrong. Name the model that it was made from."
            )
        (patterns, whole), pairs = found[0], (merge.split(" ", 1) for merge in self._get("merges", []))
        splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
        merges = [pair for pair in pairs if len(pair) == 2 and all(each in vocab for each in (*pair, "".join(pair)))]
        composes = self._get("normalizer.nfc", self._pre in ("qwen2", "qwen35"))  # as Qwen's own tokenizers do
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTES]},
            "decoder": _BYTES,
            "model": {"merges": merges, "ignore_merges": whole},
        }

    def _sentencepiece(self, vocab: Mapping[str, int]) -> Json:
        spaced, unknown = bool(self._get("add_space_prefix", True)), self._special.get("unknown")
        replace = [{"type": "Replace", "pattern": {"String": a}, "content": b} for a, b in ((" ", SPACE), (SPACE, " "))]
        strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * spaced
        model = {"merges": self._merges(vocab), "byte_fallback": True, "fuse_unk": True}
        return {
            "normalizer": {
                "type": "Sequence",
                "normalizers": [{"type": "Prepend", "prepend": SPACE}] * spaced + replace[:1],
            },
            "decoder": {
                "type": "Sequence",
                "decoders": [replace[1], {"type": "ByteFallback"}, {"type": "Fuse"}, *strip],
            },
            "model": model | {"unk_token": None if unknown is None else self._tokens[unknown]},
        }

    def _merges(self, vocab: Mapping[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the best score."""
        scores: Sequence[float] = self._get("scores") or [0] * len(self._tokens)
        plain = (index for index, kind in enumerate(self._types) if kind in (TokenType.NORMAL, TokenType.USER_DEFINED))
        merges = []
        for index in sorted(plain, key=lambda index: -scores[index]):
            cuts = ((token[:at], token[at:]) for token in [self._tokens[index]] for at in range(1, len(token)))
            found = ((vocab[left], vocab[right]) for left, right in cuts if left in vocab and right in vocab)
            merges += [(self._tokens[left], self._tokens[right]) for left, right in sorted(found)]
        return merges

    def _added(self, vocab: Mapping[str, int]) -> list[Json]:
        """In llama.cpp, a model named Phi-3 has markers that take in the spaces after them."""
        phi = self._kind == "llama" and re.search("phi-?3", str(self._metadata.get("general.name")), re.IGNORECASE)
        kinds, named, added = (TokenType.CONTROL, TokenType.UNKNOWN), self._special.values(), []
        for token, index in vocab.items():
            special = self._types[index] in kinds or index in named
            if special or self._types[index] == TokenType.USER_DEFINED:
                strips = bool(phi) and token not in ("<unk>", "<s>", "<|endoftext|>")
                flags = {"single_word": False, "lstrip": False, "rstrip": strips, "normalized": False}
                added.append({"id": index, "content": token, "special": special} | flags)
        return added

    def _adds(self, key: str) -> bool:
        """Whether that token goes around every text."""
        usual = key == "bos" and (self._kind == "llama" or self._pre in ("llama-bpe", "tekken"))
        return bool(self._get(f"add_{key}_token", usual))

    def _around(self) -> Json | None:
        if not (ids := {key: index for key, index in self._special.items() if self._adds(key)}):
            return None
        marks = {key: [{"SpecialToken": {"id": self._tokens[index], "type_id": 0}}] for key, index in ids.items()}
        first, second = (
            [*marks.get("bos", ()), {"Sequence": {"id": each, "type_id": 0}}, *marks.get("eos", ())] for each in "AB"
        )
        listed = {(text := self._tokens[n]): {"id": text, "ids": [n], "tokens": [text]} for n in ids.values()}
        return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": listed}

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

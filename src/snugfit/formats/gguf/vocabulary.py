"""A tokenizer, its chat template and its stop tokens in GGUF's keys.

llama.cpp has two tokenizers that fit: byte-level BPE, with a named way of splitting words, and SentencePiece's BPE,
which merges by each piece's score. Both are taken from the tokenizer as transformers runs it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gguf
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from snugfit.formats.gguf.pre_tokenizers import KNOWN_STOPS, PRE_TOKENIZERS, SPACE
from snugfit.modeling.source import Source
from snugfit.modeling.tokenizer import Tokenizer, encode, leading_tokens
from snugfit.spec.errors import InputError

# Each pre-tokenizer splits this text differently, as do the others that llama.cpp knows.
_PROBE = (
    "It's 1234567 o'clock, I'LL say:  42 camelCase HTTPServer\t(x+=1);\n\n  a/b.\n/c\r\n$9.50 -- d'un caf\u00e9 "
    "\u4f60\u597d\uff0cabc\u4e16\u754c \u0915\u093f\u0924\u093e\u092c \U0001f600! \n   \nend   "
)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[int], source: Source) -> None:
        self._tokenizer, self._size, self.notes = tokenizer, source.anatomy.vocab_size, list[str]()
        self._bos = (
            getattr(source.config, "bos_token_id", None) if tokenizer.bos_token is None else tokenizer.bos_token_id
        )
        backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._backend, model = backend, getattr(backend, "model", None)
        refusal = f"llama.cpp has no tokenizer like that of {source.name}"
        if type(model).__name__ != "BPE":
            raise InputError(f"{refusal}, which is not BPE from the tokenizers library.")
        self._pre_tokenizer = None if getattr(model, "byte_fallback", False) else self._find_pre_tokenizer()
        if self._pre_tokenizer == "":
            raise InputError(f"{refusal}: it splits words in a way that snugfit has no name of llama.cpp's for.")
        if self._pre_tokenizer is None and any(
            self._backend.token_to_id(f"<0x{b:02X}>") is None for b in b"\n\x00\xff"
        ):
            raise InputError(f"{refusal}, which lacks tokens for some bytes.")
        self._stops = [token for token in dict.fromkeys([tokenizer.eos_token_id, *stops]) if token in range(self._size)]
        self._named_stops = self._name_stops()
        if left := self._named_stops[3:]:
            self.notes.append(f"GGUF names three stop tokens, so these ids are left out: {left}.")
        pieces = [self._backend.id_to_token(token) for token in encode(tokenizer, "a", False)]
        self._spaced = self._pre_tokenizer is None and pieces[0].startswith(SPACE)
        if self._pre_tokenizer is None and not self._merges_plain_text():
            raise InputError(f"{refusal}: it changes or splits the text before it merges.")
        if self._spaced and getattr(self._backend.pre_tokenizer, "prepend_scheme", "") == "first":
            self.notes.append(
                "llama.cpp adds a space after each special token, and before a prompt that starts with one. "
                "transformers does not."
            )
        added = self._backend.get_added_tokens_decoder().values()
        if stripping := [token.content for token in added if token.lstrip or token.rstrip]:
            self.notes.append(
                f"GGUF cannot say that tokens such as {stripping[0]!r:.40} take in the spaces beside them, so "
                "llama.cpp may give such spaces other ids."
            )

    def describe(self, writer: gguf.GGUFWriter) -> None:
        merges = json.loads(self._backend.model.__getstate__())["merges"]
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        if self._pre_tokenizer:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._pre_tokenizer)
            # llama.cpp wants at least one, and no byte-level text has these characters.
            writer.add_token_merges([" ".join(pair) for pair in pairs] or [f"{SPACE} {SPACE}"])
            scores = {}
        else:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            writer.add_add_space_prefix(self._spaced)
            # Merges are listed by the score of the piece that they make.
            scores = {piece: -float(rank) for rank, piece in enumerate(dict.fromkeys(map("".join, pairs)))}
        del merges
        self._describe_tokens(writer, scores)
        self._describe_special(writer)

    def _describe_tokens(self, writer: gguf.GGUFWriter, scores: Mapping[str, float]) -> None:
        added, tokens, kinds = self._backend.get_added_tokens_decoder(), [], []
        for index in range(self._size):
            token, kind = self._backend.id_to_token(index), TokenType.NORMAL
            if token is None:
                token, kind = f"[PAD{index}]", TokenType.UNUSED
            elif not self._pre_tokenizer and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                kind = TokenType.BYTE
            elif not self._pre_tokenizer and token == self._backend.model.unk_token:
                kind = TokenType.UNKNOWN
            elif index in added and (added[index].special or index in self._stops):
                kind = TokenType.CONTROL
            elif index in added and not (SPACE in token and token in scores):  # runs of spaces are merged, not matched
                kind = TokenType.USER_DEFINED
            tokens.append(token)
            kinds.append(int(kind))
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        if not self._pre_tokenizer:
            writer.add_token_scores([scores.get(token, -1e9) for token in tokens])

    def _describe_special(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._tokenizer
        for add, token in (
            (writer.add_bos_token_id, self._bos),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip(
                (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id),
                self._named_stops,
                strict=False,
            ),
        ):
            if isinstance(token, int) and token in range(self._size):
                add(token)
        writer.add_add_bos_token(bool(leading_tokens(tokenizer)))
        writer.add_add_eos_token(encode(tokenizer, "a")[-1:] == [tokenizer.eos_token_id])
        # Older builds ignore these two keys, which the gguf library does not have yet.
        writer.add_bool("tokenizer.ggml.clean_spaces", False)
        normalizer = self._backend.normalizer
        if normalizer and normalizer.normalize_str("e\u0301").endswith("\u00e9"):
            writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
        if isinstance(template := tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
        elif template:
            writer.add_chat_template(template)

    def _name_stops(self) -> list[int]:
        """The ids for EOS, EOT and EOM, and then any others. llama.cpp ends a chat turn with EOT."""
        texts, template = (
            {token: self._backend.id_to_token(token) for token in self._stops},
            self._tokenizer.chat_template,
        )
        turns = [token for token, text in texts.items() if text and text in str(template or "")]
        first, turn = self._stops[:1], (turns or self._stops)[:1]
        others = [token for token, text in texts.items() if token not in first + turn and text not in KNOWN_STOPS]
        return first + others if first == turn and len(others) > 1 else first + turn + others

    def _merges_plain_text(self) -> bool:
        """Whether it merges raw text with only the spaces replaced, as llama.cpp does for SentencePiece."""
        backend = self._backend
        text = backend.normalizer.normalize_str(_PROBE) if backend.normalizer else _PROBE
        words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
        plain = backend.model.tokenize(SPACE * self._spaced + _PROBE.replace(" ", SPACE))
        return [token.id for word in words for token in backend.model.tokenize(word)] == [token.id for token in plain]

    def _find_pre_tokenizer(self) -> str:
        """llama.cpp's name for it, or "". It goes by how a probe text is split, since equivalent regexes differ."""
        own, normalizer = self._backend.pre_tokenizer, self._backend.normalizer
        if own is None or (normalizer and normalizer.normalize_str(_PROBE) != _PROBE):
            return ""
        words, skips = [word for word, _ in own.pre_tokenize_str(_PROBE)], self._backend.model.ignore_merges
        alike = [(name, whole) for name, patterns, whole in PRE_TOKENIZERS if _split(patterns) == words]
        return min(alike, key=lambda found: found[1] != skips, default=("", False))[0]


def _split(patterns: Sequence[str]) -> list[str]:
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return [word for word, _ in pre_tokenizers.Sequence([*steps, to_bytes]).pre_tokenize_str(_PROBE)]

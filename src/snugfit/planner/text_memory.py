"""The host's memory for grammars and for the server. The server holds itself to the same figures."""

from snugfit.spec.settings import Workload
from snugfit.spec.sizes import MIB

# Allowances. benchmarks/serving.py checks them.
TRIE_BYTES_PER_ENTRY = 512  # of the vocabulary, while llguidance's trie is built
GRAMMAR_BYTES = 32 * MIB  # llguidance's code, and the process that tries each grammar first
MATCHER_BYTES = 8 * MIB  # for each sequence. A grammar that takes more to compile is refused.
SERVER_BYTES = 8 * MIB  # connections' buffers, and code that pages in
PARSING_COPIES = 24  # of one body, in wide characters, while it is parsed, templated and tokenized
WAITING_TOKEN_BYTES, ANSWER_TOKEN_BYTES = 40, 192


def grammar_bytes(vocab_size: int, batch: int) -> int:
    return GRAMMAR_BYTES + TRIE_BYTES_PER_ENTRY * vocab_size + MATCHER_BYTES * batch


def body_bytes(workload: Workload) -> int:
    """The largest body of a request."""
    return MIB + 16 * workload.context


def waiting_bytes(workload: Workload) -> int:
    """For the bodies that are being read, and the prompts that wait."""
    return 12 * body_bytes(workload) + 16 * WAITING_TOKEN_BYTES * workload.context


def answer_bytes(workload: Workload) -> int:
    """For answers that have started, until their clients have read them."""
    return 16 * MIB + 2 * ANSWER_TOKEN_BYTES * workload.batch * workload.context


def text_bytes(vocab_size: int, workload: Workload) -> int:
    serving = SERVER_BYTES + PARSING_COPIES * body_bytes(workload) + waiting_bytes(workload) + answer_bytes(workload)
    return grammar_bytes(vocab_size, workload.batch) * workload.constrained + serving * workload.served

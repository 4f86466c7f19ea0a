"""The host's memory for grammars and for the server. The server holds itself to the same figures."""

from snugfit.spec.settings import Workload
from snugfit.spec.sizes import MIB
from snugfit.spec.vision import IMAGE_BODY_BYTES

# Allowances. benchmarks/serving.py checks them.
TRIE_BYTES_PER_ENTRY = 512  # of the vocabulary, while llguidance's trie is built
GRAMMAR_BYTES = 32 * MIB  # llguidance's code, and the process that tries each grammar first
MATCHER_BYTES = 8 * MIB  # for each sequence. A grammar that takes more to compile is refused.
SERVER_BYTES = 8 * MIB  # connections' buffers, and code that pages in
PARSING_COPIES = 24  # of one body, in wide characters, while it is parsed, templated and tokenized
IMAGE_COPIES = 14  # of its data URLs, which are only parsed
WAITING_TOKEN_BYTES, ANSWER_TOKEN_BYTES = 40, 192


def grammar_bytes(vocab_size: int, batch: int) -> int:
    return GRAMMAR_BYTES + TRIE_BYTES_PER_ENTRY * vocab_size + MATCHER_BYTES * batch


def text_body_bytes(workload: Workload) -> int:
    """The largest body of a request, but for its images."""
    return MIB + 16 * workload.context


def body_bytes(workload: Workload) -> int:
    return text_body_bytes(workload) + IMAGE_BODY_BYTES * bool(workload.vision)


def waiting_bytes(workload: Workload) -> int:
    """For the bodies that are being read, and the prompts that wait."""
    images = 2 * (IMAGE_BODY_BYTES + workload.vision.token_bytes * workload.context) if workload.vision else 0
    return 12 * text_body_bytes(workload) + 16 * WAITING_TOKEN_BYTES * workload.context + images


def answer_bytes(workload: Workload) -> int:
    """For answers that have started, until their clients have read them."""
    return 16 * MIB + 2 * ANSWER_TOKEN_BYTES * workload.batch * workload.context


def text_bytes(vocab_size: int, workload: Workload) -> int:
    parsing = PARSING_COPIES * text_body_bytes(workload) + IMAGE_COPIES * IMAGE_BODY_BYTES * bool(workload.vision)
    serving = SERVER_BYTES + parsing + waiting_bytes(workload) + answer_bytes(workload)
    return grammar_bytes(vocab_size, workload.batch) * workload.constrained + serving * workload.served

"""What a model needs to read images, as measured for its largest one."""

from dataclasses import dataclass

from snugfit.spec.sizes import MIB

MAX_IMAGE_BYTES, MAX_PIXELS = 32 * MIB, 2**24  # of a file. A larger JPEG is decoded at a smaller scale.
MOST_READ_PIXELS = 2**22  # that reach the model's own processor
IMAGE_BODY_BYTES = 16 * MIB  # that a request's body may have for data URLs


@dataclass(frozen=True)
class Vision:
    pixels: int  # a larger image is scaled down to this
    tokens: int  # of an image at most, like the next
    values: int  # that the processor gives the tower
    weight_bytes: int
    activation_bytes: int
    token_bytes: int  # of the embeddings of one of an image's tokens

    def nbytes(self, batch: int, context: int) -> int:
        """Decoding a file, processing it and running the tower take turns.

        Embeddings stay while their tokens are in the KV pool. A context's worth is also cached, and another encoded.
        """
        working = max(3 * 4 * MAX_PIXELS, 5 * 4 * self.values, 4 * self.values + 3 * self.activation_bytes // 2)
        return self.weight_bytes + working + MAX_IMAGE_BYTES + (batch + 2) * context * self.token_bytes

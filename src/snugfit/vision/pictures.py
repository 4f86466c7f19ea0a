"""Users' images: where they come from, and decoding them within a stated size."""

import base64
import io
import math
import os
import warnings
from dataclasses import dataclass
from functools import cached_property

import xxhash
from PIL import Image, ImageOps

from snugfit.io.paths import user_path
from snugfit.io.tensors import OpenFile
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.sizes import format_size
from snugfit.spec.vision import MAX_IMAGE_BYTES, MAX_PIXELS

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


@dataclass(frozen=True, eq=False)
class Picture:
    name: str  # for errors
    content: bytes | Image.Image

    @cached_property
    def digest(self) -> str:
        if isinstance(self.content, bytes):
            return xxhash.xxh3_128_hexdigest(self.content)
        image = self.decode(MAX_PIXELS)
        return f"{image.size}{xxhash.xxh3_128_hexdigest(image.tobytes())}"

    def check(self) -> None:
        """From its header."""
        self._open()

    def decode(self, most_pixels: int) -> Image.Image:
        """Upright, in RGB, with what is transparent white, and scaled down if it has more pixels than that."""
        image = self._open()
        try:
            image = image.point(lambda value: value / 257).convert("L") if image.mode.startswith("I;16") else image
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
            if (scale := math.sqrt(most_pixels / (image.width * image.height))) < 1:
                image = image.resize((max(int(image.width * scale), 1), max(int(image.height * scale), 1)))
            ImageOps.exif_transpose(image, in_place=True)
        except Exception as error:  # Pillow's decoders raise errors of many kinds
            raise InputError(f"{self.name} is damaged: {summarize(error)}") from error
        return image

    def _open(self) -> Image.Image:
        if isinstance(image := self.content, bytes):
            try:
                with warnings.catch_warnings(action="ignore"):  # of its size, which is checked below
                    image = Image.open(io.BytesIO(image), formats=FORMATS)
            except Image.DecompressionBombError as error:
                raise InputError(f"{self.name} has more than the {MAX_PIXELS:,} pixels that snugfit reads.") from error
            except Exception as error:
                raise InputError(f"{self.name} is not an image that snugfit reads: {', '.join(FORMATS)}.") from error
            scale = next((n for n in (1, 2, 4) if image.width * image.height <= MAX_PIXELS * n * n), 8)
            if scale > 1 and not image.info.get("progressive"):  # a progressive JPEG takes its whole size anyway
                image.draft(None, (image.width // scale, image.height // scale))
        if not 0 < image.width * image.height <= MAX_PIXELS:
            size = f"{image.width:,} x {image.height:,}"
            raise InputError(f"{self.name} is {size} pixels, and snugfit reads up to {MAX_PIXELS:,}. Scale it down.")
        return image


def open_picture(given: object, files: bool = True) -> Picture:
    """From a data URL, or with `files` also from a path, bytes or an image of Pillow's. No URL is ever fetched."""
    if isinstance(given, str) and given[:5].lower() == "data:":
        head, _, data = given.partition(",")
        try:
            given = base64.b64decode("".join(data.split()) if head.lower().endswith(";base64") else "?", validate=True)
        except ValueError as error:
            raise InputError("An image's data URL must be base64, as in data:image/png;base64,...") from error
    elif not files or (isinstance(given, str) and "://" in given):
        raise InputError(f"An image must be {'a file or ' * files}a data URL. snugfit does not fetch {given!r:.60}.")
    name = "An image"
    if isinstance(given, str | os.PathLike):
        name, file = os.fspath(given), OpenFile(user_path(given))
        given = bytes(file.read(0, min(file.size, MAX_IMAGE_BYTES + 1)))
    if not isinstance(given, bytes | Image.Image):
        raise InputError(f"An image is a path, a data URL, bytes or an image of Pillow's, not {given!r:.60}.")
    if isinstance(given, bytes) and len(given) > MAX_IMAGE_BYTES:
        raise InputError(f"{name} is larger than the {format_size(MAX_IMAGE_BYTES)} that snugfit reads of an image.")
    (picture := Picture(name, given)).check()
    return picture

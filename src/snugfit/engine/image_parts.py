"""Takes the images out of messages, as OpenAI's clients and transformers' users give them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from snugfit.data.messages import IMAGE, Message, as_messages
from snugfit.spec.errors import InputError

if TYPE_CHECKING:
    from snugfit.vision.pictures import Picture

MAX_IMAGES = 64
_KEYS = ("image_url", "image", "url", "path")


def with_images(given: Sequence[Any], place: str, files: bool) -> list[Message]:
    """As `as_messages`. A message that has pictures lists them as its `images`. They may be paths only with `files`."""
    found = [[*filter(_is_image, _parts(message))] for message in given]
    if sum(map(len, found)) > MAX_IMAGES:
        raise InputError(f"{place} has more than the {MAX_IMAGES} images that snugfit reads of a conversation.")
    marked = (
        message | {"content": [{"type": "text", "text": IMAGE} if _is_image(p) else p for p in _parts(message)]}
        if own
        else message
        for message, own in zip(given, found, strict=True)
    )
    messages = as_messages([*marked], place)
    return [
        m | {"images": [_picture(part, files) for part in own]} if own else m
        for m, own in zip(messages, found, strict=True)
    ]


def image_message(text: str, images: Any) -> dict[str, Any]:
    """A user's message with one image or a list of them before its text."""
    listed = images if isinstance(images, list | tuple) else [images]
    return {
        "role": "user",
        "content": [*({"type": "image", "image": each} for each in listed), {"type": "text", "text": text}],
    }


def _parts(message: Any) -> list[Any]:
    return content if isinstance(message, dict) and isinstance(content := message.get("content"), list) else []


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _picture(part: dict[str, Any], files: bool) -> "Picture":
    from snugfit.vision.pictures import open_picture  # no limit should pay for Pillow without an image

    given = next((part[key] for key in _KEYS if part.get(key) is not None), None)
    return open_picture(given.get("url") if isinstance(given, dict) else given, files)

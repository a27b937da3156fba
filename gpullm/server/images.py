"""The images of a request, which every API sends in base64.

This is the only way from a client's text to an image, and it hands `InputImage` nothing but bytes. So no request can
make the server open a path or fetch a URL.
"""

import asyncio
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer, PlainValidator

from gpullm.chat.chat import MAX_CHAT_PIXELS, MAX_IMAGES
from gpullm.images import InputImage, base64_bytes, data_url_bytes
from gpullm.server import limits
from gpullm.server.errors import field_error

_URL_OR_PATH = re.compile(r"[:.]")  # only for a clearer error, as neither is in base64
_MAX_PATH_LENGTH = 4096
_DETAILS = None, "auto", "high", "original", "low"
_LOW_DETAIL_SIZE = 512, 512  # as OpenAI has it

_decoders = ThreadPoolExecutor(limits.MAX_DECODING_IMAGES, "gpullm-images")


class InlineImage:
    """An image as a client has sent it. It is checked when it is decoded, since by then its place is known.

    Attributes:
        given: What should be base64, alone or in a `data:` URL.
        detail: OpenAI's field of that name.
        decoded: The image, once `decode` has run.
        pixel_count: How many pixels it had as it was sent.
    """

    decoded: InputImage
    pixel_count: int

    def __init__(self, given: object, detail: object = None) -> None:
        self.given, self.detail = given, detail

    def decode(self) -> None:
        """Set `decoded`, or raise a `ValueError` that quotes none of the data."""
        if self.detail not in _DETAILS:
            raise ValueError("its detail must be auto, low, high or original")
        self.decoded = InputImage(_inline_bytes(self.given))
        self.pixel_count = math.prod(self.decoded.size)
        if self.detail == "low" and max(self.decoded.size) > max(_LOW_DETAIL_SIZE):
            (pixels := self.decoded.pixels().copy()).thumbnail(_LOW_DETAIL_SIZE)
            self.decoded = InputImage(pixels)

    def part(self) -> dict[str, Any]:
        """Return the decoded image as a part of a `Chat`'s message."""
        return {"type": "image", "image": self.decoded}


ImageField = Annotated[
    InlineImage, PlainValidator(lambda given: InlineImage(given)), PlainSerializer(lambda image: image.given)
]
"""A field of a body that holds one image."""

Images = Mapping[str, InlineImage]
"""Images by their places in a request, such as `messages.0.images.1`."""


def find_images(holder: object, place: str = "") -> Iterator[tuple[str, InlineImage]]:
    """Yield each image in a parsed body, after its place."""
    if isinstance(holder, InlineImage):
        yield place, holder
        return
    fields = vars(holder) if isinstance(holder, BaseModel) else holder
    for key, value in fields.items() if isinstance(fields, dict) else enumerate(fields if type(fields) is list else ()):
        if value and not isinstance(value, str | int | float):
            yield from find_images(value, f"{place}.{key}" if place else str(key))


def encoded_size(images: Images) -> int:
    """Return the characters that the images take in their request."""
    return sum(len(image.given) for image in images.values() if isinstance(image.given, str))


async def decode_images(images: Images) -> None:
    """Decode a request's images one by one, so that requests take turns, and none goes on once its client has left."""
    if len(images) > MAX_IMAGES:
        place = list(images)[MAX_IMAGES]
        raise field_error(place, f"the request has {len(images):,} images, and the limit is {MAX_IMAGES:,}")
    pixels = 0
    for place, image in images.items():
        try:
            await asyncio.get_running_loop().run_in_executor(_decoders, image.decode)
        except ValueError as error:
            raise field_error(place, f"the image at {place} cannot be used: {error}") from None
        if (pixels := pixels + image.pixel_count) > MAX_CHAT_PIXELS:
            raise field_error(place, f"the images up to {place} have more than {MAX_CHAT_PIXELS:,} pixels in all")


def message_content(pieces: Iterable[str | InlineImage], separator: str = "") -> str | list[dict[str, Any]]:
    """Return texts and decoded images as a message's content. `separator` goes between neighbouring texts."""
    parts: list[dict[str, Any]] = []
    for _, run in itertools.groupby(filter(None, pieces), type):
        each = list(run)
        parts += [one.part() for one in each if isinstance(one, InlineImage)]
        if text := separator.join(one for one in each if isinstance(one, str)):
            parts.append({"type": "text", "text": text})
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def _inline_bytes(given: object) -> bytes:
    if isinstance(given, str) and given[:5].lower() == "data:":
        return data_url_bytes(given)
    if not isinstance(given, str) or _URL_OR_PATH.search(given, endpos=_MAX_PATH_LENGTH):
        raise ValueError("it must be inline, in base64, since the server fetches no URL and opens no file")
    return base64_bytes(given)

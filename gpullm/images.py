"""Input images: a file, bytes or a PIL image, checked against the limits and turned into upright 8-bit RGB.

Pillow is imported with the first image, so a program that sends none does not wait for it.
"""

import base64
import binascii
import hashlib
import io
import os
import re
import struct
import threading
from collections import OrderedDict
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gpullm.storage import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 64 << 20
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_SIDE = 65_535  # as in JPEG. Resizing takes up to 48 bytes for each pixel of a side.

# Pillow has dozens of other readers, some of which start other programs.
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SIZES_KEPT = 4096
_TURNS = {  # for each orientation of EXIF, the `Image.Transpose` that undoes it
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

_sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # of the files that decoded lately, by digest
_sizes_lock = threading.Lock()


class InputImage:
    """An immutable image that is known to decode. Two are equal if they came from the same bytes or pixels.

    A file is kept compressed. One that was seen lately is not decoded again until its pixels are needed, so a
    conversation that sends its screenshots with every turn pays only for their hashes.

    Attributes:
        digest: A hash of its bytes or its pixels.
        size: Its width and height, once upright.
    """

    def __init__(self, source: "Image | bytes | str | os.PathLike[str]") -> None:
        """Read and check an image. A string is a path. Raises a `ValueError` that says why one cannot be used."""
        self._source: Any  # bytes, or an RGB image
        if isinstance(source, str | os.PathLike):
            source = _read(source)
        if isinstance(source, bytes | bytearray | memoryview):
            self._source = bytes(source)
            _require_bytes(len(self._source))
            self.digest = hashlib.sha256(self._source).digest()
            self.size = self._checked_size()
            return
        from PIL.Image import Image

        if not isinstance(source, Image):
            raise TypeError(f"an image must be a PIL image, a path or bytes, not {type(source).__name__}")
        self._source = picture = _upright_rgb(source)
        self.size = picture.size
        self.digest = hashlib.sha256(f"{self.size}".encode() + picture.tobytes()).digest()

    def pixels(self) -> "Image":
        """Return it as an RGB image, which the caller must not change."""
        return _decoded(self._source) if isinstance(self._source, bytes) else self._source

    def data_url(self) -> str:
        """Return it as a `data:` address: the file's own bytes, or else a PNG."""
        from PIL import Image

        file = io.BytesIO(self._source if isinstance(self._source, bytes) else b"")
        if not isinstance(self._source, bytes):
            self._source.save(file, "PNG")
        kind = str(Image.open(file, formats=_FORMATS).format).lower().replace("mpo", "jpeg")  # as many phones' are
        return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InputImage) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return "<image of {} x {} pixels>".format(*self.size)

    def _checked_size(self) -> tuple[int, int]:
        size = _sizes.get(self.digest) or self.pixels().size
        with _sizes_lock:
            _sizes[self.digest] = size
            _sizes.move_to_end(self.digest)
            if len(_sizes) > _SIZES_KEPT:
                _sizes.popitem(last=False)
        return size


def data_url_bytes(url: str) -> bytes:
    """Return the bytes of a `data:` address. Its media type is ignored, since the bytes say what they are."""
    if not (start := _DATA_URL.match(url)):
        raise ValueError("an image's URL must start with data:image/...;base64, since gpullm fetches nothing")
    return base64_bytes(url[start.end() :])


def base64_bytes(text: str) -> bytes:
    """Return an image's bytes from base64, which may be URL-safe, have line breaks, or lack its padding."""
    text = "".join(text.split()).rstrip("=")
    _require_bytes(len(text) * 3 // 4)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("the image's data is not valid base64") from None


def _read(name: "str | os.PathLike[str]") -> bytes:
    if isinstance(name, str) and re.match("data:|https?://", name):
        raise ValueError("an image's name is a path; a data: address goes in an image_url part, and no URL is fetched")
    with user_path(name).open("rb") as file:
        return file.read(MAX_IMAGE_BYTES + 1)


def _require_bytes(count: int) -> None:
    if count > MAX_IMAGE_BYTES:
        raise ValueError(f"the image is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")


@lru_cache(1)  # a new image is checked, and then encoded
def _decoded(data: bytes) -> "Image":
    from PIL import Image

    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("the data is not a PNG, JPEG, WebP, GIF or BMP image, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise ValueError(f"the image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise ValueError(f"the image cannot be decoded: {error}") from None
    return _upright_rgb(picture)


def _upright_rgb(picture: "Image") -> "Image":
    """Return a copy that looks as in a viewer: turned as its EXIF says, and on white where it is transparent."""
    from PIL import Image

    width, height = picture.size
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise ValueError(f"the image has {width:,} x {height:,} pixels, and may have from 1 to {MAX_IMAGE_PIXELS:,}")
    if max(width, height) > MAX_IMAGE_SIDE:
        raise ValueError(f"the image has {width:,} x {height:,} pixels, and a side may have {MAX_IMAGE_SIDE:,}")
    if picture.mode in ("I", "F"):
        raise ValueError(f"an image of mode {picture.mode} does not say which value is white; convert it to L or RGB")
    try:
        picture = _upright(picture)
        if picture.mode.startswith("I;16"):  # which Pillow would clip to 255, not scale
            levels = np.asarray(picture)
            is_clear = levels == picture.info.get("transparency", -1)
            picture = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture.info = {}  # or it would be turned again if it came back as a PIL image
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"the image cannot be decoded: {error}") from None


def _upright(picture: "Image") -> "Image":
    """Return a copy that is turned as its EXIF says. As in a viewer, EXIF that cannot be read turns nothing.

    `ImageOps.exif_transpose` also writes the other tags anew, and so fails if any one of them is malformed.
    """
    from PIL import ExifTags, Image

    picture.load()
    try:
        turn = _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        turn = None
    return picture.transpose(Image.Transpose[turn]) if turn else picture.copy()

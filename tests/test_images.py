"""Photographs as people have them give the picture that a viewer shows, and bad ones are refused with the cause."""

import base64
import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from gpullm import Chat, images
from gpullm.chat import chat as chat_module
from gpullm.images import InputImage

# Four flat quarters, which survive JPEG, and which tell all eight orientations apart.
COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [240, 240, 240]]], np.uint8)
UPRIGHT = COLOURS.repeat(16, 0).repeat(32, 1)
GREYS = UPRIGHT.mean(-1).astype(np.uint8)


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_shows(source, expected):
    image = InputImage(source)
    assert image.pixels().mode == "RGB" and image.size == image.pixels().size == expected.shape[1::-1]
    assert abs(np.asarray(image.pixels(), int) - expected.reshape(*expected.shape[:2], -1)).mean() < 4


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", data) + chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_every_exif_orientation_comes_out_upright(kind):
    across = UPRIGHT.swapaxes(0, 1)
    stored = [*(UPRIGHT, UPRIGHT[:, ::-1], UPRIGHT[::-1, ::-1], UPRIGHT[::-1])]
    stored += [across, across[::-1], across[::-1, ::-1], across[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        data = saved(Image.fromarray(pixels), kind, exif=exif, quality=95)
        assert_shows(data, UPRIGHT)
        assert_shows(data, UPRIGHT)  # whose size is now remembered
        assert_shows(Image.open(io.BytesIO(data)), UPRIGHT)
        assert_shows(InputImage(data).pixels(), UPRIGHT)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_malformed_exif_does_not_spoil_whole_pixels(kind):
    orientation, text_for_a_number = struct.pack(">HHIH2x", 0x112, 3, 1, 3), struct.pack(">HHI4s", 0x128, 2, 4, b"dpi")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + orientation + text_for_a_number + bytes(4)
    assert_shows(saved(Image.fromarray(UPRIGHT[::-1, ::-1]), kind, exif=exif, quality=95), UPRIGHT)
    assert_shows(saved(Image.fromarray(UPRIGHT), kind, exif=exif.replace(b"MM", b"??"), quality=95), UPRIGHT)


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("P", "PNG"), ("P", "GIF"), ("RGB", "BMP"), ("RGBA", "WEBP"), ("L", "JPEG")]
)
def test_each_mode_keeps_its_colours(mode, kind):
    picture = Image.fromarray(GREYS if mode == "L" else UPRIGHT)
    picture = picture.quantize() if mode == "P" else picture.convert(mode)
    for source in (picture, saved(picture, kind, quality=95)):
        assert_shows(source, GREYS if mode == "L" else UPRIGHT)


def test_16_bits_are_scaled_and_not_clipped():
    for pixels, colour_type in ((GREYS, 0), (UPRIGHT, 2)):
        assert_shows(png(64, 32, 16, colour_type, (pixels.astype(int) * 257).astype(">u2")), pixels)


def test_what_is_transparent_is_white():
    alpha, on_white = np.full((32, 64), 255, np.uint8), UPRIGHT.copy()
    alpha[:16, :32], on_white[:16, :32] = 0, 255
    palette, greys = Image.fromarray(UPRIGHT).quantize(), np.where(alpha, GREYS, 255)
    assert_shows(saved(Image.fromarray(np.dstack([UPRIGHT, alpha]))), on_white)
    assert_shows(saved(Image.fromarray(np.dstack([UPRIGHT, alpha])), "WEBP", lossless=True), on_white)
    assert_shows(saved(palette, transparency=palette.getpixel((0, 0))), on_white)
    assert_shows(saved(Image.fromarray(UPRIGHT), transparency=(200, 30, 30)), on_white)
    assert_shows(saved(Image.fromarray(np.dstack([GREYS, alpha]))), greys)
    levels = np.where(alpha, GREYS.astype(np.uint16) * 257, 7).astype(np.uint16)
    assert_shows(saved(Image.fromarray(levels), transparency=7), greys)


def test_a_pil_image_is_copied():
    image = InputImage(picture := Image.fromarray(UPRIGHT))
    picture.paste(0, (0, 0, 64, 32))
    assert image == InputImage(Image.fromarray(UPRIGHT)) != InputImage(picture)
    assert np.array_equal(image.pixels(), UPRIGHT)


def part_of(source):
    return Chat([{"role": "user", "content": [{"type": "image", "image": source}]}]).images[0]


def by_url(url):
    return Chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]).images[0]


def test_a_path_bytes_and_a_data_address_are_one_image(tmp_path):
    (path := tmp_path / "a photo.jpeg").write_bytes(data := saved(Image.fromarray(UPRIGHT), "JPEG"))
    texts = base64.b64encode(data), base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")
    addresses = [by_url(f"data:image/png;base64,{text.decode()}") for text in texts]
    assert len({*map(part_of, (path, str(path), data, bytearray(data), InputImage(data))), *addresses}) == 1


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_damaged_files_are_read_or_refused_with_a_value_error(kind):
    random, data = np.random.default_rng(0), saved(Image.fromarray(UPRIGHT), kind)
    with pytest.raises(ValueError, match=r"messages\[0\].content\[0\]: .*(cannot be decoded|damaged)"):
        part_of(data[: len(data) * 3 // 4])
    refused = 0
    for _ in range(40):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(0, min(len(data), 200), 3)] = random.integers(0, 4, 3)
        try:
            assert part_of(damaged.tobytes()).pixels().mode == "RGB"
        except ValueError:
            refused += 1
    assert refused


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_are_checked_before_decoding(monkeypatch):
    for side in (9000, 10_000, 60_000):
        with pytest.raises(ValueError, match="80,000,000"):
            part_of(png(side, side, 8, 0, []))
    with pytest.raises(ValueError, match="limit of 64 MiB"):
        part_of("/dev/zero")
    with pytest.raises(ValueError, match="501 images, and the limit is 500"):
        Chat([{"role": "user", "content": [{"type": "image", "image": b"not read"}] * 501}])
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        by_url("data:;base64," + "!" * (2 << 20))
    monkeypatch.setattr(chat_module, "MAX_CHAT_PIXELS", 5000)
    with pytest.raises(ValueError, match=r"up to messages\[0\].content\[2\] have more"):
        Chat([{"role": "user", "content": [{"type": "image", "image": Image.fromarray(UPRIGHT)}] * 4}])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: part_of(png(20_000_000, 1, 1, 0, np.zeros((1, 1), np.uint8))), ValueError, "a side may have 65,535"),
        (lambda: part_of(b""), ValueError, "not a PNG, JPEG, WebP"),
        (lambda: part_of(saved(Image.fromarray(UPRIGHT), "EPS")), ValueError, "not a PNG, JPEG, WebP"),
        (lambda: part_of(Image.new("F", (2, 2))), ValueError, "which value is white"),
        (lambda: part_of(Image.new("RGB", (0, 2))), ValueError, "0 x 2 pixels"),
        (lambda: part_of(UPRIGHT), TypeError, "a PIL image, a path or bytes, not ndarray"),
        (lambda: part_of(None), ValueError, 'needs the key "image"'),
        (lambda: part_of("no such photo.png"), FileNotFoundError, "no such photo"),
        (lambda: part_of("https://example.com/a.png"), ValueError, "no URL is fetched"),
        (lambda: by_url("file:///dev/zero"), ValueError, "fetches nothing"),
        (lambda: by_url("data:image/png;base64,é?"), ValueError, "not valid base64"),
        (lambda: Chat([{"role": "system", "content": [{"type": "image", "image": b""}]}]), ValueError, "user or of a"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_program_without_images_does_not_import_pillow():
    script = "import sys; from gpullm import LLM, Chat; Chat([{'role': 'user'}]); sys.exit('PIL' in sys.modules)"
    assert not subprocess.run([sys.executable, "-c", script], check=False).returncode

import base64
import io
import socket
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from anybit.data import images
from anybit.data.images import image_digest, read_images
from anybit.errors import InputError

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def flag():
    """Blue, with a red top left quarter."""
    image = Image.new("RGB", (64, 32), BLUE)
    image.paste(RED, (0, 0, 32, 16))
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(source):
    (image,) = read_images([source])
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def assert_like(found, image):
    assert found.shape == np.shape(image) and np.abs(found - np.asarray(image)).mean() < 8


def png_header(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    size = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + size + chunk(b"IDAT")


def test_every_kind_of_source_gives_the_same_image(tmp_path):
    (path := tmp_path / "my flag.JPG").write_bytes(data := saved(flag()))  # a PNG, for all that
    urls = [
        "data:image/png;base64," + base64.b64encode(data).decode(),
        "DATA:image/jpeg;BASE64," + base64.encodebytes(data).decode(),
        "data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    found = read_images([flag(), data, bytearray(data), path, str(path), *urls], opens_paths=True)
    assert set(map(image_digest, found)) == {image_digest(flag())}
    assert image_digest(flag().rotate(180)) != image_digest(flag())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation, stored", [(3, 180), (6, 90), (8, -90)])
def test_a_photo_is_turned_upright(kind, orientation, stored):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(flag().rotate(stored, expand=True), kind, exif=exif)
    assert_like(read(data), flag())
    assert_like(read(Image.open(io.BytesIO(data))), flag())
    assert_like(read(read_images([data])[0]), flag())  # and only once


@pytest.mark.parametrize(
    "mode, kind", [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "GIF"), ("P", "PNG"), ("RGB", "BMP")]
)
def test_other_colour_modes_keep_their_colours(mode, kind):
    assert_like(read(saved(flag().convert(mode), kind)), flag())


@pytest.mark.parametrize("dtype, kind", [("u1", "JPEG"), ("<u2", "PNG"), (">u2", "TIFF")])
def test_grey_keeps_its_shades(dtype, kind):
    shades = np.tile(np.arange(0, 256, 4), (8, 1))
    stored = (shades * (1 if dtype == "u1" else 257)).astype(dtype)
    assert_like(read(saved(Image.fromarray(stored), kind)), np.stack([shades] * 3, -1))


@pytest.mark.parametrize(
    "mode, kind", [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("P", "PNG")]
)
def test_what_is_transparent_is_white(mode, kind):
    drawing = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    found = read(saved(drawing.convert(mode), kind))
    assert tuple(found[0, 0]) == (0, 0, 0) and tuple(found[4, 4]) == WHITE


def test_heic_is_read_or_names_its_package(monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    (exif := Image.Exif())[0x0112] = 6
    stored = heif.from_bytes("RGB", (32, 64), flag().rotate(90, expand=True).tobytes())
    stored.save(file := io.BytesIO(), exif=exif.tobytes())
    assert_like(read(file.getvalue()), flag())
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match="pip install pillow-heif"):
        read(file.getvalue())


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_large_photo_is_reduced(kind, monkeypatch):
    monkeypatch.setattr(images, "KEPT_PIXELS", 64 * 32)
    assert_like(read(saved(flag().resize((512, 256), Image.Resampling.NEAREST), kind)), flag())


@pytest.mark.parametrize(
    "last, words",
    [
        ([png_header(12_000, 10_001)], "Image 2: The limit is 120,000,000 pixels.*12,000 x 10,001"),
        ([png_header(60_000, 60_000)], "The limit is 120,000,000 pixels"),
        ([png_header(1, 201)], "at most 200 times"),
        ([Image.new("RGB", (0, 0))], "0 x 0"),
        ([saved(flag())] * 32, "33 images, and the limit is 32"),
    ],
    ids=["large", "huge", "thin", "empty", "many"],
)
def test_limits_hold_before_any_image_is_decoded(last, words, monkeypatch):
    first = saved(flag())
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(InputError, match=words):
        read_images([first, *last])


def test_the_limit_on_bytes_holds_for_every_source(tmp_path, monkeypatch):
    (path := tmp_path / "flag.bmp").write_bytes(data := saved(flag(), "BMP"))
    monkeypatch.setattr(images, "MAX_BYTES", len(data) - 10)
    for source in (data, path, "data:;base64," + base64.b64encode(data).decode()):
        with pytest.raises(InputError, match="larger than the limit"):
            read_images([source], opens_paths=True)


@pytest.mark.parametrize(
    "source, words",
    [
        (b"", "not JPEG, PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not JPEG, PNG"),
        (saved(flag(), "JPEG")[:-60], "damaged"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "must begin like"),
        (np.zeros((8, 8, 3)), "not ndarray"),
        (Image.new("F", (8, 8)), "floats"),
        ("nowhere.png", "'nowhere.png': It cannot be read: No such file"),
        (".", "It cannot be read"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_no_image_names_the_cause(source, words):
    with pytest.raises(InputError, match=words):
        read_images([source], opens_paths=True)


def test_no_url_is_fetched_and_no_path_is_opened_unasked(tmp_path):
    flag().save(path := tmp_path / "flag.png")
    for source in (path, str(path)):
        with pytest.raises(InputError, match="No path is opened"):
            read_images([source])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/flag.png", path.as_uri()):
            with pytest.raises(InputError, match="fetches no URL"):
                read_images([url], opens_paths=True)
        with pytest.raises(BlockingIOError):
            listener.accept()

"""Reads users' images, as upright RGB. Nothing here reaches the network."""

import base64
import hashlib
import io
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from anybit.errors import AnybitError, InputError, first_line

MAX_IMAGES = 32  # in one prompt
MAX_BYTES = 64 * 2**20
MAX_PIXELS = 120_000_000
MAX_ASPECT_RATIO = 200  # a processor that fixes the short side makes the long one this much longer
KEPT_PIXELS = 4096**2  # as many as the most demanding processors use

# Pillow knows more, but runs another program for some, such as PostScript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIC = re.compile(rb".{4}ftyp(he[iv][cxms]|m[is]f1(?!.{4,24}avi[fs]))", re.S)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.I)
_DATA_URL = re.compile(r"data:([^,]{0,200}),", re.I)


def read_images(sources: Sequence[Any], opens_paths: bool = False) -> list[Image.Image]:
    """Of PIL images, files' bytes and data URLs. Only `opens_paths` lets it touch a file.

    All are held to the limits before the first is decoded.
    """
    if len(sources) > MAX_IMAGES:
        raise InputError(
            f"There are {len(sources):,} images, and the limit is {MAX_IMAGES}. Leave some out."
        )
    opened = []
    for number, source in enumerate(sources, 1):
        is_path = isinstance(source, os.PathLike) or (
            isinstance(source, str) and not _DATA_URL.match(source) and not _URL.match(source)
        )
        name = f"Image {os.fspath(source)!r:.200}" if is_path and opens_paths else f"Image {number}"
        with _named(name):
            if is_path and not opens_paths:
                raise InputError("It must be a data URL. No path is opened here.")
            image = _opened(_file_bytes(Path(source)) if is_path else source)
            _check_size(*image.size)
            opened.append((name, image, image is not source))
    images = []
    while opened:  # each is let go once it is reduced
        name, image, is_ours = opened.pop(0)
        with _named(name):
            images.append(_decoded(image, is_ours))
    return images


def image_digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256(f"{image.mode} {image.size}".encode())
    digest.update(image.tobytes())
    return digest.digest()


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except AnybitError as error:
        raise InputError(f"{name}: {error}") from error
    except Exception as error:  # each decoder fails in its own way
        raise InputError(f"{name}: It is damaged ({first_line(error)}). Save it again.") from error


def _file_bytes(path: Path) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"It cannot be read: {reason}.") from error


def _url_bytes(url: str) -> bytes:
    if not (header := _DATA_URL.match(url)):
        raise InputError("anybit fetches no URL. Give the image itself, or a data URL.")
    if not header[1].lower().endswith(";base64"):
        raise InputError("Its data URL must begin like data:image/png;base64,")
    _check_bytes((len(url) - header.end()) * 3 // 4 - 2)
    text = "".join(unquote(url[header.end() :]).split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise InputError(f"Its data URL is not valid base64: {first_line(error)}") from error


def _opened(source: Any) -> Image.Image:
    """With only its header read."""
    if isinstance(source, Image.Image):
        return source
    data = _url_bytes(source) if isinstance(source, str) else source
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(
            "It must be a PIL image, a file's bytes, a path or a data URL, not "
            f"{type(source).__name__}."
        )
    _check_bytes(len(data))
    if _HEIC.match(data):
        return _opened_heic(io.BytesIO(data))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            return Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise _too_large("far more") from error
    except UnidentifiedImageError as error:
        raise InputError(f"It is not {', '.join(_FORMATS)} or HEIC. Save it as one.") from error


def _opened_heic(file: io.BytesIO) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise InputError("HEIC needs another package: pip install pillow-heif") from error
    image: Image.Image = HeifImageFile(file)
    return image


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"It is larger than the limit of {MAX_BYTES >> 20} MiB. Save it smaller.")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large(f"{width:,} x {height:,}")
    if max(width, height, 1) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"It has {width:,} x {height:,} pixels, and one side may be at most "
            f"{MAX_ASPECT_RATIO} times the other. Crop it."
        )


def _too_large(size: str) -> InputError:
    return InputError(f"The limit is {MAX_PIXELS:,} pixels, and it has {size}. Scale it down.")


def _decoded(image: Image.Image, is_ours: bool) -> Image.Image:
    if is_ours:
        image.draft(None, _kept_size(image))  # a JPEG decodes faster at a fraction of its size
    image = _rgb(ImageOps.exif_transpose(image))
    image.info = {}  # so that nothing turns it again
    return image.resize(_kept_size(image), Image.Resampling.LANCZOS, reducing_gap=3)


def _kept_size(image: Image.Image) -> tuple[int, int]:
    scale = min(1, math.sqrt(KEPT_PIXELS / (image.width * image.height)))
    return int(image.width * scale), int(image.height * scale)


def _rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit values, and shows whatever lies under transparency."""
    if image.mode == "F":
        raise InputError("Its pixels are floats, whose range is unknown. Save it in 8 or 16 bits.")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

"""Reading a chat's image: once to check it, and again for each batch that it is in."""

import hashlib
import io
from pathlib import Path
from typing import Any

from shardtrain.data.preparing.pictures import upright
from shardtrain.errors import UserError
from shardtrain.extras import require

MOST_PIXELS = 80_000_000
MOST_BYTES = 500_000_000
# Pillow knows more, and would start another program for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")


def read_image(content: Path | bytes, longest_side: int | None) -> tuple[Any, int]:
    """A Pillow image in RGB, and a hash of its file."""
    pillow = require("PIL.Image", "vision")
    stored = content if isinstance(content, bytes) else _read(content)
    try:
        with pillow.open(io.BytesIO(stored), formats=_FORMATS) as opened:  # which reads only the header
            if opened.width * opened.height > MOST_PIXELS:
                raise pillow.DecompressionBombError
            image = upright(opened)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise UserError(
            f"{name_of(content)} has more than {MOST_PIXELS:,} pixels, which is the limit. Shrink it."
        ) from None
    except pillow.UnidentifiedImageError:
        raise UserError(f"{name_of(content)} is no image in {', '.join(_FORMATS)}. Replace it.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{name_of(content)} is damaged ({error}). Replace it.") from error
    if longest_side:
        image.thumbnail((longest_side, longest_side), reducing_gap=None)
    return image, int.from_bytes(hashlib.sha256(stored).digest()[:8]) >> 1


def name_of(content: Path | bytes) -> str:
    return "an image in the row" if isinstance(content, bytes) else f"the image {content!s:.300}"


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UserError(f"{name_of(path)} is missing.")
        if path.stat().st_size > MOST_BYTES:
            raise UserError(f"{name_of(path)} has more than {MOST_BYTES:,} bytes, which is the limit.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{name_of(path)} cannot be read: {error.strerror}.") from error

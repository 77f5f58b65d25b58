"""Decoding images. Training, testing and prediction all come through here."""

import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from protoprop.data.readers.formats import file_head, unsupported_image_reason
from protoprop.support.errors import InputError

MAX_PIXELS = 150_000_000
# Named, because Pillow would also hand EPS files, which are programs, to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "QOI")
_BENCHMARK_CROP = 224 / 256
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PADDING = (128, 128, 128)
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"

Fit = Literal["stretch", "pad", "center"]
ImageSource = str | Path | Image.Image | np.ndarray


@dataclass(frozen=True)
class View:
    """How an image becomes a square of `size` pixels.

    stretch: the whole image, resized. pad: the whole image between grey bars.
    center: the benchmarks' crop; the shorter side to size × 256 / 224, then the middle.

    white: its value in images of more than 8 bits. With None, such an image is read only if it
    fills its type's range. With 0, each gets the first usual range that it fits.
    """

    size: int
    fit: Fit
    white: float | None = 0


class ImageError(InputError):
    def __init__(self, place: str, cause: str) -> None:
        super().__init__(place, cause)
        self.place = place
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}. Replace the image or leave it out."


def load_image(source: ImageSource, view: View) -> NDArray[np.uint8]:
    """(size, size, 3) RGB. Arrays are (height, width[, channels]); floats run from 0 to 1."""
    return fit_to_view(decode_rgb(source, view.white), view)


def decode_rgb(source: ImageSource, white: float | None = 0) -> Image.Image:
    """The image as a viewer shows it: turned as its EXIF tag says, in RGB, on white."""
    if isinstance(source, np.ndarray):
        return _rgb(_from_array(source, white))
    if (image := decode_image(source)).mode == "RGB":
        return image
    # Pillow's own conversion clips deep images at 255, which turns them white.
    values = finite_pixels(image)
    return _rgb(to_eight_bit(values, _white(values, white, str(source))))


def finite_pixels(image: Image.Image | np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.asarray(image), posinf=0, neginf=0)


def _white(values: np.ndarray, white: float | None, place: str) -> float:
    high, floats = values.max(), values.dtype.kind == "f"
    if white == 0:
        return 65535 if values.dtype.str[1:] == "u2" or high > 255 else 255 if high > 1 else 1
    if white and white >= 255 and floats and high <= 1:
        return 1  # fractions of white, for a model whose own images are not
    if white and np.median(values) <= 2 * white:
        return white
    if not white and (high <= 1 if floats else 4095 < high <= 65535):
        return 1 if floats else 65535
    known = f"white is {white:g}" if white else "the training images have 8 bits"
    raise ImageError(place, f"its range is unknown: its values end at {high:g}, but {known}")


def decode_image(source: str | Path | Image.Image) -> Image.Image:
    """Upright, and in RGB unless it has more than 8 bits."""
    if not isinstance(source, str | Path | Image.Image):
        raise InputError(
            f"An image cannot be a {type(source).__name__}. Give a path, a PIL image or an array."
        )
    try:
        return _rgb(_turned(source)) if isinstance(source, Image.Image) else _from_file(source)
    except ImageError:
        raise
    # Pillow's decoders raise many kinds of error on damaged files.
    except Exception as error:
        cause = unsupported_image_reason(source) if isinstance(source, str | Path) else ""
        raise ImageError(str(source), cause or describe_read_error(error)) from None


def fit_to_view(image: Image.Image, view: View) -> NDArray[np.uint8]:
    size, bilinear = view.size, Image.Resampling.BILINEAR
    if view.fit == "pad":
        scale = size / max(image.size)
        width, height = (max(1, round(side * scale)) for side in image.size)
        square = Image.new("RGB", (size, size), _PADDING)
        corner = ((size - width) // 2, (size - height) // 2)
        square.paste(image.resize((width, height), bilinear), corner)
        return np.array(square)
    box = None
    if view.fit == "center":
        side = min(image.size) * _BENCHMARK_CROP
        left, top = (image.width - side) / 2, (image.height - side) / 2
        box = (left, top, left + side, top + side)
    return np.array(image.resize((size, size), bilinear, box))


def describe_read_error(error: Exception) -> str:
    """Why a file could not be read, without its path."""
    if isinstance(error, FileNotFoundError):
        return "missing"
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a known format"
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    return f"unreadable ({getattr(error, 'strerror', None) or error})"


def _from_file(path: str | Path) -> Image.Image:
    try:
        return _read(path, path)
    except (OSError, SyntaxError, ValueError):
        with suppress(OSError, SyntaxError, ValueError):
            if image := _mended(path):
                return image
        raise


def _read(source: str | Path | io.BytesIO, path: str | Path) -> Image.Image:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    formats += ["TGA"] * str(path).lower().endswith(".tga")  # It has no signature.
    with Image.open(source, formats=formats) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ImageError(str(path), _TOO_LARGE)
        return _rgb(_turned(image))


def _mended(path: str | Path) -> Image.Image | None:
    """A JPEG or PNG with all its pixels, and a flaw around them that viewers pass over."""
    if (first := file_head(path)).startswith(b"\xff\xd8"):
        # If only the end marker is absent, bytes put before it change nothing.
        raw, fillers = Path(path).read_bytes(), (b"", bytes(range(254, 0, -1)))
        one, other = (_read(io.BytesIO(raw + fill + b"\xff\xd9"), path) for fill in fillers)
        return one if one == other else None
    if not first.startswith(b"\x89PNG"):
        return None
    raw, start = Path(path).read_bytes(), 8
    kept = [raw[:start]]
    while start < len(raw):
        end = start + 12 + int.from_bytes(raw[start : start + 4])
        if raw[start + 4 : start + 8] in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"eXIf", b"IEND"):
            kept.append(raw[start:end])
        start = end
    return _read(io.BytesIO(b"".join(kept)), path)


def _turned(image: Image.Image) -> Image.Image:
    # ImageOps.exif_transpose rewrites the tags, and fails on the odd ones that cameras write.
    image.load()
    turn = None
    with suppress(Exception):  # A damaged EXIF block says nothing about the pixels.
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _from_array(array: np.ndarray, white: float | None) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(
            f"An image array cannot have the shape {array.shape}. "
            "Give (height, width) or (height, width, channels)."
        )
    kind = array.dtype.kind
    full = 1 if kind in "fb" else 255
    # Floats up to 1 are fractions of white, unless the model's own images were such floats.
    own = white and kind == "f" and (white < 255 or array.max() > 1)
    if own or array.dtype.str[1:] == "u2":
        return to_eight_bit(values := finite_pixels(array), _white(values, white, "An image array"))
    if kind not in "fbui" or not 0 <= array.min() <= array.max() <= full:
        raise InputError(f"An image array of {array.dtype} must hold values from 0 to {full}.")
    return to_eight_bit(array, full)


def to_eight_bit(values: np.ndarray, white: float) -> Image.Image:
    scaled = values.astype(np.float32) * (255 / white) + 0.5
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return image
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Inks mean little without their profile. A damaged one is ignored, as viewers do.
        with suppress(ImageCms.PyCMSError):
            profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")

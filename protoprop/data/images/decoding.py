"""Decoding images, in the one way that training, testing and prediction all share."""

import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from protoprop.data.readers.formats import read_first_bytes, unsupported_image_reason
from protoprop.support.errors import InputError

MAX_PIXELS = 150_000_000
# The formats are named because Pillow would also hand EPS files, which are programs, to
# Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "QOI")
_BENCHMARK_CROP = 224 / 256
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_ESSENTIAL_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"eXIf", b"IEND")
_PADDING_COLOUR = (128, 128, 128)
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"

Fit = Literal["stretch", "pad", "center"]
ImageSource = str | Path | Image.Image | np.ndarray


@dataclass(frozen=True)
class View:
    """How an image becomes a square of 8-bit pixels.

    Args:
        size: The square's height and width in pixels.
        fit: "stretch" resizes the whole image, and "pad" keeps its proportions between grey bars.
            "center" is the benchmarks' crop, which resizes the shorter edge to size × 256 / 224 and
            takes the middle.
        white: The value that stands for white in images of more than 8 bits. With None, such an
            image is read only if it fills its type's range. With 0, each image gets the first usual
            range that it fits.
    """

    size: int
    fit: Fit
    white: float | None = 0


class ImageError(InputError):
    """One image is missing or cannot be decoded.

    Args:
        source: The image's path, or a description if it has none.
        cause: What is wrong with it, without the path.
    """

    def __init__(self, source: str, cause: str) -> None:
        super().__init__(source, cause)
        self.source = source
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}. Replace the image or leave it out."


def load_image(source: ImageSource, view: View) -> NDArray[np.uint8]:
    """Decode an image and make it a square, exactly as the cache of training images does.

    Args:
        source: A path, a PIL image, or an array of shape (height, width) or (height, width,
            channels). Floats in an array run from 0 to 1, unless `view.white` says otherwise.
        view: How the image becomes a square.

    Returns:
        RGB pixels of shape (size, size, 3).

    Raises:
        InputError: The image cannot be read, or its type, shape or range is not supported.
    """
    return fit_to_view(decode_rgb(source, view.white), view)


def decode_rgb(source: ImageSource, white: float | None = 0) -> Image.Image:
    """Decode an image to 8-bit RGB at its own size, as a viewer would show it.

    It is turned as its EXIF tag says, and any transparent parts are laid on white.

    Args:
        source: A path, a PIL image or an array, as for `load_image`.
        white: The value that stands for white in images of more than 8 bits. See `View`.

    Returns:
        The image, in the mode "RGB".

    Raises:
        InputError: The image cannot be read, or its type, shape or range is not supported.
    """
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source, white))
    image = decode_image(source)
    if image.mode == "RGB":
        return image
    # Pillow's own conversion clips images of more than 8 bits at 255, which turns them white.
    values = finite_pixels(image)
    return _to_rgb(to_eight_bit(values, _white_for_image(values, white, str(source))))


def finite_pixels(image: Image.Image | np.ndarray) -> np.ndarray:
    """Return an image's values with NaN and infinities replaced by 0.

    Args:
        image: A PIL image or an array, which is not changed.

    Returns:
        An array with the image's shape and number type.
    """
    return np.nan_to_num(np.asarray(image), posinf=0, neginf=0)


def _white_for_image(values: np.ndarray, white: float | None, source: str) -> float:
    """Return the value that is white in one image of more than 8 bits, given `View.white`."""
    high = values.max()
    is_float = values.dtype.kind == "f"
    if white == 0:
        if _is_uint16(values) or high > 255:
            return 65535
        return 255 if high > 1 else 1
    if white is None:
        if is_float and high <= 1:
            return 1
        if not is_float and 4095 < high <= 65535:
            return 65535
        expected = "the training images have 8 bits"
    else:
        if white >= 255 and is_float and high <= 1:
            return 1  # These are fractions of white, although the model's own images are not.
        if np.median(values) <= 2 * white:
            return white
        expected = f"white is {white:g}"
    raise ImageError(source, f"its range is unknown: its values end at {high:g}, but {expected}")


def _is_uint16(values: np.ndarray) -> bool:
    """Return whether the values are unsigned 16-bit integers, in either byte order."""
    return values.dtype.str[1:] == "u2"


def decode_image(source: str | Path | Image.Image) -> Image.Image:
    """Decode an image and turn it upright, without reducing its bit depth.

    Args:
        source: A path or a PIL image.

    Returns:
        The image in RGB or, if it has more than 8 bits, in its own integer or float mode.

    Raises:
        ImageError: The image is missing, damaged, too large or in an unsupported format.
        InputError: `source` is neither a path nor a PIL image.
    """
    if not isinstance(source, str | Path | Image.Image):
        raise InputError(
            f"An image cannot be a {type(source).__name__}. Give a path, a PIL image or an array."
        )
    try:
        if isinstance(source, Image.Image):
            return _to_rgb(_apply_exif_orientation(source))
        return _from_file(source)
    except ImageError:
        raise
    # Pillow's decoders raise many kinds of error on damaged files.
    except Exception as error:
        cause = unsupported_image_reason(source) if isinstance(source, str | Path) else ""
        raise ImageError(str(source), cause or describe_read_error(error)) from None


def fit_to_view(image: Image.Image, view: View) -> NDArray[np.uint8]:
    """Make a decoded image a square by stretching, padding or cropping it.

    Args:
        image: An RGB image.
        view: Gives the square's size and the way to fit the image to it.

    Returns:
        RGB pixels of shape (size, size, 3).
    """
    size = view.size
    if view.fit == "pad":
        scale = size / max(image.size)
        width, height = (max(1, round(length * scale)) for length in image.size)
        square = Image.new("RGB", (size, size), _PADDING_COLOUR)
        corner = ((size - width) // 2, (size - height) // 2)
        square.paste(image.resize((width, height), Image.Resampling.BILINEAR), corner)
        return np.array(square)
    box = None
    if view.fit == "center":
        crop_size = min(image.size) * _BENCHMARK_CROP
        left, top = (image.width - crop_size) / 2, (image.height - crop_size) / 2
        box = (left, top, left + crop_size, top + crop_size)
    return np.array(image.resize((size, size), Image.Resampling.BILINEAR, box))


def describe_read_error(error: Exception) -> str:
    """Say in a few words why an image file could not be read.

    Args:
        error: What opening or decoding the file raised.

    Returns:
        A phrase to follow the file's path. For a file that does not exist it is exactly "missing",
        which callers test for.
    """
    if isinstance(error, FileNotFoundError):
        return "missing"
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a known format"
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    return f"unreadable ({getattr(error, 'strerror', None) or error})"


def _from_file(path: str | Path) -> Image.Image:
    try:
        return _open_with_pillow(path, path)
    except (OSError, SyntaxError, ValueError):
        with suppress(OSError, SyntaxError, ValueError):
            repaired = _read_despite_flaws(path)
            if repaired is not None:
                return repaired
        raise


def _open_with_pillow(source: str | Path | io.BytesIO, path: str | Path) -> Image.Image:
    """Decode `source`, which is the file at `path` or a repaired copy of its bytes."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    if str(path).lower().endswith(".tga"):
        formats.append("TGA")  # It has no magic number, so only its name identifies it.
    with Image.open(source, formats=formats) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ImageError(str(path), _TOO_LARGE)
        return _to_rgb(_apply_exif_orientation(image))


def _read_despite_flaws(path: str | Path) -> Image.Image | None:
    """Read a JPEG or PNG that has all its pixels, but a flaw around them that viewers ignore."""
    head = read_first_bytes(path)
    if head.startswith(_JPEG_START):
        return _read_jpeg_without_end_marker(path)
    if head.startswith(b"\x89PNG"):
        return _read_essential_png_chunks(path)
    return None


def _read_jpeg_without_end_marker(path: str | Path) -> Image.Image | None:
    """Return the image if only its end marker is absent, or None if pixels are missing too."""
    content = Path(path).read_bytes()
    # If no pixels are missing, extra bytes before the end marker change nothing.
    filler = bytes(range(254, 0, -1))
    plain = _open_with_pillow(io.BytesIO(content + _JPEG_END), path)
    with_filler = _open_with_pillow(io.BytesIO(content + filler + _JPEG_END), path)
    return plain if plain == with_filler else None


def _read_essential_png_chunks(path: str | Path) -> Image.Image:
    """Read a PNG without the chunks that hold comments and the like, which may be damaged."""
    content = Path(path).read_bytes()
    start = 8  # The first chunk follows the magic number.
    parts = [content[:start]]
    while start < len(content):
        # Besides its data, a chunk has 4 bytes each for its length, its type and its checksum.
        end = start + 12 + int.from_bytes(content[start : start + 4])
        if content[start + 4 : start + 8] in _ESSENTIAL_PNG_CHUNKS:
            parts.append(content[start:end])
        start = end
    return _open_with_pillow(io.BytesIO(b"".join(parts)), path)


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    # ImageOps.exif_transpose rewrites the tags, and fails on the odd ones that cameras write.
    image.load()
    transpose = None
    with suppress(Exception):  # A damaged EXIF block says nothing about the pixels.
        transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


def _from_array(array: np.ndarray, white: float | None) -> Image.Image:
    """Check an array's shape and range, and convert it to an 8-bit image."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(
            f"An image array cannot have the shape {array.shape}. "
            "Give (height, width) or (height, width, channels)."
        )
    kind = array.dtype.kind
    # Floats up to 1 are fractions of white, unless the model's own images were such floats.
    if (white and kind == "f" and (white < 255 or array.max() > 1)) or _is_uint16(array):
        values = finite_pixels(array)
        return to_eight_bit(values, _white_for_image(values, white, "An image array"))
    full_scale = 1 if kind in "fb" else 255
    if kind not in "fbui" or not 0 <= array.min() <= array.max() <= full_scale:
        raise InputError(
            f"An image array of {array.dtype} must hold values from 0 to {full_scale}."
        )
    return to_eight_bit(array, full_scale)


def to_eight_bit(values: np.ndarray, white: float) -> Image.Image:
    """Scale pixel values to the range from 0 to 255, and clip those outside it.

    Args:
        values: Finite values of shape (height, width) or (height, width, channels).
        white: The value that becomes 255.

    Returns:
        An 8-bit image with the same channels.
    """
    scaled = values.astype(np.float32) * (255 / white) + 0.5
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert an 8-bit image to RGB on white. One with more bits is returned as it is."""
    if image.mode.startswith(("I", "F")):
        return image
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        # CMYK values mean little without their profile. A damaged one is ignored, as viewers do.
        with suppress(ImageCms.PyCMSError):
            profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")

"""Choosing one range for a data set's images of more than 8 bits, whose files do not state it."""

from statistics import median

from protoprop.data.dataset import Split
from protoprop.data.images.scan import ImageInfo, scan_images
from protoprop.support.errors import InputError

_USUAL_WHITE_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
# An image is almost black below this fraction of white, which is what 12 bits reach in 16.
_DARK_FRACTION = 1 / 16


def white_level(train: Split, given: float | None) -> float | None:
    """Return the pixel value that stands for white in a data set's images of more than 8 bits.

    Args:
        train: The training split. Its images are decoded, unless the scan cache has their ranges or
            `given` is 0 or 255.
        given: The user's `data.white`, or None to infer it from the images.

    Returns:
        `given` if it is not None. Otherwise the inferred value, or None if every training image has
        8 bits.

    Raises:
        InputError: The images' range is unclear, or all have 8 bits and are almost black.
    """
    if given in (0, 255):
        return given
    infos = dict(zip(train.files, scan_images(train.root, train.files, decode=True), strict=True))
    high_depth = {file: info for file, info in infos.items() if info.pixel_type}
    if high_depth:
        return given or _infer_white(high_depth, str(train.root))
    if 0 < max((info.max_value for info in infos.values()), default=0) <= 256 * _DARK_FRACTION:
        raise InputError(
            f"{train.root}: every image is almost black. Of a 16-bit colour file only the upper 8 "
            "bits are read, so scale 10 or 12 bits to its full range. If the images are meant to "
            "be so dark, set data.white (--white) to 255."
        )
    return given


def _infer_white(infos: dict[str, ImageInfo], folder: str) -> float:
    """Return the first usual white level that no image exceeds, or else the largest value."""
    file_of_type = {info.pixel_type: file for file, info in infos.items()}
    darkest = min(infos, key=lambda file: infos[file].min_value)
    brightest = max(infos, key=lambda file: infos[file].max_value)
    low, high = infos[darkest].min_value, infos[brightest].max_value
    levels = [1] if "f" in file_of_type else _USUAL_WHITE_LEVELS
    white = next((level for level in levels if high <= level), high)
    if len(file_of_type) > 1:
        cause = f"{file_of_type['f']} holds floats and {file_of_type['i']} whole numbers"
    elif low < -high / 10:  # Resampling leaves values a little below zero.
        cause = f"{darkest} goes down to {low:g}, and all below 0 is read as black"
    elif median(info.max_value for info in infos.values()) <= white * _DARK_FRACTION:
        cause = f"{brightest} goes up to {high:g}, but most would be black if white were {white:g}"
    else:
        return float(white)
    raise InputError(
        f"{folder}: the images' range is unclear: {cause}. Convert them to one range, or give "
        "white's value as data.white (--white)."
    )

"""One range for all of a data set's images of more than 8 bits, whose files do not state it."""

from statistics import median

from protoprop.data.dataset import Split
from protoprop.data.images.scan import ImageInfo, scan_images
from protoprop.support.errors import InputError

_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_DARK = 1 / 16  # of white: what 12 bits reach in 16


def white_level(train: Split, given: float | None) -> float | None:
    """The value that stands for white: `given`, or None if every training image has 8 bits."""
    if given in (0, 255):
        return given
    findings = dict(
        zip(train.files, scan_images(train.root, train.files, decode=True), strict=True)
    )
    if deep := {file: finding for file, finding in findings.items() if finding.kind}:
        return given or _range_of(deep, str(train.root))
    if 0 < max((finding.high for finding in findings.values()), default=0) <= 256 * _DARK:
        raise InputError(
            f"{train.root}: every image is almost black. Of a 16-bit colour file only the upper 8 "
            "bits are read, so scale 10 or 12 bits to its full range. If the images are meant to "
            "be so dark, set data.white (--white) to 255."
        )
    return given


def _range_of(deep: dict[str, ImageInfo], place: str) -> float:
    kinds = {finding.kind: file for file, finding in deep.items()}
    darkest, brightest = min(deep, key=lambda f: deep[f].low), max(deep, key=lambda f: deep[f].high)
    low, high = deep[darkest].low, deep[brightest].high
    white = next((level for level in ([1] if "f" in kinds else _LEVELS) if high <= level), high)
    if len(kinds) > 1:
        cause = f"{kinds['f']} holds floats and {kinds['i']} whole numbers"
    elif low < -high / 10:  # Resampling leaves values a little below zero.
        cause = f"{darkest} goes down to {low:g}, and all below 0 is read as black"
    elif median(finding.high for finding in deep.values()) <= white * _DARK:
        cause = f"{brightest} goes up to {high:g}, but most would be black if white were {white:g}"
    else:
        return float(white)
    raise InputError(
        f"{place}: the images' range is unclear: {cause}. Convert them to one range, or give "
        "white's value as data.white (--white)."
    )

"""One image file as upright pixels.

libvips reads PNG and TIFF, whose deeper samples and orientations Pillow misreads. Pillow reads the
other formats, some of which libvips lacks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyvips
from PIL import ExifTags, Image, ImageOps

from avalanche_dgp.benchmarks.images import require_within_limit
from avalanche_dgp.errors import DataError

_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TGA", "TIFF", "WEBP"}
EXTENSIONS = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}
_PNG_OR_TIFF = (b"\x89P", b"II", b"MM")
_COLOURS = {"b-w": 1, "grey16": 1, "srgb": 3, "rgb16": 3, "scrgb": 3, "cmyk": 4}
_ERRORS = OSError, ValueError, SyntaxError, Image.DecompressionBombError, pyvips.Error


class Header(NamedTuple):
    size: tuple[int, int]
    is_grey: bool
    sample_type: str  # "uchar" for 8 bits, "ushort" for 16


def header_of(file: Path) -> Header:
    with _opened(file) as image:
        if not isinstance(image, Image.Image):
            return Header((image.width, image.height), image.bands < 3, image.format)
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size, is_deep = (
            (image.height, image.width) if is_turned else image.size,
            image.mode[0] in "IF",
        )
        return Header(
            size, is_deep or image.mode in ("1", "L", "LA"), "deep" if is_deep else "uchar"
        )


def pixels_of(file: Path) -> np.ndarray:
    """`[height, width, channels]`: grey or RGB, and perhaps alpha after that."""
    with _opened(file) as image:
        if isinstance(image, Image.Image):
            upright = ImageOps.exif_transpose(image)
            mode = "RGBA" if upright.has_transparency_data else "RGB"
            plain = upright if upright.mode[0] in "IF" else upright.convert(mode)
            return np.atleast_3d(np.asarray(plain))
        values = np.atleast_3d(image.numpy()).reshape(image.height, image.width, image.bands)
        if image.interpretation == "cmyk":
            return np.asarray(
                Image.frombytes("CMYK", (image.width, image.height), values).convert("RGB")
            )
        return values


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with file.open("rb") as stream:
            is_for_vips = stream.read(2) in _PNG_OR_TIFF
            stream.seek(0)
            yield _by_vips(file, stream) if is_for_vips else Image.open(stream)
    except DataError:
        raise
    except _ERRORS as error:
        cause = " ".join(str(error).split())
        raise DataError(
            f"{file} is not a readable image ({cause}). Replace or remove it."
        ) from error


def _by_vips(file: Path, stream: IO[bytes]) -> Any:
    source = pyvips.Source.new_from_file(str(file))
    image, tags = pyvips.Image.new_from_source(source, "", fail_on="error").autorot(), Image.Exif()
    require_within_limit(file, 8 * image.width * image.height * image.bands, "Shrink it.")
    if image.get("vips-loader").startswith("tiff"):
        tags.load_from_fp(stream)
    kind, colours = image.format, image.interpretation
    if (
        image.bands - _COLOURS.get(colours, 99) not in (0, 1)
        or (colours == "cmyk" and (image.bands, kind) != (4, "uchar"))
        or kind.endswith("complex")
        or (tags.get(ExifTags.Base.PlanarConfiguration) == 2 and image.bands == 2)
        or (tags.get(ExifTags.Base.PhotometricInterpretation) == 0 and kind[0] != "u")
    ):
        raise DataError(
            f"{file} has {image.bands} {kind} channel(s) of {colours}, in a form that cannot be "
            "read exactly. Save it as a plain grey or RGB image, or put its bands in an .npz."
        )
    return image

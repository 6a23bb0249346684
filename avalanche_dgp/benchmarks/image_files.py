"""Decodes image files of any mode and size into one uint8 tensor."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from avalanche_dgp.benchmarks.images import require_within_limit
from avalanche_dgp.errors import DataError

EXTENSIONS = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_DEEP_MODES = ("I", "F")


def read_images(files: Sequence[Path], image_size: int | None, pixel_max: float | None) -> Tensor:
    """Grey if every file is, else RGB. Other sizes are scaled and cropped to the commonest."""
    sizes, is_grey = Counter[tuple[int, int]](), True
    for file in files:  # headers only
        with _opened(file) as image:
            sizes[image.size] += 1
            is_grey &= image.mode in ("1", "L", "LA") or image.mode.startswith(_DEEP_MODES)
    width, height = sizes.most_common(1)[0][0] if image_size is None else (image_size, image_size)
    channels = 1 if is_grey else 3
    require_within_limit(
        f"{len(files):,} images of {width} × {height} pixels",
        len(files) * channels * width * height,
        "Set a smaller image_size, or use fewer images.",
    )
    pixels = np.empty((len(files), channels, height, width), dtype=np.uint8)
    for index, file in enumerate(files):
        with _opened(file) as image:
            flat = _eight_bit(file, ImageOps.exif_transpose(image), pixel_max)
            flat = flat.convert("L" if is_grey else "RGB")
            if flat.size != (width, height):
                flat = ImageOps.fit(flat, (width, height), Image.Resampling.BILINEAR)
            pixels[index] = np.atleast_3d(np.asarray(flat)).transpose(2, 0, 1)
    return torch.from_numpy(pixels)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except DataError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(
            f"{file} is not a readable image ({error}). Replace or remove it."
        ) from error


def _eight_bit(file: Path, image: Image.Image, pixel_max: float | None) -> Image.Image:
    if image.mode.startswith(_DEEP_MODES):
        values = np.asarray(image, dtype=np.float64)
        if pixel_max is None or not 0 <= values.min() <= values.max() <= pixel_max:
            raise DataError(
                f"{file} has more than 8 bits and spans [{values.min():g}, {values.max():g}], so "
                "its range is ambiguous. Set pixel_max to the value of white, such as 65535."
            )
        return Image.fromarray((values * 255 / pixel_max).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image

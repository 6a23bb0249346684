"""Brings image files of any depth and size into one uint8 tensor."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from avalanche_dgp.benchmarks.decoding import header_of, pixels_of
from avalanche_dgp.benchmarks.images import ROUND_OFF, require_white, require_within_limit
from avalanche_dgp.errors import DataError


def read_images(files: Sequence[Path], image_size: int | None, pixel_max: float | None) -> Tensor:
    """Grey if every file is, else RGB. All are scaled and cropped to the usual size."""
    sizes, greys, types = zip(*map(header_of, files), strict=True)
    deep = [file for file, kind in zip(files, types, strict=True) if kind != "uchar"]
    size, count = Counter(sizes).most_common(1)[0]
    if count == 1 or count < len(sizes) / 4:
        size = sorted(sizes, key=math.prod)[len(sizes) // 2]
    width, height = size if image_size is None else (image_size, image_size)
    shape = len(files), 1 if all(greys) else 3, height, width
    what = f"{len(files):,} images of {width} × {height} pixels"
    require_within_limit(what, math.prod(shape), "Set a smaller image_size, or use fewer images.")
    if (pixel_max or 0) > 255 and not deep:
        raise DataError(f"No file has more than 8 bits, so pixel_max={pixel_max:g} is too high.")
    pixels, peak = np.empty(shape, dtype=np.uint8), 0.0
    for index, (file, kind) in enumerate(zip(files, types, strict=True)):
        values = pixels_of(file)
        # Among deeper files, pixel_max is theirs, and those of 8 bits keep their own white.
        if kind != "uchar" or (pixel_max or 256) <= 255:
            white = pixel_max or (65535 if kind == "ushort" else None)
            values, brightest = _in_bytes(file, values, white, is_floor=pixel_max is None)
            peak = max(peak, brightest)
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("L" if all(greys) else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        pixels[index] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if pixel_max is not None:
        require_white(f"files such as {files[0]}", peak, pixel_max)
    elif deep and peak < 2**15:
        raise _ambiguous(deep[0], 0, peak)
    return torch.from_numpy(pixels)


def _in_bytes(
    file: Path, values: np.ndarray, white: float | None, is_floor: bool
) -> tuple[np.ndarray, float]:
    """The pixels with `white` as 255, and the brightest before. `is_floor` keeps the high byte."""
    colours, alpha = np.split(values.astype(np.float64), [1 if values.shape[2] < 3 else 3], axis=2)
    lowest, peak = colours.min(), colours.max()
    if white is None or not 0 <= lowest <= peak <= white * (1 + ROUND_OFF):
        raise _ambiguous(file, lowest, peak)
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    scaled = np.dstack([colours * (255 / white), alpha.clip(0, opaque) * (255 / opaque)]).round()
    return (values >> 8 if is_floor else scaled).astype(np.uint8), peak


def _ambiguous(file: Path, lowest: float, peak: float) -> DataError:
    return DataError(
        f"{file} has pixels in [{lowest:g}, {peak:g}], so its range is ambiguous. Set pixel_max to "
        "the value of white, such as 4095 for 12 bits or 65535 for 16."
    )

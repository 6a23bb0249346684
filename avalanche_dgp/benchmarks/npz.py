"""Reads images and labels from a NumPy `.npz` file, in the forms that people save them."""

import math
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_dgp.benchmarks.images import (
    ROUND_OFF,
    ImageData,
    Images,
    require_white,
    require_within_limit,
    with_test_split,
)
from avalanche_dgp.errors import DataError
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.storage import PathLike

_INPUT_NAMES = ("x", "images", "data")
_LABEL_NAMES = ("y", "labels", "targets", "target")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev")
_CHANNEL_COUNTS = (1, 3, 4)


def load_npz(
    path: PathLike,
    *,
    pixel_max: float | None = None,
    channels: str | None = None,
    image_size: int | None = None,
) -> ImageData:
    """Read `x_train`, `y_train`, `x_test` and `y_test`, or `x` and `y` and hold out a fifth.

    Args:
        pixel_max: the value of white, where the data does not make it clear.
        channels: "first" or "last", where the shape does not make it clear.
        image_size: resize to this height and width.
    """
    if channels is not None:
        options.choice("channels", channels, ("first", "last"))
    path = Path(path).expanduser()
    pairs, names = _read_arrays(path)
    for x, y in pairs:
        if len(x) != len(y) or len(x) == 0 or x.shape[1:] != pairs[0][0].shape[1:]:
            raise DataError(
                f"{path} has images of shapes {[list(x.shape) for x, _ in pairs]} and "
                f"{[len(y) for _, y in pairs]} labels. Give one label per image, and one shape."
            )
    white = _white_level(path, [x for x, _ in pairs], pixel_max)
    labels = [_flat_labels(path, y) for _, y in pairs]
    if len({y.dtype.kind == "U" for y in labels}) > 1:
        raise DataError(
            f"{path} has text labels in one part and numbers in the other. Use one kind."
        )
    values = np.unique(np.concatenate(labels))
    arrays = [_channels_first(path, x, channels, image_size) for x, _ in pairs]
    if arrays[0].shape[1] == 4 and all((x[:, 3] == white).all() for x in arrays):
        arrays = [x[:, :3] for x in arrays]  # RGBA that is opaque throughout
    elif arrays[0].shape[1] == 4 and channels is None:
        raise DataError(
            f"The fourth channel in {path} may be a band or transparency. Set channels to first "
            "or last to keep all four, or save three."
        )
    parts = [
        Images(as_pixels(path, x, white, image_size), torch.from_numpy(np.searchsorted(values, y)))
        for x, y in zip(arrays, labels, strict=True)
    ]
    if names is not None and values.dtype.kind != "U":  # text labels are their own names
        if len(names) == len(values):
            values = names
        elif 0 <= values[0] <= values[-1] < len(names):
            values = names[values]
    classes = [str(name) for name in values]
    return (
        ImageData(parts[0], parts[1], classes) if parts[1:] else with_test_split(parts[0], classes)
    )


def _read_arrays(path: Path) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray | None]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require_within_limit(path, size, "Save fewer or smaller images, as uint8.")
        with np.load(path, allow_pickle=False) as arrays:
            keys = {key.lower(): key for key in arrays.files}
            tests = [pair for part in _TEST_NAMES if (pair := _pair(keys, part))]
            found = [_pair(keys, "train") or _pair(keys, "training") or _pair(keys, ""), *tests[:1]]
            read = {name for pair in found for name in pair or ()}
            stray = [
                keys[k] for k in keys if keys[k] not in read and any(n in k for n in _TEST_NAMES)
            ]
            if found[0] is None or (not tests and any("test" in key for key in keys)):
                raise DataError(
                    f"{path} holds the arrays {sorted(arrays.files)}. Name them x_train, y_train, "
                    "x_test and y_test, or x and y."
                )
            if stray:
                warnings.warn(f"Left out the arrays {stray} of {path}.", stacklevel=3)
            pairs = [
                (np.atleast_1d(arrays[pair[0]]), np.atleast_1d(arrays[pair[1]]))
                for pair in found
                if pair is not None
            ]
            return pairs, _as_text(np.ravel(arrays[keys["classes"]])) if "classes" in keys else None
    except DataError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"{path} cannot be read as an .npz file of plain arrays ({error}). Save it again with "
            "numpy.savez, without Python objects; keep images of mixed sizes in a folder per class."
        ) from error


def _pair(keys: dict[str, str], part: str) -> tuple[str, str] | None:
    def find(names: tuple[str, ...]) -> str | None:
        spellings = [s.strip("_") for name in names for s in (f"{name}_{part}", f"{part}_{name}")]
        return next((keys[spelling] for spelling in spellings if spelling in keys), None)

    inputs, labels = find(_INPUT_NAMES), find(_LABEL_NAMES)
    return (inputs, labels) if inputs and labels else None


def _white_level(path: Path, arrays: list[np.ndarray], pixel_max: float | None) -> float:
    if any(x.dtype.kind not in "biuf" for x in arrays):
        raise DataError(f"The images in {path} are not numbers. Save them as uint8 or float.")
    lowest = float(np.min([x.min() for x in arrays]))
    peaks = [float(x.max()) for x in arrays]
    if not math.isfinite(lowest + sum(peaks)):
        raise DataError(f"The images in {path} hold NaN or infinite values. Remove those images.")
    span = f"The pixels in {path} span [{lowest:g}, {max(peaks):g}]"
    if lowest < -ROUND_OFF * max(peaks):
        raise DataError(f"{span}, so they look normalised. Save the raw pixels: eps is in pixels.")
    if min(peaks) <= 1 + ROUND_OFF < 127 < max(peaks):
        raise DataError(f"{span}, but one part stays within [0, 1]. Save both on one scale.")
    if pixel_max is not None:
        require_white(path, max(peaks), options.positive("pixel_max", pixel_max))
        return pixel_max
    if max(peaks) <= 1 + ROUND_OFF:
        return 1
    if 127 < max(peaks) <= 255 and all(x.dtype.kind != "f" or (x % 1 == 0).all() for x in arrays):
        return 255
    raise DataError(f"{span}, so their range is ambiguous. Set pixel_max to the value of white.")


def _flat_labels(path: Path, y: np.ndarray) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.ndim != 1 or (y.dtype.kind == "f" and not (y % 1 == 0).all()):
        raise DataError(f"The labels in {path} must be whole numbers, text or one-hot rows.")
    return _as_text(y) if y.dtype.kind in "SU" else y.astype(np.int64)


def _as_text(values: np.ndarray) -> np.ndarray:
    return (
        np.char.decode(values, "utf-8", "backslashreplace") if values.dtype.kind == "S" else values
    )


def _channels_first(
    path: Path, x: np.ndarray, channels: str | None, size: int | None
) -> np.ndarray:
    if x.ndim == 2 and size is not None:
        if x.shape[1] != size**2:
            raise DataError(
                f"{path} has flat rows of {x.shape[1]} values, which are no grey images of "
                f"image_size={size}. Save them as [n, height, width], or drop image_size."
            )
        x = x.reshape(-1, size, size)
    if x.ndim in (2, 3):
        return x.reshape(len(x), 1, -1, x.shape[-1])
    if x.ndim != 4:
        raise DataError(f"{path} has images of shape {list(x.shape)}. Give 2 to 4 dimensions.")
    if channels is None:
        first, last = x.shape[1] in _CHANNEL_COUNTS, x.shape[3] in _CHANNEL_COUNTS
        if first == last:
            raise DataError(
                f"{path} has images of shape {list(x.shape)}, so the channel axis is ambiguous. "
                "Set channels to first or last."
            )
        channels = "first" if first else "last"
    return x if channels == "first" else x.transpose(0, 3, 1, 2)


def as_pixels(path: Path, x: np.ndarray, white: float, image_size: int | None) -> Tensor:
    size = x.shape[2:] if image_size is None else (image_size, image_size)
    as_bytes = white == 255 and (x.dtype.kind != "f" or bool((x % 1 == 0).all()))
    n_bytes = len(x) * x.shape[1] * math.prod(size) * (1 if as_bytes else 4)
    require_within_limit(path, n_bytes, "Save fewer images, or set a smaller image_size.")
    if as_bytes and size == x.shape[2:]:
        return torch.from_numpy(np.ascontiguousarray(x, dtype=np.uint8))
    chunks = []
    for start in range(0, len(x), 256):
        pixels = torch.from_numpy(np.ascontiguousarray(x[start : start + 256], np.float32)) / white
        if size != x.shape[2:]:
            pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        pixels = pixels.clamp(0, 1)
        chunks.append((pixels * 255).round().byte() if as_bytes else pixels)
    return torch.cat(chunks)

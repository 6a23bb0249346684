"""Reads images from a folder per class, perhaps below folders for training and testing."""

import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

from avalanche_dgp.benchmarks.decoding import EXTENSIONS
from avalanche_dgp.benchmarks.image_files import read_images
from avalanche_dgp.benchmarks.images import ImageData, Images, with_test_split
from avalanche_dgp.errors import DataError
from avalanche_dgp.runtime.storage import PathLike, read_text

FilesByClass = dict[str, list[Path]]
# The words that name each part. Of those after the first, the earliest serves as test data.
_PARTS = {"train": "train|training", "test": "test|testing", "val": "val|valid|validation|dev|eval"}
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "@recycle", "#recycle"}
_SYSTEM_FILES |= {"#snapshot", "$recycle.bin", "system volume information", "lost+found"}
_MAX_DEPTH = 16


def load_folder(
    root: PathLike, *, image_size: int | None = None, pixel_max: float | None = None
) -> ImageData:
    """Read `root/CLASS/*` and hold out a fifth, or `root/train/CLASS/*` and `root/test/CLASS/*`.

    Tiny ImageNet is read as distributed. Its test images have no labels, so `val` stands in.
    """
    folder = Path(root).expanduser()
    parts = part_folders(folder)
    listing = parts.get("val", folder) / "val_annotations.txt"
    if parts and listing.is_file() and listing.with_name("images").is_dir():
        train, test = _tiny_imagenet(parts["train"], listing)
    else:
        used = list(parts.values())[:2] or [folder]
        train, test, *_ = [*map(class_folders, used), {}]
        if parts and (others := [e.name for e in visible(folder) if e.is_dir() and e not in used]):
            warnings.warn(
                f"Read {' and '.join(map(str, used))}, and left out {others}.", stacklevel=2
            )
    classes = sorted({*train, *test}, key=class_key)
    images = read_classes([train, test], classes, image_size, pixel_max)
    if not test:
        return with_test_split(images, classes)
    n_train = sum(len(files) for files in train.values())
    return ImageData(
        Images(images.x[:n_train], images.y[:n_train]),
        Images(images.x[n_train:], images.y[n_train:]),
        classes,
    )


def class_key(name: str) -> Any:
    """Numbers within names count by their value, so that 2 comes before 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name


def listed_file(images: Path, name: str, label: str) -> Path:
    return images / label / name if (images / label / name).is_file() else images / name


def _tiny_imagenet(train: Path, listing: Path) -> tuple[FilesByClass, FilesByClass]:
    """Each row of the listing has a file name, its class and a bounding box."""
    test: FilesByClass = defaultdict(list)
    for number, row in enumerate(map(str.split, read_text(listing).splitlines()), start=1):
        if len(row) == 1:
            raise DataError(f"Line {number} of {listing} needs a file name and a class.")
        if row:
            test[row[1]].append(listed_file(listing.with_name("images"), *row[:2]))
    with warnings.catch_warnings(action="ignore"):  # each class has a text file of boxes
        return class_folders(train), test


def visible(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise DataError(f"There is no folder {folder}. Check the path.")
    entries = sorted(folder.iterdir())
    return [
        e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_FILES
    ]


def part_folders(folder: Path) -> dict[str, Path]:
    """Those for training and testing. A "train" without folders inside is a class of vehicle."""
    inside = {e: {c.name for c in visible(e) if c.is_dir()} for e in visible(folder) if e.is_dir()}
    parts: dict[str, Path] = {}
    for part, words in _PARTS.items():
        fitting = [
            e for e in inside if re.search(f"(?<![a-z])({words})(set|data)?(?![a-z])", e.name, re.I)
        ]
        fitting = [e for e in fitting if e.name.lower() == part] or fitting
        parts |= {part: fitting[0]} if len(fitting) == 1 else {}
    names = Counter(name for own in inside.values() if len(own) > 1 for name in own)
    if "train" in parts and (
        len(parts) == len(inside) or (len(parts) > 1 and len(inside[parts["train"]]) > 1)
    ):
        return parts
    if max(names.values(), default=0) > 1:
        raise DataError(
            f"Several folders in {folder} hold a folder {names.most_common(1)[0][0]!r}, so it is "
            "unclear which level has the classes. Keep one level of class folders, or put them "
            "below two folders named train and test."
        )
    return {}


def _files_below(folder: Path, depth: int = 1) -> list[Path]:
    if depth > _MAX_DEPTH:
        raise DataError(f"{folder} is over {_MAX_DEPTH} folders deep. Look for a link in a circle.")
    return [f for e in visible(folder) for f in (_files_below(e, depth + 1) if e.is_dir() else [e])]


def class_folders(folder: Path) -> FilesByClass:
    classes, ignored = {}, []
    for entry in (entry for entry in visible(folder) if entry.is_dir()):
        files = _files_below(entry)
        classes[entry.name] = [file for file in files if file.suffix.lower() in EXTENSIONS]
        ignored += [file for file in files if file.suffix.lower() not in EXTENSIONS]
        if not classes[entry.name]:
            raise DataError(f"The class folder {entry} holds no images. Fill or remove it.")
    if len(classes) < 2:
        raise DataError(f"{folder} needs a folder of images for each of at least two classes.")
    if ignored:
        warnings.warn(
            f"Left out {len(ignored)} non-image files, such as {ignored[0]}.", stacklevel=3
        )
    return classes


def read_classes(
    parts: list[FilesByClass], classes: list[str], image_size: int | None, pixel_max: float | None
) -> Images:
    labelled = [
        (f, i) for part in parts for i, name in enumerate(classes) for f in part.get(name, [])
    ]
    x = read_images([file for file, _ in labelled], image_size, pixel_max)
    return Images(x, torch.tensor([label for _, label in labelled]))

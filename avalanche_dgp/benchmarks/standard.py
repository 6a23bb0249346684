"""The public data sets: scikit-learn's digits, MNIST and CIFAR-100."""

from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torchvision.datasets import CIFAR100, MNIST

from avalanche_dgp.benchmarks.images import ImageData, Images, with_test_split
from avalanche_dgp.benchmarks.npz import as_pixels, load_npz
from avalanche_dgp.errors import DataError
from avalanche_dgp.registry import DATASETS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.storage import PathLike

_DIGITS = [str(digit) for digit in range(10)]


@DATASETS.register("digits")
def load_digits() -> ImageData:
    """1,797 digits of 8 × 8 pixels that come with scikit-learn; a quarter is for testing."""
    from sklearn import datasets

    digits = datasets.load_digits()
    x = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    return with_test_split(Images(x, torch.tensor(digits.target).long()), _DIGITS, 0.25)


@DATASETS.register("mnist")
def load_mnist(root: PathLike) -> ImageData:
    """From `root/MNIST/raw`, where it is downloaded if absent."""
    train, test = (Images(p.data[:, None], p.targets) for p in _torchvision_parts(MNIST, root))
    return ImageData(train, test, _DIGITS)


@DATASETS.register("cifar100")
def load_cifar100(root: PathLike, *, image_size: int | None = None) -> ImageData:
    """From `root/cifar100.npz`, or else `root/cifar-100-python`, which is downloaded if absent."""
    if (archive := Path(root).expanduser() / "cifar100.npz").is_file():
        return load_npz(archive, image_size=image_size)
    size = None if image_size is None else options.whole("image_size", image_size)
    parts = _torchvision_parts(CIFAR100, root)
    train, test = (
        Images(
            as_pixels(Path(root), p.data.transpose(0, 3, 1, 2), 255, size), torch.tensor(p.targets)
        )
        for p in parts
    )
    return ImageData(train, test, list(parts[0].classes))


def _torchvision_parts(dataset: Any, root: PathLike) -> list[Any]:
    folder = Path(root).expanduser()
    try:
        try:
            return [dataset(folder, train=train) for train in (True, False)]
        except RuntimeError as error:
            if "not found" not in str(error):
                raise
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{dataset.__name__}.lock"):  # a sweep's runs start together
            return [dataset(folder, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError, ValueError, AssertionError, EOFError) as error:
        raise DataError(
            f"{dataset.__name__} could not be read from {folder}, nor downloaded there ({error}). "
            "Point --data at a folder that holds it in torchvision's layout, or delete a damaged "
            "copy and check the connection."
        ) from error

"""Generated stand-ins for the public data sets, in their real layouts."""

import struct

import numpy as np
from PIL import Image


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def mnist_files(n=40):
    files = {}
    for seed, prefix in enumerate(("train", "t10k")):
        images, labels = pixels(n, 28, 28, seed=seed), (np.arange(n) % 10).astype(np.uint8)
        files[f"{prefix}-images-idx3-ubyte"] = (
            struct.pack(">4i", 2051, n, 28, 28) + images.tobytes()
        )
        files[f"{prefix}-labels-idx1-ubyte"] = struct.pack(">2i", 2049, n) + labels.tobytes()
    return files


def write_mnist(root):
    (folder := root / "MNIST" / "raw").mkdir(parents=True)
    for name, content in mnist_files().items():
        (folder / name).write_bytes(content)


def write_cifar_npz(root):
    arrays = {"x_train": pixels(200, 32, 32, 3), "x_test": pixels(100, 32, 32, 3, seed=1)}
    np.savez(root / "cifar100.npz", y_train=np.arange(200) % 100, y_test=np.arange(100), **arrays)


def write_image(path, colour, size=(8, 8), mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)


def write_mini_imagenet(root, form, n_classes=6, per_class=6):
    """Class i has the grey level 2 i + 20."""
    lists = {part: ["filename,label"] for part in ("train", "val", "test")}
    for label in range(n_classes):
        part, name = list(lists)[label % 3], f"n{label:08}"
        folder = {"csv": "images", "classes": name, "parts": f"{part}/{name}"}[form]
        for index in range(per_class):
            write_image(
                root / folder / f"{name}{index}.jpg", (2 * label + 20,) * 3, (9 + index, 12)
            )
            lists[part].append(f"{name}{index}.jpg,{name}")
    for part, rows in lists.items() if form == "csv" else ():
        (root / f"{part}.csv").write_text("\n".join(rows) + "\n")

"""Readers of data on disk, and the streams of tasks that are built from it."""

from avalanche_dgp.benchmarks.folders import load_folder
from avalanche_dgp.benchmarks.images import ImageData, Images
from avalanche_dgp.benchmarks.loader import FastLoaderPlugin
from avalanche_dgp.benchmarks.mini_imagenet import load_mini_imagenet
from avalanche_dgp.benchmarks.npz import load_npz
from avalanche_dgp.benchmarks.standard import load_cifar100, load_digits, load_mnist
from avalanche_dgp.benchmarks.streams import (
    permuted_benchmark,
    repeated_benchmark,
    rotated_benchmark,
    split_benchmark,
)

__all__ = [
    "FastLoaderPlugin",
    "ImageData",
    "Images",
    "load_cifar100",
    "load_digits",
    "load_folder",
    "load_mini_imagenet",
    "load_mnist",
    "load_npz",
    "permuted_benchmark",
    "repeated_benchmark",
    "rotated_benchmark",
    "split_benchmark",
]

import csv
import gzip
import hashlib
import io
import pickle
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.datasets import CIFAR100, MNIST

from avalanche_dgp.benchmarks import (
    images,
    load_cifar100,
    load_folder,
    load_mini_imagenet,
    load_mnist,
    load_npz,
)
from avalanche_dgp.benchmarks.label_csv import read_label_csv
from avalanche_dgp.errors import DataError
from tests.benchmarks.files import mnist_files, pixels, write_image, write_mini_imagenet

X, Y = pixels(12, 3, 5, 6), np.arange(12) % 3


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def served():
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = files.get(self.path[1:])
            self.send_response(404 if content is None else 200)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content or b"")

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", files
        server.shutdown()


def test_mnist_is_downloaded_only_when_absent(tmp_path, served, monkeypatch):
    url, files = served
    archives = {f"{name}.gz": gzip.compress(content) for name, content in mnist_files().items()}
    monkeypatch.setattr(MNIST, "mirrors", [url])
    monkeypatch.setattr(MNIST, "resources", [(name, md5(c)) for name, c in archives.items()])
    with pytest.raises(DataError, match="--data"):
        load_mnist(tmp_path)
    files.update(archives)
    assert np.array_equal(load_mnist(tmp_path).train.x[:, 0], pixels(40, 28, 28))
    files.clear()
    assert load_mnist(tmp_path).test.y.tolist() == [i % 10 for i in range(40)]
    (tmp_path / "MNIST/raw/t10k-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03 cut short")
    with pytest.raises(DataError, match="damaged"):
        load_mnist(tmp_path)


def test_cifar_is_downloaded_when_absent(tmp_path, served, monkeypatch):
    url, files = served
    batch = pickle.dumps({"data": pixels(100, 3072), "fine_labels": list(range(100))})
    meta = pickle.dumps({"fine_label_names": [f"c{i}" for i in range(100)]})
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in {"train": batch, "test": batch, "meta": meta}.items():
            member = tarfile.TarInfo(f"cifar-100-python/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    files["cifar.tar.gz"] = buffer.getvalue()
    for name, value in {
        "url": url + "cifar.tar.gz",
        "tgz_md5": md5(buffer.getvalue()),
        "train_list": [["train", md5(batch)]],
        "test_list": [["test", md5(batch)]],
        "meta": {**CIFAR100.meta, "md5": md5(meta)},
    }.items():
        monkeypatch.setattr(CIFAR100, name, value)
    assert np.array_equal(load_cifar100(tmp_path).train.x, pixels(100, 3, 32, 32))
    small = load_cifar100(tmp_path, image_size=1).train.x.flatten(1)
    assert np.allclose(small, pixels(100, 3, 32, 32).mean((2, 3)), atol=12)
    assert small.shape == (100, 3)


def saved(folder, x=X, y=Y, **arrays):
    arrays = arrays or {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (X, Y, {}),
        (X.transpose(0, 2, 3, 1), Y + 1, {}),
        (X / 255, Y.astype(float)[:, None], {}),
        (X.astype(np.float32), np.eye(3)[Y], {}),
        (X.astype(np.uint16) * 4, np.array(["ant", "bee", "cat"])[Y], {"pixel_max": 1020}),
        (np.concatenate([X, np.full_like(X[:, :1], 255)], axis=1), Y * 10 - 5, {}),
    ],
    ids=["plain", "channels last", "unit floats", "one-hot", "10 bits", "rgba"],
)
def test_npz_files_as_people_have_them(tmp_path, x, y, options):
    found = load_npz(saved(tmp_path, x, y), **options).train
    scale = 255 if found.x.dtype == torch.uint8 else 1
    np.testing.assert_allclose(found.x / scale, X / 255, atol=1e-6)
    assert found.y.tolist() == Y.tolist()


def test_npz_without_a_test_part_grey_flat_and_resized(tmp_path):
    data = load_npz(saved(tmp_path, Images=X[:, 0], Labels=Y))
    assert (data.input_shape, len(data.train.y), data.test.y.tolist().count(0)) == ((1, 5, 6), 9, 1)
    assert load_npz(saved(tmp_path, X.reshape(12, -1))).input_shape == (1, 1, 90)
    assert load_npz(saved(tmp_path), image_size=8).input_shape == (3, 8, 8)
    assert load_npz(saved(tmp_path, X[..., :3]), channels="last").input_shape == (3, 3, 5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X // 16}, "range is ambiguous. Set pixel_max"),
        ({"x": X / 100}, "range is ambiguous"),
        ({"x": X / 128 - 1}, "look normalised"),
        ({"x": np.where(X[0, 0, 0, 0] == X, np.nan, X)}, "NaN"),
        ({"x": X[..., :3]}, "channel axis is ambiguous"),
        ({"y": Y[:5]}, "one label per image"),
        ({"y": Y / 2}, "whole numbers"),
        ({"y": Y * 0}, "at least two"),
        ({"x": np.array([X[0], X[1, :2]], dtype=object)}, "Python objects"),
        ({"pictures": X, "names": Y}, "Name them x_train"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "Name them x_train"),
        ({"x_train": X, "y_train": Y, "x_test": X / 255, "y_test": Y}, "one scale"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y + 1}, "no sample of the classes"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, arrays, message):
    with pytest.raises(DataError, match=message):
        load_npz(saved(tmp_path, **arrays))


def test_a_folder_as_people_have_it(tmp_path):
    write_image(tmp_path / "cat/a.PNG", 50, mode="L")
    write_image(tmp_path / "cat/b.JPG", (50, 50, 50), (30, 11))
    write_image(tmp_path / "cat/more/c.png", (50, 50, 50, 255), mode="RGBA")
    write_image(tmp_path / "train/a.png", (0, 0, 0, 0), mode="RGBA")
    write_image(tmp_path / "train/b.tiff", (0, 0, 0, 0), mode="CMYK")
    for stray in (
        ".DS_Store",
        "cat/._a.PNG",
        "cat/Thumbs.db",
        ".git/x.png",
        "__MACOSX/y.png",
        "README",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("not an image")
    data = load_folder(tmp_path)
    assert (data.classes, data.input_shape) == (["cat", "train"], (3, 8, 8))
    assert (len(data.train.y), len(data.test.y)) == (3, 2)
    for part in (data.train, data.test):
        assert (part.x.flatten(1) == torch.tensor([50, 255])[part.y, None]).all()


def test_a_folder_with_its_own_split_grey_images_and_a_turned_photo(tmp_path):
    for name in ("Train/a/1", "Train/b/1", "val/b/1"):
        write_image(tmp_path / f"{name}.png", 9, (2, 2), "L")
    (exif := Image.Exif())[0x0112] = 3  # upside down
    (tmp_path / "val/a").mkdir()
    Image.fromarray(np.uint8([[1, 2], [3, 4]])).save(tmp_path / "val/a/1.png", exif=exif)
    data = load_folder(tmp_path)
    assert data.test.x.flatten(1).tolist() == [[4, 3, 2, 1], [9, 9, 9, 9]]


def test_a_corrupt_or_deep_image_is_named(tmp_path):
    write_mini_imagenet(tmp_path, "classes")
    bad = tmp_path / "n00000001" / "bad.png"
    Image.fromarray(pixels(40, 40)).save(bad)
    for content in (bad.read_bytes()[:200], b"text"):
        bad.write_bytes(content)
        with pytest.raises(DataError, match=r"bad\.png is not a readable image"):
            load_folder(tmp_path)
    Image.fromarray(np.full((4, 4), 4000, np.uint16)).save(bad)
    with pytest.raises(DataError, match=r"bad\.png .* ambiguous"):
        load_folder(tmp_path)
    data = load_folder(tmp_path, pixel_max=4000)
    assert max(data.train.x.max(), data.test.x.max()) == 255


def test_data_past_the_size_limit_is_refused_before_it_is_loaded(tmp_path, monkeypatch):
    write_mini_imagenet(tmp_path / "folder", "classes")
    path = saved(tmp_path)
    monkeypatch.setattr(np, "load", None)
    monkeypatch.setattr(Image.Image, "convert", None)
    with pytest.raises(DataError, match="limit is 4 GiB"):
        load_folder(tmp_path / "folder", image_size=10_000)
    monkeypatch.setattr(images, "SIZE_LIMIT", 1000)
    with pytest.raises(DataError, match="limit is"):
        load_npz(path)


@pytest.mark.parametrize("form", ["csv", "classes", "parts"])
def test_mini_imagenet_in_its_usual_forms(tmp_path, form):
    write_mini_imagenet(tmp_path / "Mini_ImageNet", form)
    data = load_mini_imagenet(tmp_path)
    assert (data.input_shape, len(data.train.y), len(data.test.y)) == ((3, 84, 84), 30, 6)
    assert (data.train.x.flatten(1) == 2 * data.train.y[:, None] + 20).all()


def test_mini_imagenet_that_is_absent_or_incomplete(tmp_path):
    with pytest.raises(DataError, match="not downloaded"):
        load_mini_imagenet(tmp_path)
    write_mini_imagenet(tmp_path, "csv")
    (tmp_path / "images/n000000010.jpg").unlink()
    with pytest.raises(DataError, match=r"n000000010\.jpg"):
        load_mini_imagenet(tmp_path)
    (tmp_path / "val.csv").unlink()
    with pytest.raises(DataError, match=r"lacks val\.csv"):
        load_mini_imagenet(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbffilename,label\r\na.jpg,n1\r\n\r\nb.JPG,n2\r\n,\r\n",
        b"My split\n\nLabel;File name\nn1; a.jpg\nn2;b.JPG",
        "filename\tlabel\na.jpg\tn1\nb.JPG\tn2\n".encode("utf-16"),
        b',filename,label\n0,"a.jpg","n1"\n1,b.JPG,n2\n',
        b"a.jpg,n1\rb.JPG,n2\r",
    ],
)
def test_csv_files_as_spreadsheets_save_them(tmp_path, content):
    (tmp_path / "train.csv").write_bytes(content)
    assert read_label_csv(tmp_path / "train.csv") == [("a.jpg", "n1"), ("b.JPG", "n2")]


@pytest.mark.parametrize("rows", ["a.jpg,n1\nb.jpg,\n", "a,n1\nb.jpg,n2\n", ""])
def test_a_bad_csv_row_is_never_dropped(tmp_path, rows):
    (tmp_path / "train.csv").write_text("filename,label\n" + rows)
    with pytest.raises(DataError, match=r"train\.csv"):
        read_label_csv(tmp_path / "train.csv")


def test_tiny_imagenet_as_distributed(tmp_path, recwarn):
    rows = []
    for label, name in enumerate(("n02", "n01")):
        write_image(tmp_path / f"train/{name}/images/{name}_0.JPEG", (50 * label,) * 3)
        (tmp_path / f"train/{name}/{name}_boxes.txt").write_text("boxes")
        write_image(tmp_path / f"val/images/val_{label}.JPEG", (50 * label,) * 3)
        rows.append(f"val_{label}.JPEG\t{name}\t0\t0\t7\t7\n")
    write_image(tmp_path / "test/images/test_0.JPEG", (255,) * 3)
    (tmp_path / "val/val_annotations.txt").write_text("".join(rows))
    (tmp_path / "wnids.txt").write_text("n02\nn01\n")
    data = load_folder(tmp_path)
    assert (data.classes, len(recwarn)) == (["n01", "n02"], 0)
    for part in (data.train, data.test):
        assert (part.x[:, 0, 0, 0].tolist(), part.y.tolist()) == ([50, 0], [0, 1])


def test_mini_imagenet_with_class_folders_below_images_or_as_pickles(tmp_path):
    write_mini_imagenet(tmp_path / "mini-imagenet", "csv")
    expected = load_mini_imagenet(tmp_path).digest()
    for file in list(tmp_path.rglob("*.jpg")):
        (file.parent / file.name[:9]).mkdir(exist_ok=True)
        file.rename(file.parent / file.name[:9] / file.name)
    assert load_mini_imagenet(tmp_path).digest() == expected
    (folder := tmp_path / "pickled").mkdir()
    (folder / "mini-imagenet-cache-train.pkl").write_bytes(b"never opened")
    with pytest.raises(DataError, match=r"as pickles.*numpy\.savez"):
        load_mini_imagenet(folder)


@given(
    st.lists(st.sampled_from(["n01", "crane, bird", "potter's wheel", "café", "a; b"]), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.booleans(),
)
@settings(max_examples=200)
def test_any_csv_that_a_writer_makes(tmp_path, labels, delimiter, quoting, encoding, is_turned):
    pairs = [(f"{index}.jpg", label) for index, label in enumerate([*labels, "n02"])]
    with (tmp_path / "train.csv").open("w", encoding=encoding, newline="") as file:
        rows = [row[:: -1 if is_turned else 1] for row in [("filename", "label"), *pairs]]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([["A title"], [], *rows])
    assert read_label_csv(tmp_path / "train.csv") == pairs

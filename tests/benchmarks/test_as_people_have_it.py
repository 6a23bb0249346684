"""Data that was once misread gives the right values, or a message that names the cause."""

import struct
import zlib
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from avalanche_dgp.benchmarks import load_folder, load_npz, split_benchmark
from avalanche_dgp.benchmarks.image_files import read_images
from avalanche_dgp.benchmarks.label_csv import read_label_csv
from avalanche_dgp.errors import DataError
from tests.benchmarks.files import pixels, write_image
from tests.benchmarks.test_readers import X, Y, saved

pytestmark = pytest.mark.filterwarnings("ignore:(Read|Left out) ")


def write_parts(root, *parts, classes=("cat", "dog")):
    """The grey level tells the part and the class."""
    for place, part in enumerate(parts):
        for label, name in enumerate(classes):
            write_image(root / part / name / "a.png", 10 * place + label, mode="L")


@pytest.mark.parametrize(
    "parts",
    [
        ("training", "testing"),
        ("seg_train", "seg_test", "seg_pred"),
        ("train", "dev"),
        ("train", "test", "extra"),
        ("Train Set", "test-2024", "val"),
        ("trainset", "Validation"),
        ("train", "test", "train_old"),
    ],
)
def test_folders_for_training_and_testing(tmp_path, parts):
    write_parts(tmp_path, *parts)
    data = load_folder(tmp_path)
    assert data.classes == ["cat", "dog"]
    assert [part.x[:, 0, 0, 0].tolist() for part in (data.train, data.test)] == [[0, 1], [10, 11]]


def test_a_folder_that_is_left_out_is_named(tmp_path):
    write_parts(tmp_path, "train", "test", "extra")
    with pytest.warns(UserWarning, match=r"left out \['extra'\]"):
        load_folder(tmp_path)


@pytest.mark.parametrize(
    "parts", [("fit", "check"), ("train", "more"), ("train1", "train2", "test")]
)
def test_two_levels_that_could_be_the_classes(tmp_path, parts):
    write_parts(tmp_path, *parts)
    with pytest.raises(DataError, match="unclear which level has the classes"):
        load_folder(tmp_path)


def test_classes_that_only_sound_like_parts_and_thumbnails_of_a_file_server(tmp_path):
    for name in ("train", "test tube", "@"):
        for file in ("a.png", "b.jfif", "c.avif", "@eaDir/a.png/THUMB.jpg", "#recycle/d.png"):
            write_image(tmp_path / name / file, (9, 9, 9))
    write_image(tmp_path / "@eaDir/x/THUMB.jpg", (9, 9, 9))
    data = load_folder(tmp_path)
    assert (data.classes, len(data.train.y) + len(data.test.y)) == (["@", "test tube", "train"], 9)
    (tmp_path / "train/again").symlink_to(tmp_path / "train")
    with pytest.raises(DataError, match="link in a circle"):
        load_folder(tmp_path)


def write_deep_png(path, values):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    parts = chunk(b"IHDR", header), chunk(b"IDAT", rows), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    return [path]


@given(st.sampled_from([1, 2, 3, 4]), st.sampled_from([1023, 4095, 65535]), st.integers(0, 99))
def test_any_depth_in_sixteen_bits(tmp_path, channels, white, seed):
    values = np.random.default_rng(seed).integers(0, white + 1, (4, 5, channels))
    values[..., (colours := 1 if channels < 3 else 3) :] = 65535
    files = write_deep_png(tmp_path / "a.png", values)
    expected = (values[..., :colours] * 255 / white).transpose(2, 0, 1)
    np.testing.assert_allclose(read_images(files, None, white)[0], expected, atol=0.501)
    if white == 65535:
        np.testing.assert_allclose(read_images(files, None, None)[0], expected, atol=1)
    else:
        with pytest.raises(DataError, match="Set pixel_max"):
            read_images(files, None, None)


def test_pixel_max_on_eight_bits(tmp_path):
    write_image(file := tmp_path / "a.png", (0, 8, 16))
    assert read_images([file], None, 16)[0, :, 0, 0].tolist() == [0, 128, 255]
    for wrong in (10, 4095):
        with pytest.raises(DataError, match="pixel_max"):
            read_images([file], None, wrong)


def test_one_odd_file_does_not_set_the_size(tmp_path):
    sizes = [(1, 1), (30, 20), (31, 22), (33, 21), (400, 300)]
    for index, size in enumerate(sizes):
        write_image(tmp_path / f"{index}.png", 0, size, "L")
    assert read_images(sorted(tmp_path.iterdir()), None, None).shape == (5, 1, 22, 31)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(("orientation", "turns"), [(6, -1), (8, 1), (3, 2)])
def test_a_photo_is_measured_after_it_is_turned(tmp_path, orientation, turns, suffix):
    (exif := Image.Exif())[0x0112] = orientation
    stored = np.arange(96, dtype=np.uint8).reshape(8, 12)
    Image.fromarray(stored).save(file := tmp_path / f"a.{suffix}", exif=exif, quality=100)
    np.testing.assert_allclose(
        read_images([file], None, None)[0, 0], np.rot90(stored, turns), atol=2
    )


def test_flat_rows_with_an_image_size_are_square_images(tmp_path):
    path = saved(tmp_path, pixels(12, 64))
    assert np.array_equal(load_npz(path, image_size=8).train.x, pixels(12, 1, 8, 8))
    with pytest.raises(DataError, match="flat rows of 64"):
        load_npz(path, image_size=16)


@pytest.mark.parametrize("name", ["validation", "dev", "testing", "VAL"])
def test_any_name_of_the_held_out_arrays(tmp_path, name):
    held = {f"x_{name}": X[:3], f"y_{name}": Y[:3]}
    assert np.array_equal(load_npz(saved(tmp_path, x_train=X, y_train=Y, **held)).test.x, X[:3])
    with pytest.warns(UserWarning, match=f"Left out the arrays.*x_{name}"):
        load_npz(saved(tmp_path, x_train=X, y_train=Y, x_test=X, y_test=Y, **held))


def test_four_bands_are_never_blended(tmp_path):
    path = saved(tmp_path, bands := pixels(12, 4, 5, 6))
    with pytest.raises(DataError, match="a band or transparency"):
        load_npz(path)
    assert np.array_equal(load_npz(path, channels="first").train.x, bands)


def test_floats_with_round_off_and_a_pixel_max_that_would_turn_them_black(tmp_path):
    path = saved(tmp_path, X / 255 * (1 + 1e-7) - 1e-8)
    found = load_npz(path).train.x
    np.testing.assert_allclose(found, X / 255, atol=1e-6)
    assert (found.min(), found.max()) == (0, 1)
    with pytest.raises(DataError, match="does not fit pixel_max=255"):
        load_npz(path, pixel_max=255)


NAMES = np.array(["zèbre", "ant", "moth"])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (NAMES[Y], NAMES),
        (np.char.encode(NAMES[Y]), NAMES),
        (Y, np.char.encode(NAMES)),
        (Y + 1, NAMES),
        (2 * Y, np.repeat(NAMES, 2)),
    ],
)
def test_each_image_keeps_the_name_of_its_class(tmp_path, labels, classes):
    arrays = {"x_train": X, "y_train": labels, "x_test": X, "y_test": labels, "classes": classes}
    data = load_npz(saved(tmp_path, **arrays))
    assert [data.classes[label] for label in data.train.y] == NAMES[Y].tolist()


@pytest.mark.parametrize("above", ["filename,label\n", "filename,label,,\n", "c.jpg,owl\n", ""])
def test_a_label_that_holds_the_separator_is_not_cut(tmp_path, above):
    (path := tmp_path / "train.csv").write_text(f"{above}a.jpg,crane, bird\nb.jpg,crane, machine\n")
    with pytest.raises(DataError, match="in quotes"):
        read_label_csv(path)
    path.write_text(f'{above}a.jpg,"crane, bird"\nb.jpg,"crane, machine"\n')
    assert read_label_csv(path)[-2:] == [("a.jpg", "crane, bird"), ("b.jpg", "crane, machine")]


def test_a_label_keeps_its_line_break(tmp_path):
    (path := tmp_path / "train.csv").write_text('filename,label\na.jpg,"sea\nlion"\nb.jpg,n2\n')
    assert read_label_csv(path) == [("a.jpg", "sea\nlion"), ("b.jpg", "n2")]


def test_numbered_class_folders_come_in_their_natural_order(tmp_path):
    for number, file in product(range(12), "ab"):
        write_image(tmp_path / f"{number}/{file}.png", number, mode="L")
    data = load_folder(tmp_path)
    stream = split_benchmark(data, 6, class_order="natural").train_stream
    assert data.classes == [*map(str, range(12))]
    assert [round(255 * float(x.mean())) for e in stream for x, *_ in e.dataset] == [*range(12)]

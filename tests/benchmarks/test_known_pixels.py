"""Known pixels, written in each way that a format allows, come back or are refused."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from avalanche_dgp.benchmarks.image_files import read_images
from avalanche_dgp.errors import DataError

# How the TIFF and EXIF standards turn the stored rows for display.
UPRIGHT = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: np.rot90,
}
WHITES = {"u1": 255, "u2": 65535, "u4": 2**32 - 1, "i2": 32767, "f4": 1.0}
LEVELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3))


def read(file, pixel_max=None):
    return read_images([file], None, pixel_max)[0].permute(1, 2, 0).numpy()


@given(
    kind=st.sampled_from([*WHITES]),
    photometric=st.sampled_from(["minisblack", "miniswhite", "rgb"]),
    has_alpha=st.booleans(),
    is_planar=st.booleans(),
    orientation=st.sampled_from([*UPRIGHT]),
    compression=st.sampled_from([None, "zlib"]),
    byteorder=st.sampled_from("<>"),
)
@settings(max_examples=200)
def test_any_tiff(tmp_path, kind, photometric, has_alpha, is_planar, orientation, **storage):
    levels, white = LEVELS[..., : 3 if photometric == "rgb" else 1], WHITES[kind]
    values = (255 - levels if photometric == "miniswhite" else levels) / 255 * white
    values = np.dstack([values, np.full((4, 6, int(has_alpha)), white)])
    values = (values if kind == "f4" else values.round()).astype(kind)
    if values.shape[2] > 1:
        storage["planarconfig"] = "separate" if is_planar else "contig"
    tifffile.imwrite(
        file := tmp_path / "a.tif",
        (values.transpose(2, 0, 1) if is_planar else values).squeeze(),
        photometric=photometric,
        extrasamples=["unassalpha"] * has_alpha,
        extratags=[(274, "H", 1, orientation)],
        **storage,
    )
    try:
        found = read(file, None if kind == "u1" else white)
    except DataError:
        is_odd = photometric == "miniswhite" and not kind.startswith("u")
        assert is_odd or (is_planar and values.shape[2] == 2)
    else:
        np.testing.assert_array_equal(found, UPRIGHT[orientation](levels))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize("suffix", ["bmp", "gif", "jp2", "png", "ppm", "tga", "tif", "webp"])
def test_any_mode_of_a_lossless_format(tmp_path, suffix, mode):
    image = Image.fromarray(LEVELS.astype(np.uint8)).convert(mode)
    try:
        image.save(file := tmp_path / f"a[1].{suffix}", lossless=True)
    except (OSError, ValueError):
        pytest.skip("The format has no such mode.")
    np.testing.assert_array_equal(np.broadcast_to(read(file), (4, 6, 3)), image.convert("RGB"))


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_any_orientation(tmp_path, suffix, orientation):
    (exif := Image.Exif())[274] = orientation
    image = Image.fromarray(LEVELS.astype(np.uint8))
    image.save(file := tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read(file), UPRIGHT[orientation](LEVELS))


@pytest.mark.parametrize(
    ("photometric", "channels", "kind"),
    [("cielab", 3, "u1"), ("separated", 4, "u2"), ("minisblack", 5, "u1"), ("rgb", 3, "c8")],
)
def test_what_is_no_grey_or_colour_picture_is_refused(tmp_path, photometric, channels, kind):
    values = np.ones((4, 6, channels), kind)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric=photometric, planarconfig="contig")
    with pytest.raises(DataError, match=r"a\.tif"):
        read(tmp_path / "a.tif", 1)

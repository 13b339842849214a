"""Decoding image files."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from cmbn import InputError
from cmbn.utils.images import read_image, read_image_geometry

NOISE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
JPEG_OPTIONS = [[], [cv2.IMWRITE_JPEG_PROGRESSIVE, 1], [cv2.IMWRITE_JPEG_RST_INTERVAL, 2]]


def save_rotated(image, path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("rotated.jpg", save_rotated),
        ("rotated.png", save_rotated),
        ("rotated.webp", save_rotated),
        ("rotated.tif", lambda image, path: image.transpose(Image.Transpose.ROTATE_90).save(path, tiffinfo={274: 6})),
        ("gray.png", lambda image, path: image.convert("L").save(path)),
        ("alpha.png", lambda image, path: image.convert("RGBA").save(path)),
        ("cmyk.jpg", lambda image, path: image.convert("CMYK").save(path, quality=100)),
        ("float.tif", lambda image, path: cv2.imwrite(str(path), np.float32(image) / 255)),
    ],
)
def test_read_image_returns_upright_8_bit_color(name, save):
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:8, :16] = 200
    save(Image.fromarray(pixels), Path(name))
    np.testing.assert_allclose(read_image(Path(name)).astype(int), pixels, atol=3)
    assert read_image_geometry(Path(name))[:2] == (32, 16)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [slice(None), [0]], ids=["color", "gray"])
def test_read_image_scales_16_bit_files_by_their_bit_depth(bit_depth, name, channels):
    pixels = NOISE[..., channels]
    cv2.imwrite(name, pixels.astype(np.uint16) << (bit_depth - 8))
    np.testing.assert_array_equal(read_image(Path(name)), np.broadcast_to(pixels, NOISE.shape))


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9", b"\xff\xd9trailer"])
def test_read_image_accepts_a_complete_jpeg_with_any_ending(options, ending):
    encoded = cv2.imencode(".jpg", NOISE, options)[1]
    Path("a.jpg").write_bytes(encoded.tobytes()[:-2] + ending)
    np.testing.assert_array_equal(read_image(Path("a.jpg"), verify=True), cv2.imdecode(encoded, cv2.IMREAD_COLOR))


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9", bytes(5000)], ids=["none", "marker", "zeros"])
def test_read_image_rejects_a_truncated_jpeg(options, ending, capfd):
    data = cv2.imencode(".jpg", NOISE, options)[1].tobytes()
    Path("a.jpg").write_bytes(data[: len(data) // 2] + ending)
    with pytest.raises(InputError, match=r"a\.jpg: the JPEG data ends early"):
        read_image(Path("a.jpg"), verify=True)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_read_image_rejects_a_gray_filled_jpeg_without_verify(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(NOISE).save("a.jpg", exif=exif)
    data = Path("a.jpg").read_bytes()
    Path("a.jpg").write_bytes(data[: len(data) * 2 // 3] + b"\xff\xd9")
    with pytest.raises(InputError, match="the JPEG data ends early"):
        read_image(Path("a.jpg"))


def test_read_image_accepts_a_gray_jpeg():
    cv2.imwrite("a.jpg", np.full_like(NOISE, 128))
    assert (read_image(Path("a.jpg")) == 128).all()

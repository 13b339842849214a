"""The kinds of image that a detector takes, and their resizing."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import cmbn
from cmbn.engine.inference.preprocess import Preprocessor, to_array

from helpers import CPU, RECORDED

RGB = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
TENSOR = torch.from_numpy(RGB).permute(2, 0, 1)


@pytest.mark.parametrize("image", [Image.fromarray(RGB), TENSOR, TENSOR / 255, (TENSOR / 255).half().requires_grad_()])
def test_to_array_converts_rgb_to_bgr(image):
    np.testing.assert_array_equal(to_array(image), RGB[..., ::-1])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "I;16"])
def test_to_array_of_pillow_image_equals_its_file(mode):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image = (
        Image.fromarray(RGB[..., 0].astype(np.uint16) << 4) if mode == "I;16" else Image.fromarray(RGB).convert(mode)
    )
    image.save("a.png", exif=exif)
    with Image.open("a.png") as opened:
        assert (np.atleast_3d(to_array(opened)) == to_array("a.png")).all()


@pytest.mark.parametrize("image", [TENSOR.float(), TENSOR / 255 - 0.5, TENSOR.permute(1, 2, 0), TENSOR * torch.nan])
def test_to_array_rejects_tensor_in_another_convention(image):
    with pytest.raises(cmbn.InputError, match="floats from 0 to 1"):
        to_array(image)


def test_detector_takes_batch_tensor():
    detector = cmbn.load(RECORDED / "format-1/best.pt", precision="fp32")
    actual = detector(torch.stack((TENSOR, TENSOR.flip(0))), conf=0.05)
    expected = detector([RGB[..., ::-1], RGB], conf=0.05)
    assert list(map(list, actual)) == list(map(list, expected))
    assert list(actual[0]) != list(actual[1])


@pytest.mark.parametrize("shape", [(200, 90, 3), (1001, 1500, 3), (777, 64), (4, 4000, 3)])
@pytest.mark.parametrize("letter_box", [False, True])
def test_preprocessor_row_selection_equals_dense_resize(monkeypatch, shape, letter_box):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    preprocessor = Preprocessor(64, 32, 3, letter_box, CPU)
    actual = preprocessor(image)
    monkeypatch.setattr("cmbn.engine.inference.preprocess.MAX_DENSE_DOWNSCALE", 10_000)
    torch.testing.assert_close(actual, preprocessor(image))

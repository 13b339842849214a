"""Conversion of images to the network's input, and of boxes back to image coordinates."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import ImageOps
from PIL.Image import Image as PillowImage
from torch import Tensor

from ...utils.boxes import Floats
from ...utils.errors import InputError
from ...utils.files import StrPath
from ...utils.images import Image, convert_to_8_bit, read_image

ImageInput = StrPath | Image | PillowImage | Tensor

PADDING_VALUE = 0.5
MAX_DENSE_DOWNSCALE = 3


@dataclass
class Preprocessor:
    """Darknet's test-time input: RGB or gray from 0 to 1, resized bilinearly with the corner pixels aligned."""

    width: int
    height: int
    channels: int
    letter_box: bool
    device: torch.device

    def __call__(self, image: Image) -> Tensor:
        """Return the BGR or gray `image` as a (1, channels, height, width) float32 tensor on `device`."""
        left, top, width, height = self.get_image_region(image)
        if is_tall := len(image) > MAX_DENSE_DOWNSCALE * height:  # Only two rows per output row are converted.
            positions = np.arange(height, dtype=np.float32) * (np.float32(len(image) - 1) / max(height - 1, 1))
            fractions, upper_rows = np.modf(positions)
            image = image[np.r_[upper_rows, upper_rows + 1].astype(int).clip(max=len(image) - 1)]
        image = np.atleast_3d(np.require(image, requirements=["C", "W"]))
        if image.shape[2] > self.channels:
            image = np.atleast_3d(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))
        pixels = upload_array(image, self.device)[None].permute(0, 3, 1, 2)
        resized = pixels.to(torch.float32, memory_format=torch.contiguous_format)  # NCHW resizes twice as fast.
        if is_tall:
            resized = torch.lerp(
                resized[:, :, :height], resized[:, :, height:], upload_array(fractions[:, None], self.device)
            )
        resized = F.interpolate(resized, (height, width), mode="bilinear", align_corners=True)
        resized = resized.expand(-1, self.channels, -1, -1).flip(1).div_(255)
        padding = left, self.width - width - left, top, self.height - height - top
        return F.pad(resized, padding, value=PADDING_VALUE) if any(padding) else resized

    def get_image_region(self, image: Image) -> tuple[int, int, int, int]:
        """Return the left, top, width and height of `image` in the network's input, in pixels."""
        height, width = image.shape[:2]
        if not self.letter_box:
            return 0, 0, self.width, self.height
        if self.width * height < self.height * width:
            width, height = self.width, max(height * self.width // width, 1)
        else:
            width, height = max(width * self.height // height, 1), self.height
        return (self.width - width) // 2, (self.height - height) // 2, width, height

    def get_transform(self, image: Image) -> Floats:
        """Return (2, 4) offsets and scales: `(xyxy - offsets) * scales` maps fractions of the input to `image`."""
        left, top, width, height = self.get_image_region(image)
        offsets = [left / self.width, top / self.height] * 2
        return np.array([offsets, [self.width / width, self.height / height] * 2], np.float32)


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `array` to `device` in its own dtype, without waiting for the device."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def to_array(image: ImageInput) -> Image:
    """Return `image` as a BGR or gray array of uint8."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, PillowImage):
        return convert_pillow_image(image)
    if isinstance(image, Tensor):
        return convert_tensor(image)
    if not isinstance(image, np.ndarray):
        raise InputError(f"image: expected a path, a NumPy array, a PIL image or a tensor, got {type(image).__name__}.")
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)) or not image.size:
        raise InputError(f"image: expected uint8 BGR or gray, got {image.dtype} of shape {image.shape}.")
    return image


def convert_pillow_image(image: PillowImage) -> Image:
    """Return the pixels that `read_image` gives for the file of `image`: upright, and scaled by their bit depth."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip their values at 255.
        return convert_to_8_bit(np.asarray(image))
    return to_array(np.asarray(image.convert("RGB"))[..., ::-1])


def convert_tensor(image: Tensor) -> Image:
    """Convert `image` from torchvision's convention: (3 or 1, height, width), RGB, uint8 or float from 0 to 1."""
    pixels = image.detach().cpu()
    if pixels.is_floating_point() and ((scaled := pixels.float().mul(255).round()) == scaled.clamp(0, 255)).all():
        pixels = scaled.byte()
    if pixels.dtype != torch.uint8 or pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise InputError(
            "image: expected a tensor of shape (3 or 1, height, width), as uint8 or as floats from 0 to 1, "
            f"got {image.dtype} of shape {tuple(image.shape)}. Pass it without normalization."
        )
    return to_array(pixels.permute(1, 2, 0).numpy()[..., ::-1])

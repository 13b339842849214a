"""Image files. Training, validation and detection all decode them here, so all see the same pixels."""

import glob
import io
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags
from PIL.Image import Exif
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from .errors import InputError
from .files import open_atomic

Image = NDArray[np.uint8]  # (height, width, 3) in OpenCV's BGR order

# The image types that OpenCV's wheels decode, and common ones that they do not.
SUFFIXES = frozenset(
    {
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".mpo",
        ".jp2",
        ".j2k",
        ".png",
        ".apng",
        ".webp",
        ".avif",
        ".gif",
        ".bmp",
        ".dib",
    }
    | {".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".pam", ".pfm", ".sr", ".ras", ".hdr", ".pic"}
)
UNSUPPORTED_SUFFIXES = frozenset({".heic", ".heif", ".jxl", ".exr", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".tga"})
MAX_VERIFIED_PIXELS = 250_000_000  # Larger images are left to OpenCV's pixel limit.
JPEG_FILL_VALUE = 128
JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"


class ImageGeometry(NamedTuple):
    width: int  # of the upright image
    height: int
    orientation: int  # the EXIF tag, 1 to 8


def find_images(directory: Path) -> list[Path]:
    """Return the images in and below `directory`, sorted."""
    return find_files(directory, SUFFIXES)


def find_files(directory: Path, suffixes: Set[str]) -> list[Path]:
    """Return the files with any of `suffixes` in and below `directory`, sorted, without hidden ones like `._x.jpg`."""
    # Unlike pathlib's, this glob follows symbolic links to directories and skips hidden names.
    paths = (directory / name for name in glob.iglob("**", root_dir=directory, recursive=True))  # noqa: PTH207
    return sorted(path for path in paths if path.suffix.lower() in suffixes and not path.is_dir())


def read_image(path: Path, *, verify: bool = False) -> Image:
    """Decode `path` to 8-bit color, upright by its EXIF tag.

    A JPEG whose data ends early is rejected if the decoder has filled it with gray. `verify` decodes each JPEG again,
    and so also rejects a progressive one that lacks only detail.
    """
    try:
        data = path.read_bytes()  # imread cannot open every file name on Windows.
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    is_jpeg = data.startswith(JPEG_START)
    if verify and is_jpeg:
        check_jpeg_complete(path, data)
    image = decode_image(path, data)
    if image is None and is_jpeg:  # Some cameras omit only the end marker.
        check_jpeg_complete(path, data)
        image = decode_image(path, data + JPEG_END)
    elif image is not None and is_jpeg and not verify and has_gray_corner(image):
        check_jpeg_complete(path, data)
    if image is None:
        raise InputError(f"{path}: this is not an image that can be decoded. Replace or remove it.")
    return image if image.dtype == np.uint8 else convert_to_8_bit(image)


def has_gray_corner(image: NDArray[Any]) -> bool:
    """Return whether a corner of `image` has libjpeg's fill value. The EXIF tag decides which is decoded last."""
    return bool((image[[0, 0, -1, -1], [0, -1, 0, -1]] == JPEG_FILL_VALUE).all(1).any())


def decode_image(path: Path, data: bytes) -> NDArray[Any] | None:
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in str(error):
            raise InputError(f"{path}: has more pixels than the limit. Downscale it.") from error
        return None
    return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image is not None and image.ndim == 2 else image


def convert_to_8_bit(image: NDArray[Any]) -> Image:
    """Scale `image` by the range that it uses: sensors store 10, 12 or 14 bits in 16, and files do not say which."""
    if image.dtype.kind == "f":
        image = np.nan_to_num(image, posinf=0).clip(0)
        return cast(Image, (image * (255 / max(image.max(), 1))).round().astype(np.uint8))
    bit_depth = (int(image.max()).bit_length() + 1) // 2 * 2
    return cast(Image, (image.clip(0) >> max(bit_depth - 8, 0)).astype(np.uint8))


def check_jpeg_complete(path: Path, data: bytes) -> None:
    """Raise if the scan data of the JPEG `data`, read from `path`, ends before the last pixel."""
    # At an end marker libjpeg pads silently. Without one, Pillow raises when it runs out of data.
    body = data.rstrip(b"\0").removesuffix(JPEG_END)
    try:
        # The padding covers the Huffman decoder's read-ahead.
        image = JpegImageFile(io.BytesIO(body + bytes(16)))
        if image.width * image.height > MAX_VERIFIED_PIXELS:
            return
        if not image.info.get("progressive"):
            image.draft(image.mode, (1, 1))
            image.load()
            return
        # A progressive decode needs the marker. It is complete if bytes before the marker change no pixel.
        first, second = (
            JpegImageFile(io.BytesIO(body + padding + JPEG_END)).tobytes() for padding in (b"", b"\xa5" * 256)
        )
        if first == second:
            return
    except (SyntaxError, OSError, ValueError) as error:
        if "truncated" not in str(error):  # For any other failure, OpenCV's result decides.
            return
    raise InputError(f"{path}: the JPEG data ends early, so part of the image is missing. Replace or remove it.")


def read_image_geometry(path: Path) -> ImageGeometry:
    """Return the size that `read_image` gives for `path`, and its orientation. JPEG and PNG need only the header."""
    for open_header in (JpegImageFile, PngImageFile):
        with suppress(SyntaxError, OSError, ValueError), open_header(path) as image:
            (exif := Exif()).load(image.info.get("exif", b""))  # getexif also reads XMP, which OpenCV ignores.
            tag = exif.get(ExifTags.Base.Orientation, 1)
            orientation = int(tag) if tag in range(1, 9) else 1
            width, height = image.size[::-1] if orientation > 4 else image.size
            return ImageGeometry(width, height, orientation)
    height, width = read_image(path).shape[:2]
    return ImageGeometry(width, height, 1)


def write_image(path: Path, image: Image) -> None:
    """Write `image` to `path` atomically, in the format of its suffix."""
    with open_atomic(path) as file:
        file.write(cv2.imencode(path.suffix, image)[1].tobytes())

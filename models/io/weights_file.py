"""Darknet's `.weights` file: a header, then bare float32 arrays in layer order. Nothing here loads torch."""

import struct
from dataclasses import astuple, dataclass, replace
from itertools import accumulate
from pathlib import Path

from ...cfg import Config
from ...cfg.overrides import override_classes
from ...utils.errors import InputError
from ...utils.files import check_not_html_or_lfs_pointer


@dataclass(frozen=True)
class Header:
    major: int = 0
    minor: int = 2
    revision: int = 5
    seen: int = 0  # the number of training images processed

    @property
    def layout(self) -> struct.Struct:
        return struct.Struct("<3iQ" if 10 * self.major + self.minor >= 2 else "<3iI")

    def to_bytes(self) -> bytes:
        return self.layout.pack(*astuple(self))


class WeightsFile:
    """The format stores no names or shapes, so only the file's size can be checked against a cfg."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            prefix = file.read(100)
        check_not_html_or_lfs_pointer(path, prefix)
        version = struct.unpack_from("<3i", prefix) if len(prefix) >= 20 else (-1,)
        if not all(0 <= number < 1000 for number in version):
            raise InputError(f"{path}: this is neither a Darknet .weights file nor a cmbn checkpoint.")
        self.header = Header(*Header(*version).layout.unpack_from(prefix))
        self.size = path.stat().st_size

    @property
    def header_sizes(self) -> tuple[int, ...]:
        """Some converters write version 0.0.0, which means a 16-byte header, in a header of 20 bytes."""
        return (16, 20) if self.header.major == self.header.minor == 0 else (self.header.layout.size,)

    def get_header_size(self, config: Config) -> int:
        """Return the header size at which the file ends with a layer of `config`, or else that of its version."""
        layer_ends = set(accumulate(4 * node.parameters for node in config.nodes))
        return next((size for size in self.header_sizes if self.size - size in layer_ends), self.header_sizes[0])

    def get_layer_offsets(self, config: Config) -> list[int]:
        """Return the byte offset of the end of each layer of `config`."""
        layer_sizes = (4 * node.parameters for node in config.nodes)
        return list(accumulate(layer_sizes, initial=self.get_header_size(config)))[1:]

    def count_layers(self, config: Config) -> int:
        """Return how many layers of `config` the file contains: all, or those of a backbone."""
        offsets = self.get_layer_offsets(config)
        if self.size in offsets:
            return len(offsets) - offsets[::-1].index(self.size)
        index = next((index for index, offset in enumerate(offsets) if offset > self.size), None)
        cause = "has bytes left over" if index is None else f"ends inside layer {index}"
        class_count = self.infer_class_count(config)
        fix = f"It fits classes={class_count}." if class_count else "It is truncated, or belongs to another cfg."
        raise InputError(f"{self.path}: {cause}. It has {self.size:,} bytes; the cfg needs {offsets[-1]:,}. {fix}")

    def infer_class_count(self, config: Config) -> int | None:
        """Return the class count at which `config` has exactly the file's size, if there is one."""
        sizes = [sum(4 * node.parameters for node in override_classes(config, count).nodes) for count in (1, 2)]
        for header_size in self.header_sizes:
            extra_classes, remainder = divmod(self.size - header_size - sizes[0], sizes[1] - sizes[0])
            if extra_classes >= 0 and not remainder:
                return extra_classes + 1
        return None

    def read_first_layers(self, config: Config, layer_count: int) -> bytes:
        """Return a `.weights` file with `seen` = 0 and only the first `layer_count` layers of `config`."""
        with self.path.open("rb") as file:
            start = file.seek(self.get_header_size(config))
            end = self.get_layer_offsets(config)[layer_count - 1]
            return replace(self.header, seen=0).to_bytes() + file.read(end - start)

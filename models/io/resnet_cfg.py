"""The cfg of a detector with a ResNet backbone, in layers that Darknet and OpenCV 4 read."""

from typing import NamedTuple

from ...cfg import Config
from ...cfg.config import build_config
from ...cfg.overrides import override_layers
from ...cfg.sections import Section

ANCHORS = (12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401)  # YOLOv4's
CLASS_COUNT = 80  # Training sets it from the data.
FROZEN_START_FRACTION = 1 / 3  # of the run, in which only the neck and the heads are trained


class Architecture(NamedTuple):
    block_counts: tuple[int, ...]  # per stage
    has_bottlenecks: bool
    neck_channels: int  # at stride 8; they double with the stride


ARCHITECTURES = {
    "resnet18": Architecture((2, 2, 2, 2), False, 64),
    "resnet34": Architecture((3, 4, 6, 3), False, 64),
    "resnet50": Architecture((3, 4, 6, 3), True, 128),
}


class ResNetDetectorBuilder:
    """Appends layer sections in order. Each `add_` method returns the index of its last layer."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.sections: list[Section] = []
        self.timm_modules: dict[int, tuple[str, str]] = {}  # the names of each backbone layer's convolution and norm

    def add_layer(self, kind: str, **options: object) -> int:
        self.sections.append(Section(kind, f"{self.name} (layer {len(self.sections)})").override_options(**options))
        return len(self.sections) - 1

    def add_convolution(self, filters: int, size: int, stride: int = 1, activation: str = "leaky") -> int:
        geometry = {"filters": filters, "size": size, "stride": stride, "pad": 1}
        return self.add_layer("convolutional", batch_normalize=2, **geometry, activation=activation)

    def add_backbone(self, architecture: Architecture) -> list[int]:
        """Add the stem and the four stages of `architecture`, and return the index of each stage's last layer."""
        self.timm_modules[self.add_convolution(64, 7, 2, "relu")] = "conv1", "bn1"
        self.add_layer("maxpool", size=3, stride=2)
        stage_ends = []
        for stage, block_count in enumerate(architecture.block_counts):
            channels = 64 << stage
            for block in range(block_count):
                stride = 2 if stage and not block else 1
                if architecture.has_bottlenecks:
                    branch = [(channels, 1, 1), (channels, 3, stride), (4 * channels, 1, 1)]
                else:
                    branch = [(channels, 3, stride), (channels, 3, 1)]
                has_projection = not block and (stride > 1 or architecture.has_bottlenecks)
                self.add_block(f"layer{stage + 1}.{block}", branch, stride if has_projection else None)
            stage_ends.append(len(self.sections) - 1)
        return stage_ends

    def add_block(self, prefix: str, branch: list[tuple[int, int, int]], projection_stride: int | None) -> int:
        """Add timm's residual block `prefix`. `branch` has the filters, size and stride of its convolutions."""
        summand = len(self.sections) - 1
        for position, geometry in enumerate(branch, 1):
            index = self.add_convolution(*geometry, "relu" if position < len(branch) else "linear")
            self.timm_modules[index] = f"{prefix}.conv{position}", f"{prefix}.bn{position}"
        if projection_stride:
            summand = self.add_layer("route", layers=summand) - 1
            index = self.add_convolution(branch[-1][0], 1, projection_stride, "linear")
            self.timm_modules[index] = f"{prefix}.downsample.0", f"{prefix}.downsample.1"
        return self.add_layer("shortcut", **{"from": summand - len(self.sections)}, activation="relu")

    def add_merge(self, other: int, channels: int) -> int:
        """Concatenate the previous layer with layer `other`, and reduce the result to `channels`."""
        self.add_layer("route", layers=(-1, other))
        return self.add_convolution(channels, 1)

    def add_neck(self, stage_ends: list[int], channels: int, head_options: dict[str, object]) -> None:
        """Add SPP, PANet and three heads. Where YOLOv4 has five convolutions after a merge, this has one or two."""
        self.add_convolution(4 * channels, 1)
        for size, source in ((5, -2), (9, -4)):
            self.add_layer("maxpool", size=size, stride=1)
            self.add_layer("route", layers=source)
        self.add_layer("maxpool", size=13, stride=1)
        self.add_layer("route", layers=(-1, -3, -5, -6))
        top_down = {2: self.add_convolution(4 * channels, 1)}
        for level in (1, 0):
            self.add_convolution(channels << level, 1)
            upsampled = self.add_layer("upsample", stride=2)
            self.add_layer("route", layers=stage_ends[level + 1])
            self.add_convolution(channels << level, 1)
            self.add_merge(upsampled, channels << level)
            top_down[level] = self.add_convolution(channels << level, 3)
        for level in range(3):
            if level:
                self.add_layer("route", layers=-4)
                self.add_convolution(channels << level, 3, 2)
                self.add_merge(top_down[level], channels << level)
            self.add_convolution(max(channels << level, 2 * channels), 3)
            self.add_layer("convolutional", filters=3 * (5 + CLASS_COUNT), size=1, stride=1, pad=1, activation="linear")
            mask = tuple(range(3 * level, 3 * level + 3))
            self.add_layer(
                "yolo", **head_options | {"mask": mask, "anchors": ANCHORS, "num": 9, "classes": CLASS_COUNT}
            )


def build_resnet_config(architecture_name: str, recipe: Config) -> tuple[Config, dict[int, tuple[str, str]]]:
    """Return the detector on `architecture_name`, with the [net] and loss settings of `recipe`.

    Also return timm's names for the convolution and the norm of each backbone layer.
    """
    architecture = ARCHITECTURES[architecture_name]
    builder = ResNetDetectorBuilder(architecture_name)
    head_options: dict[str, object] = {option.key: option.value for option in recipe.sections[-1].options}
    stage_ends = builder.add_backbone(architecture)
    builder.add_neck(stage_ends, architecture.neck_channels, head_options)
    # The stem and the first stage stay frozen: their features are generic, and their large maps are slow to train.
    stops = {stage_ends[0]: 1, stage_ends[-1]: round(FROZEN_START_FRACTION * recipe.net.max_batches)}
    config = build_config([recipe.net_section, *builder.sections])
    return override_layers(config, lambda index, _: {"stopbackward": stops.get(index)}), builder.timm_modules

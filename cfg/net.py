"""The `[net]` section: input size, optimizer, schedule, augmentation and normalization."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from .sections import Section, Settings, declare_key
from .values import (
    make_choice_parser,
    make_list_parser,
    make_range_parser,
    parse_bool,
    parse_fraction,
    parse_int,
    parse_non_negative_float,
    parse_non_negative_int,
    parse_positive_float,
    parse_positive_int,
)

MAX_SIDE = 8192
MIN_TILE_SIDE = 32
parse_side = make_range_parser(parse_int, 1, MAX_SIDE)
parse_image_count = make_range_parser(parse_int, 1, 65_536)

EMA_ENDS_BEFORE = 1000  # iterations before the run's end
PER_IMAGE_NORMS = ("gn", "ln", "in")  # They have no running statistics, so no .weights file can hold them.
NORMS = ("cmbn", "cmbn-exact", "cmbn-darknet", "cbn", "cbn-naive", "bn", "frozen", *PER_IMAGE_NORMS)


def parse_channel_count(text: str) -> int:
    if parse_int(text) not in (1, 3):
        raise ValueError("expected 1 for gray or 3 for color.")
    return parse_int(text)


def parse_tile_size(text: str) -> tuple[int, int]:
    sides = make_list_parser(make_range_parser(parse_int, MIN_TILE_SIDE, MAX_SIDE))(text)
    if len(sides) > 2:
        raise ValueError("expected a side, or a width and a height.")
    return sides[0], sides[-1]


@dataclass(frozen=True, kw_only=True)
class Net(Settings):
    # Darknet's detectors ignore the first row too. The second only tunes its memory, speed and display.
    IGNORED: ClassVar[frozenset[str]] = frozenset(
        {"angle", "aspect", "min_crop", "max_crop", "label_smooth_eps", "max_epochs"}
        | {"optimized_memory", "workspace_size_limit_mb", "use_cuda_graph", "show_receptive_field"}
        | {"loss_scale", "try_fix_nan"}  # Both are automatic here.
        | {"mosaic_bound"}  # A mosaic's boxes always stay in their own tile here.
    )
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {"time_steps": "1"}
    UNTRAINABLE: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("dynamic_minibatch", "track", "contrastive", "unsupervised", "attention"), "0"),
        **dict.fromkeys(("weights_reject_freq", "equidistant_point", "badlabels_rejection_percentage"), "0"),
        **dict.fromkeys(("num_sigmas_reject_badlabels", "augment_speed", "sequential_subdivisions"), "0"),
    }

    width: int = declare_key(parse_side)
    height: int = declare_key(parse_side)
    channels: int = declare_key(parse_channel_count, 3)
    letter_box: bool = declare_key(parse_bool, False)
    tile_size: tuple[int, int] | None = declare_key(parse_tile_size, None)  # width and height, in pixels of the image
    tile_overlap: float = declare_key(make_range_parser(parse_fraction, 0.05, 0.75), 0.2)  # a fraction of the tile
    batch: int = declare_key(parse_image_count, 1)
    subdivisions: int = declare_key(parse_image_count, 1)

    max_batches: int = declare_key(make_range_parser(parse_int, 0, 20_000_000), 0)
    learning_rate: float = declare_key(parse_positive_float, 0.001)
    momentum: float = declare_key(parse_fraction, 0.9)
    decay: float = declare_key(parse_non_negative_float, 0.0001)
    adam: bool = declare_key(parse_bool, False)
    beta1: float = declare_key(make_range_parser(parse_fraction, 0, 0.999999), 0.9, name="B1")
    beta2: float = declare_key(make_range_parser(parse_fraction, 0, 0.999999), 0.999, name="B2")
    eps: float = declare_key(parse_positive_float, 1e-6)
    muon: bool = declare_key(parse_bool, False)  # for the normalized weights
    ema_alpha: float = declare_key(parse_fraction, 0.0)
    adversarial_lr: float = declare_key(parse_non_negative_float, 0.0)

    burn_in: int = declare_key(parse_non_negative_int, 0)
    power: float = declare_key(parse_non_negative_float, 4.0)
    policy: str = declare_key(
        make_choice_parser("constant", "step", "steps", "exp", "poly", "sigmoid", "random", "sgdr"), "constant"
    )
    steps: tuple[int, ...] = declare_key(make_list_parser(parse_int), ())
    scales: tuple[float, ...] = declare_key(make_list_parser(parse_positive_float), ())
    step: int = declare_key(parse_positive_int, 1)
    scale: float = declare_key(parse_fraction, 1.0)
    gamma: float = declare_key(parse_fraction, 1.0)
    learning_rate_min: float = declare_key(parse_non_negative_float, 1e-5)
    sgdr_cycle: int | None = declare_key(parse_positive_int, None)
    sgdr_mult: int = declare_key(parse_positive_int, 2)

    flip: bool = declare_key(parse_bool, True)
    flip_vertical: bool = declare_key(parse_bool, False)
    rotate90: bool = declare_key(parse_bool, False)  # by a random number of quarter turns
    hue: float = declare_key(parse_fraction, 0.0)
    saturation: float = declare_key(parse_positive_float, 1.0)
    exposure: float = declare_key(parse_positive_float, 1.0)
    blur: int = declare_key(parse_non_negative_int, 0)
    gaussian_noise: int = declare_key(parse_non_negative_int, 0)
    mosaic: bool = declare_key(parse_bool, False)
    mixup: int = declare_key(make_range_parser(parse_int, 0, 4), 0)
    cutmix: bool = declare_key(parse_bool, False)
    grow_from: float = declare_key(parse_fraction, 1.0)  # the initial input size, as a fraction of width and height
    resize_step: int = declare_key(parse_positive_int, 32)
    max_chart_loss: float = declare_key(parse_positive_float, 20.0)

    norm: str | None = declare_key(
        make_choice_parser(*NORMS), None
    )  # for all normalized layers, overriding their own keys
    norm_window: int = declare_key(parse_positive_int, 16)  # images
    norm_burn_in: float | None = declare_key(
        parse_fraction, None
    )  # These two are fractions of the run. Each method has its defaults.
    norm_settle: float | None = declare_key(parse_fraction, None)

    @property
    def mini_batch(self) -> int:
        return self.batch // self.subdivisions

    @property
    def mixing(self) -> str | None:
        """Darknet folds three keys into one mode. For a detector, cutmix only switches mixup off."""
        if self.mosaic:
            return "mosaic"
        return None if self.cutmix else {1: "mixup", 3: "mosaic", 4: "mosaic"}.get(self.mixup)

    @property
    def ema_iterations(self) -> range:
        """The iterations that update the EMA. After the last one, the EMA replaces the weights."""
        first, last = self.max_batches // 2, self.max_batches - EMA_ENDS_BEFORE
        return range(first, last + 1) if self.ema_alpha and first < last else range(0)

    @property
    def has_running_statistics(self) -> bool:
        return self.norm not in PER_IMAGE_NORMS

    def find_training_errors(self, section: Section) -> Iterator[str]:
        if self.batch % self.subdivisions:
            below = self.batch - self.batch % self.subdivisions
            batches = " or ".join(f"batch={each}" for each in (below, below + self.subdivisions) if each)
            divisor = next(n for n in range(min(self.subdivisions, self.batch), 0, -1) if self.batch % n == 0)
            yield section.format_error(
                "subdivisions", f"does not divide batch={self.batch}. Use subdivisions={divisor}, or {batches}."
            )
        if not self.max_batches:
            yield section.format_error(
                "max_batches", "the iteration count is 0. Set max_batches, or pass --iterations."
            )
        if self.steps and "policy" not in section.options_by_key:
            yield section.format_error("steps", "does nothing without the line policy=steps. Add that, or remove this.")
        if self.policy == "steps" and not 0 < len(self.steps) == len(self.scales):
            yield section.format_error("policy", "needs steps= and scales=, with one scale for each step.")

"""Overrides of cfg keys. Each edits the sections and validates them again, so a saved cfg is the one that ran."""

from collections.abc import Callable, Mapping

from ..utils.errors import InputError
from .config import Config, Node, build_config
from .heads import Head
from .layers import Convolutional

Size = int | tuple[int, int]  # a square's side, or (width, height)
EXTENSION_KEYS = (
    "norm",
    "norm_window",
    "norm_burn_in",
    "norm_settle",
    "grow_from",
    "muon",
    "flip_vertical",
    "rotate90",
)
MIN_BN_MINI_BATCH = 4  # images in a mini-batch


def override_net(config: Config, **values: object) -> Config:
    """Return `config` with the [net] keys in `values` replaced. None removes a key."""
    return build_config([config.net_section.override_options(**values), *config.sections[1:]])


def override_layers(config: Config, get_overrides: Callable[[int, Node], Mapping[str, object]]) -> Config:
    """Return `config` with each layer's keys replaced by `get_overrides(index, node)`."""
    edited = (node.section.override_options(**get_overrides(index, node)) for index, node in enumerate(config.nodes))
    return build_config([config.net_section, *edited])


def override_heads(config: Config, **values: object) -> Config:
    """Return `config` with the keys in `values` replaced in every head."""
    return override_layers(config, lambda _, node: values if isinstance(node.layer, Head) else {})


def override_classes(config: Config, classes: int) -> Config:
    """Return `config` with `classes` in every head, and matching `filters` before it."""
    filters = {index - 1: {"filters": head.get_filter_count(classes)} for index, head in config.heads.items()}
    return override_layers(override_heads(config, classes=classes), lambda index, _: filters.get(index, {}))


def override_size(config: Config, size: Size | None) -> Config:
    """Return `config` with the input size `size`, or unchanged if `size` is None."""
    if size is None:
        return config
    width, height = (size, size) if isinstance(size, int) else size
    return override_net(config, width=width, height=height)


def override_input(
    config: Config, size: Size | None, tile_size: Size | None, tile_overlap: float | None = None
) -> Config:
    """Apply those of the input `size`, `tile_size` and `tile_overlap` that are not None. A `tile_size` of 0 is off.

    If `config` has tiles already and `size` is None, the input follows `tile_size`, so that objects keep their scale.
    """
    net = config.net
    if tile_size is not None:
        config = override_net(config, tile_size=None if tile_size in (0, (0, 0)) else tile_size)
    if tile_overlap is not None:
        if not config.net.tile_size:
            raise InputError(f"--tile-overlap {tile_overlap}: this model does not use tiles. Pass --tile-size too.")
        config = override_net(config, tile_overlap=tile_overlap)
    if size is None and net.tile_size and (tile := config.net.tile_size):
        size = round_size(config, net.width * tile[0] / net.tile_size[0], net.height * tile[1] / net.tile_size[1])
    return override_size(config, size)


def override_training_input(config: Config, size: Size | None, tile_size: Size | None) -> Config:
    """Like `override_input`, but when `tile_size` turns tiles on, the default `size` is that of the tile."""
    tiled = override_input(config, size, tile_size)
    if size is None and not config.net.tile_size and tiled.net.tile_size:
        return override_size(tiled, round_size(config, *tiled.net.tile_size))
    return tiled


def round_size(config: Config, width: float, height: float) -> tuple[int, int]:
    """Round `width` and `height` to multiples of the stride of `config`."""
    stride = config.stride
    return max(round(width / stride), 1) * stride, max(round(height / stride), 1) * stride


def override_batch(config: Config, batch: int | None, subdivisions: int | None) -> Config:
    """Set `batch` and `subdivisions`. Given `batch` alone, the mini-batch, and so the memory use, does not grow."""
    net = config.net
    if batch and batch > 0 and subdivisions is None:
        subdivisions = batch // next(n for n in range(max(net.mini_batch, 1), 0, -1) if batch % n == 0)
    given = {"batch": batch, "subdivisions": subdivisions}
    return override_net(config, **{name: value for name, value in given.items() if value is not None})


def resolve_norm(config: Config, norm: str | None) -> Config:
    """Set the method `norm`. If neither `norm` nor the cfg names one, replace BN by CmBN at small mini-batches."""
    is_bn_unstable = not config.net.norm and "bn" in config.norms.values() and config.net.mini_batch < MIN_BN_MINI_BATCH
    return override_net(config, norm=norm or "cmbn") if norm or is_bn_unstable else config


def rescale_schedule(config: Config, iterations: int) -> Config:
    """Return `config` with its learning-rate schedule rescaled to `iterations` updates."""
    net = config.net
    ratio = iterations / (net.max_batches or iterations)
    rescaled = {
        "burn_in": round(net.burn_in * ratio),
        "steps": [round(step * ratio) for step in net.steps],
        "step": max(1, round(net.step * ratio)),
        "sgdr_cycle": max(1, round((net.sgdr_cycle or 1) * ratio)),
        "gamma": min(net.gamma / ratio, 1) if net.policy == "sigmoid" else net.gamma ** (1 / ratio),
    }
    overrides = {name: value for name, value in rescaled.items() if name in config.net_section.options_by_key}

    def rescale_stopbackward(_: int, node: Node) -> Mapping[str, object]:
        return {"stopbackward": max(round(until * ratio), 2)} if (until := node.layer.stopbackward) > 1 else {}

    return override_net(override_layers(config, rescale_stopbackward), max_batches=iterations, **overrides)


def to_darknet_config(config: Config, *, keep_cmbn: bool = False) -> Config:
    """Write `batch_normalize=1` for every normalized layer, because other readers of the format misread `2`.

    With `keep_cmbn`, the extension keys remain and CmBN layers get `cbn=1`, which Darknet reads and OpenCV ignores.
    """

    def get_overrides(_: int, node: Node) -> Mapping[str, object]:
        if not (isinstance(node.layer, Convolutional) and node.layer.norm):
            return {}
        return {"batch_normalize": 1, "cbn": 1 if keep_cmbn and node.layer.norm == "cmbn" else None}

    marked = override_layers(config, get_overrides)
    return marked if keep_cmbn else override_net(marked, **dict.fromkeys(EXTENSION_KEYS))

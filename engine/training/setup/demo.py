"""Training without data: generated shapes, with a size and length chosen for the device."""

import math
from pathlib import Path

import numpy as np
import torch

from ....cfg import Config
from ....cfg.overrides import override_heads, override_net, override_size, rescale_schedule
from ....data import synthetic
from ....utils.logging import log_message

IMAGE_COUNTS = {"train": 3000, "val": 200, "test": 200}
MIN_IMAGE_SIDE = 256  # pixels, so that drawn detections are legible
MAX_ANCHOR_SIZE = 1.5  # relative to the input size
LARGE_PARAMETER_COUNT = 20_000_000

# These override the cfg's keys. The schedule is in percent of the run.
OPTIMIZER = {"batch": 8, "subdivisions": 2, "adam": 1, "muon": None, "learning_rate": 0.001, "B2": 0.99, "decay": 0}
SCHEDULE = {"max_batches": 100, "burn_in": 8, "power": 1, "policy": "steps", "steps": (80, 90), "scales": (0.1, 0.1)}
HEADS = {"iou_thresh": 0.213, "iou_loss": "ciou", "iou_normalizer": 0.2, "jitter": 0.1, "resize": None, "random": None}


def get_demo_scale(config: Config, device: torch.device, precision: torch.dtype) -> tuple[int, int]:
    """Return the input side and iteration count of a few minutes' run. No timing is used, so runs are reproducible."""
    is_large = sum(node.parameters for node in config.nodes) > LARGE_PARAMETER_COUNT
    if device.type == "cuda":
        return 160, 1000
    if precision == torch.bfloat16:
        return (64, 500) if is_large else (96, 800)
    return (64, 300) if is_large else (96, 600)


def configure_demo(config: Config, device: torch.device, precision: torch.dtype, keep_size: bool) -> Config:
    """Return `config` with settings that learn the shapes quickly on `device`, and at its own size if `keep_size`."""
    side, iterations = get_demo_scale(config, device, precision)
    if not keep_size:
        config = override_size(config, math.ceil(side / config.stride) * config.stride)
    config = rescale_schedule(config, 100)  # so that `stopbackward` is in percent too
    # The coarsest head gets anchors too large for most shapes: its grid is too coarse to localize them.
    sizes = np.geomspace(synthetic.MIN_SHAPE_SIZE, MAX_ANCHOR_SIZE, config.last_head.num)
    anchors = np.ceil(np.outer(sizes, (config.net.width, config.net.height))).astype(int).ravel().tolist()
    config = override_heads(
        override_net(config, mosaic=0, grow_from=None, **OPTIMIZER, **SCHEDULE), anchors=anchors, **HEADS
    )
    return rescale_schedule(config, iterations)


def generate_demo_dataset(run_directory: Path, config: Config, seed: int) -> Path:
    """Write the data set for `config` and `seed` into `run_directory`, and return its YAML file's relative path."""
    log_message(
        "No --data was given, so this trains on generated images of circles, squares and triangles.\n"
        f"The size, batch, schedule and anchors are chosen for them and this device: see {run_directory / 'model.cfg'}."
    )
    side = max(config.net.width, config.net.height, MIN_IMAGE_SIDE)
    return synthetic.generate_dataset(run_directory / "shapes", side, IMAGE_COUNTS, seed).relative_to(run_directory)

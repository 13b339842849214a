"""The keys of a layer's state in checkpoint format 1, and in the state dicts of models that its release converted."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from .accumulators import SAMPLE_INTERVAL

FORMAT_1_PREFIX = "memory."
FORMAT_1_KEYS = {
    r"trained": "has_pretrained_statistics",
    r"updates": "update_count",
    r"history\.batch\.(\w+)": r"current_moments.\1",
    r"history\.batch_images": "current_image_count",
    r"history\.batch_values": "current_element_count",
    r"history\.record\.(\w+)": r"previous_moments.\1",
    r"history\.record_images": "previous_image_count",
    r"history\.mini_batches": "pass_count",
    r"history\.trend\.sums": "gradient_ema.mean",
    r"history\.trend\.size": "gradient_ema.norm",
    r"history\.owed": "deferred_gradient",
    r"history\.slope\.rows": "covariance",
    r"history\.slope\.scale": "covariance_scale",
    r"history\.slope\.along": "weight_projection",
    r"history\.entries\.(\d+)\.seen\.(\w+)": r"slots.\1.observed_moments.\2",
    r"history\.entries\.(\d+)\.carried\.(\w+)": r"slots.\1.compensated_moments.\2",
    r"history\.entries\.(\d+)\.covariance": r"slots.\1.covariance",
}


def migrate_layer_state(old: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the state `old`, whose keys lack `FORMAT_1_PREFIX`, under today's keys. An unknown key is a KeyError."""
    state = {}
    for key, value in old.items():
        matches = (match.expand(new) for pattern, new in FORMAT_1_KEYS.items() if (match := re.fullmatch(pattern, key)))
        if not (name := next(matches, None)):
            raise KeyError(key)
        state[name] = value
    if "previous_image_count" in state:  # Format 1 counted modulo the interval, and 0 now means a first pass.
        state["pass_count"] = state["pass_count"] + SAMPLE_INTERVAL
    if observed := [key for key in state if re.fullmatch(r".*observed_moments\.(mean|variance)", key)]:
        state["pass_count"] = torch.tensor(len(observed) // 2)
        state = {key.replace("observed", "compensated"): state[key] for key in observed} | state
    return state

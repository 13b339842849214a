"""Reading checkpoint format 1 as format 2."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..norm.migration import FORMAT_1_PREFIX, migrate_layer_state

TRAINER_KEYS = {
    "optimizer": "optimizer",
    "loss_scale": "loss_scale",
    "good_updates": "successful_step_count",
    "average": "ema_parameters",
    "processes": "rank_states",
}
TRAIN_STATE_KEYS = {
    **{key: key for key in ("data", "seed", "recompute", "iteration", "losses")},
    "seconds": "elapsed_seconds",
    "best": "best_map50",
    "rows": "metric_history",
}
DARKNET_LOG_KEYS = {"losses": "losses", "maps": "map_history", "written": "saved_suffixes"}


def migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint `content` in format 2. An unknown key is a KeyError, so that nothing is dropped."""
    network, training = content["network"], content["training"]
    if training:
        trainer = rename_keys(training["trainer"], TRAINER_KEYS)
        # The main process kept its norm state in the network's.
        trainer["rank_states"] = [
            {"rng_state": state["random"], "norm_state": migrate_norm_state(state["memory"] if rank else network)}
            for rank, state in enumerate(trainer["rank_states"])
        ]
        log = {"log": rename_keys(training["log"], DARKNET_LOG_KEYS)} if "log" in training else {}
        training = {"train_state": rename_keys(training["progress"], TRAIN_STATE_KEYS), "trainer": trainer, **log}
    network = {key: value for key, value in network.items() if f".{FORMAT_1_PREFIX}" not in key}
    return content | {"format": 2, "network": network, "images_seen": content["seen"], "training": training}


def rename_keys(content: Mapping[str, Any], new_keys: Mapping[str, str]) -> dict[str, Any]:
    return {new_keys[key]: value for key, value in content.items()}


def migrate_norm_state(state_dict: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Return the norm state in a network's `state_dict`, by layer index."""
    layers: dict[str, dict[str, Tensor]] = {}
    for key, value in state_dict.items():
        module, _, name = key.partition(f".norm.{FORMAT_1_PREFIX}")
        if name and name != "updates":  # Only `convert` counts updates.
            layers.setdefault(module.removeprefix("layers."), {})[name] = value
    return {index: migrate_layer_state(state) for index, state in layers.items()}

"""`detector train`: Darknet's log, backups and chart, around the standard training loop."""

import os
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ...cfg import Config, load_config
from ...cfg.anchors import drop_unused_anchors
from ...cfg.overrides import resolve_norm
from ...data.dataset import DatasetSplits
from ...data.formats.darknet import read_options
from ...data.loader import TrainingDataset, raise_worker_error
from ...data.reader import read_dataset
from ...engine.evaluation.evaluator import match_samples
from ...engine.inference.detector import Detector
from ...engine.training.loop import TrainState
from ...engine.training.setup.locking import lock_directory
from ...engine.training.setup.runtime import open_runtime, prepare_splits, set_seed
from ...models.io.checkpoint import Checkpoint, is_checkpoint, read_checkpoint, read_model
from ...models.io.darknet_weights import iter_weight_tensors
from ...models.io.download import is_timm_name, resolve_weights_path
from ...models.io.pretrained import initialize_network, read_pretrained
from ...models.io.weights_file import WeightsFile
from ...models.network import Network
from ...utils.drawing import draw_detections, labels_to_detections, to_bgr_image
from ...utils.errors import InputError
from ...utils.images import write_image
from ...utils.logging import log_message
from .callback import DarknetTraining, Log


def run_subcommand(args: Namespace) -> int:
    """Train `args.cfg` on `args.data`, starting or resuming from `args.weights`."""
    options = read_options(args.data)
    config = drop_unused_anchors(load_config(args.cfg))
    resolve_norm(config, None).check_trainable()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("`cmbn detector train` runs in one process. Under torchrun, use `cmbn train`.")
    if not config.net.has_running_statistics:
        raise InputError(config.net_section.format_error("norm", "a .weights file holds BN only. Use `cmbn train`."))
    dataset = read_dataset(args.data, "train", *["val"] * args.map)
    if len(dataset.names) != config.classes:
        raise InputError(f"{args.data}: has {len(dataset.names)} classes, but {args.cfg} has {config.classes}.")
    args.weights = args.weights and resolve_weights_path(args.weights)
    with open_runtime(args.device, args.precision, not args.no_cuda_graphs) as runtime:
        pretrained = read_pretrained(args.weights, config, config.classes) if args.weights else None
        earlier_hashes = pretrained.model.training_image_hashes if pretrained else ()
        dataset, hashes = prepare_splits(dataset, args.data, earlier_hashes)
        set_seed(args.seed)
        network = initialize_network(config, pretrained, dataset.names)
        state, log, trainer_state = restore_state(args, network, options.backup)
        state.training_image_hashes = hashes
        trainer = runtime.create_trainer(network, state.seed, state=trainer_state)
        del pretrained, trainer_state  # Free their copies of the weights and the optimizer's state.
        options.backup.mkdir(parents=True, exist_ok=True)
        prefix = Path(args.cfg).name.partition(".")[0]
        with lock_directory(options.backup, f"{prefix}.lock"):
            if args.map and state.best_map50 >= 0:
                best_path = options.backup / f"{prefix}_best.weights"
                is_own = "best.weights" in log.saved_suffixes and best_path.is_file()
                state.best_map50 = rescore_weights(best_path, dataset, args, runtime.device) if is_own else -1
            if args.show_imgs:
                save_first_batch(TrainingDataset(dataset.splits["train"], config, state.seed), dataset.names)
            runtime.run_training(DarknetTraining(options.backup, dataset, trainer, state, args, options, log))
    return 0


def rescore_weights(path: Path, dataset: DatasetSplits, args: Namespace, device: torch.device) -> float:
    """Return Darknet's mAP of the weights at `path` on `dataset`, which may have changed since they were saved."""
    detector = Detector(read_model(path, args.cfg, check_names=False), device, torch.float32)
    class_matches = match_samples(detector, dataset.splits["val"], args.iou_thresh)
    return fmean(matches.compute_ap(args.points) for matches in class_matches)


def restore_state(
    args: Namespace, network: Network, backup_directory: Path
) -> tuple[TrainState, Log, dict[str, Any] | None]:
    """Return the loop's state, the log and the trainer's state for `args.weights`, and restore that of `network`."""
    config = network.config
    iteration = get_start_iteration(args, config)
    if not (iteration and (last := find_matching_checkpoint(args.weights, network))):
        return TrainState(str(args.data), args.seed, iteration=iteration), Log(), None
    assert last.training
    network.load_state_dict(last.model.network.state_dict())
    log = Log(**last.training["log"])
    if (
        args.weights.parent.resolve() != backup_directory.resolve()
        or last.model.network.config.text() != resolve_norm(config, None).text()
    ):
        log.saved_suffixes.clear()  # The existing backups belong to another run, and must not be overwritten.
    return TrainState(**last.training["train_state"]), log, last.training["trainer"]


def get_start_iteration(args: Namespace, config: Config) -> int:
    """Return the iteration to resume from. As in Darknet, it follows from `seen` in the header of `args.weights`."""
    if not args.weights or args.clear or is_timm_name(args.weights) or is_checkpoint(args.weights):
        return 0
    file = WeightsFile(args.weights)
    iteration = file.header.seen // config.net.batch
    if iteration and (iteration >= config.net.max_batches or file.size != file.get_layer_offsets(config)[-1]):
        log_message(f"{args.weights}: is from a finished run, or from another network, so this starts at iteration 0.")
        return 0
    return iteration


def find_matching_checkpoint(weights: Path, network: Network) -> Checkpoint | None:
    """Return the checkpoint beside `weights`, if its tensors, norm methods and optimizer are those of `network`."""
    if not (path := weights.with_suffix(".pt")).is_file():
        return None
    last = read_checkpoint(path)
    current, saved = (
        (config.net.adam, config.net.batch, config.norms, len(config.nodes))
        for config in (resolve_norm(network.config, None), last.model.network.config)
    )
    pairs = zip(iter_weight_tensors(network), iter_weight_tensors(last.model.network), strict=True)
    is_same = current == saved and all(torch.equal(a.cpu(), b) for (_, _, a), (_, _, b) in pairs)
    return last if is_same and last.training and "log" in last.training else None


def save_first_batch(dataset: TrainingDataset, names: tuple[str, ...]) -> None:
    """Save the first batch of `dataset` as `aug_*.jpg`, with its boxes labeled with `names`."""
    mini_batches = (raise_worker_error(dataset[index]) for index in range(dataset.config.net.subdivisions))
    for index, (pixels, targets) in enumerate(pair for each in mini_batches for pair in zip(*each, strict=True)):
        boxes = labels_to_detections(targets[targets[:, 3] > 0].numpy())
        write_image(Path(f"aug_{index}.jpg"), draw_detections(to_bgr_image(pixels.numpy()), boxes, names, scores=False))

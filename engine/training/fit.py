"""Starting and resuming a run. All input is validated before anything is written."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ...cfg.overrides import Size
from ...data.dataset import DatasetSplits
from ...data.reader import read_dataset
from ...models.io.checkpoint import read_checkpoint
from ...models.io.class_matching import match_classes, reindex_classes
from ...models.io.download import resolve_weights_path
from ...models.io.pretrained import initialize_network
from ...utils.errors import InputError
from ...utils.files import StrPath
from ...utils.logging import log_message
from ..evaluation.evaluator import match_samples
from ..evaluation.metrics import compute_mean_ap, find_best_conf
from ..inference.detector import Detector
from .callbacks.run_directory import Run, RunDirectoryCallback, save_best_model
from .callbacks.run_log import open_run_log
from .loop import TrainState
from .setup.demo import generate_demo_dataset
from .setup.locking import check_output_directory, create_run_directory, lock_directory
from .setup.overrides import Overrides
from .setup.runtime import Runtime, open_runtime, prepare_splits, set_seed
from .setup.settings import resolve_settings

MAX_RESCORE_DIFFERENCE = 1e-3  # The mAP50 of the same weights and data may differ this much between devices.


def fit(
    cfg: StrPath | None = None,
    data: StrPath | None = None,
    *,
    weights: StrPath | None = None,
    out: StrPath | None = None,
    iterations: int | None = None,
    epochs: float | None = None,
    batch: int | None = None,
    subdivisions: int | None = None,
    img_size: Size | None = None,
    tile_size: Size | None = None,
    norm: str | None = None,
    lr: float | None = None,
    freeze: int | str | None = None,
    set: Mapping[str, object] | None = None,
    recompute: bool = False,
    cuda_graphs: bool = True,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    workers: int | None = None,
) -> Run:
    """Train the network of `cfg` on `data`, or on generated shapes if `data` is None, and save the run in `out`.

    The arguments are the flags of `train.py`, and omitted ones come from the cfg. If `cfg` is None, the network
    is that of `weights`, or else the full YOLOv4. `set` maps cfg keys to values, such as `{"mosaic": 0}`.
    """
    arguments = dict(locals())
    overrides = Overrides(
        iterations=iterations,
        epochs=epochs,
        batch=batch,
        subdivisions=subdivisions,
        img_size=img_size,
        tile_size=tile_size,
        norm=norm,
        lr=lr,
        freeze=freeze,
    )
    weights = None if weights is None else resolve_weights_path(weights)
    out = None if out is None else Path(out)
    with open_runtime(device, precision, cuda_graphs, workers) as runtime, ExitStack() as stack:
        log = stack.enter_context(open_run_log("fit", arguments))
        run_on_main_process = runtime.distributed.run_on_main_process
        if out:
            run_on_main_process(partial(check_output_directory, out))
        settings = resolve_settings(cfg, data, weights, overrides, set or {}, runtime)
        set_seed(seed)
        network = initialize_network(settings.config, settings.pretrained, settings.names)
        settings = replace(settings, pretrained=None)  # Free its copy of the weights.
        trainer = runtime.create_trainer(network, seed, recompute)

        run_directory = run_on_main_process(lambda: stack.enter_context(create_run_directory(out, settings.name)))
        log.set_directory(run_directory)
        if data is None:
            data_path = run_on_main_process(partial(generate_demo_dataset, run_directory, settings.config, seed))
        else:
            data_path = Path(data).absolute()
        dataset = settings.dataset or read_dataset(run_directory / data_path, "train", "val", decode=False)
        state = TrainState(str(data_path), seed, training_image_hashes=settings.training_image_hashes)
        loop = RunDirectoryCallback(run_directory, dataset, trainer, state)
        runtime.run_training(loop)
        return loop.get_result()


def resume(
    folder: StrPath,
    *,
    data: StrPath | None = None,
    recompute: bool = False,
    cuda_graphs: bool = True,
    device: str = "auto",
    precision: str = "auto",
    workers: int | None = None,
) -> Run:
    """Resume the run in the directory `folder` from its `last.pt`.

    `data` is the new location of a data set that has moved. The other arguments are those of `fit`.
    """
    arguments = dict(locals())
    run_directory = Path(folder).parent if Path(folder).name == "last.pt" else Path(folder)
    last_path = run_directory / "last.pt"
    not_resumable = f"{run_directory}: holds no last.pt to resume from. Pass a run directory, such as runs/yolov4-cmbn."
    if not last_path.is_file():
        raise InputError(not_resumable)
    with open_runtime(device, precision, cuda_graphs, workers) as runtime, ExitStack() as stack:
        runtime.distributed.run_on_main_process(lambda: stack.enter_context(lock_directory(run_directory)))
        stack.enter_context(open_run_log("resume", arguments)).set_directory(run_directory)
        last = read_checkpoint(last_path)
        if not last.training:
            raise InputError(not_resumable)
        state = TrainState(**last.training["train_state"])
        state.data = state.data if data is None else str(Path(data).absolute())
        data_path = run_directory / state.data
        if not data_path.exists():
            raise InputError(f"{data_path}: the data set does not exist. If it has moved, pass its path with --data.")
        if not (dataset := reorder_classes(read_dataset(data_path, "train", "val"), last.model.names)):
            raise InputError(f"{data_path}: its classes have changed. Start a new run, with --weights {last_path}.")
        dataset, hashes = prepare_splits(dataset, data_path, state.training_image_hashes)
        if 0 < len(state.training_image_hashes) < len(hashes):
            log_message(f"{data_path}: has {len(hashes) - len(state.training_image_hashes):,} new training images.")
        state.training_image_hashes = hashes
        if (best_path := run_directory / "best.pt").is_file():
            state.best_map50 = rescore_checkpoint(best_path, dataset, runtime)
        recompute |= state.recompute
        trainer = runtime.create_trainer(last.model.network, state.seed, recompute, last.training["trainer"])
        del last  # On a GPU, it would keep a second copy of the optimizer's state alive.
        loop = RunDirectoryCallback(run_directory, dataset, trainer, state)
        runtime.run_training(loop)
        return loop.get_result()


def reorder_classes(dataset: DatasetSplits, names: tuple[str, ...]) -> DatasetSplits | None:
    """Return `dataset` with its classes in the order of `names`, or None if it has other classes."""
    if dataset.names == names:
        return dataset
    class_map = match_classes(names, dataset.names, pair_leftover=False)
    if not len(class_map) == len(names) == len(dataset.names):
        return None
    new_indices = np.array(list(class_map.values()))
    splits = {
        split: [
            replace(
                sample,
                labels=reindex_classes(sample.labels, 0, new_indices),
                ignored=reindex_classes(sample.ignored, 0, new_indices),
            )
            for sample in samples
        ]
        for split, samples in dataset.splits.items()
    }
    return replace(dataset, names=names, splits=splits)


def rescore_checkpoint(path: Path, dataset: DatasetSplits, runtime: Runtime) -> float:
    """Return the mAP50 of the checkpoint at `path` on `dataset`, and store it there if the data has changed it."""
    best = read_checkpoint(path)
    detector = Detector(best.model, runtime.device, torch.float32)
    class_matches = match_samples(detector, dataset.splits["val"], group=runtime.distributed)
    map50 = compute_mean_ap(class_matches)
    if best.map50 is None or abs(map50 - best.map50) <= MAX_RESCORE_DIFFERENCE:
        return best.map50 or map50
    log_message(f"The validation data has changed: {path} now scores mAP50 {map50:.3f}, not {best.map50:.3f}.")
    model = replace(best.model, best_conf=find_best_conf(class_matches))
    runtime.distributed.run_on_main_process(partial(save_best_model, path.parent, model, map50))
    return map50

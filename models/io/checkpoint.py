"""A network with its class names, read from a checkpoint or a Darknet `.weights` file."""

import json
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...cfg import Config, load_config, parse_config
from ...cfg.class_names import make_placeholder_names, read_names
from ...utils.errors import InputError
from ...utils.files import MAX_IMAGE_LIST_MB, StrPath, open_atomic, read_text, write_json
from ...utils.logging import log_message
from ..network import Network
from .darknet_weights import load_weights, write_weights
from .download import is_timm_name, resolve_weights_path
from .migration import migrate_format_1
from .weights_file import Header, WeightsFile

FORMAT = 2
METADATA_SUFFIX = ".meta.json"


@dataclass(frozen=True)
class Model:
    network: Network
    names: tuple[str, ...]
    header: Header
    training_image_hashes: frozenset[int] = frozenset()  # Validation excludes these images. Empty if unknown.
    best_conf: float | None = None  # the score threshold with the best F1 on the validation split

    @property
    def metadata(self) -> dict[str, Any]:
        """What training recorded about the weights, in JSON's types."""
        return {"best_conf": self.best_conf, "training_image_hashes": sorted(self.training_image_hashes)}


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    map50: float | None = None  # of a best.pt
    training: dict[str, Any] | None = None  # of a last.pt: the state required to resume


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to `path` atomically."""
    model = checkpoint.model
    training = checkpoint.training
    content = {
        "format": FORMAT,
        "cfg": model.network.config.text(),
        "names": list(model.names),
        "images_seen": model.header.seen,
        "network": model.network.state_dict(),
        **model.metadata,
        "map50": checkpoint.map50,
        "training": training,
    }
    with open_atomic(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch.save wraps the OSError of a full disk.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint at `path` onto the CPU, without executing any code in the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify the checksums.
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Unpickling corrupt data can raise any exception type.
        raise InputError(f"{path}: this is not a cmbn checkpoint, or it is damaged.") from error
    if not isinstance(content, dict) or not {"format", "cfg"} <= content.keys():
        raise InputError(f"{path}: this PyTorch file is not a cmbn checkpoint.")
    if content["format"] not in (1, FORMAT):
        raise InputError(f"{path}: has format {content['format']}, and this version reads 1 and {FORMAT}. Update cmbn.")
    try:
        content = migrate_format_1(content) if content["format"] == 1 else content
        network = Network(parse_config(content["cfg"], f"{path} (its cfg)"))
        network.load_state_dict(content["network"])
        model = apply_metadata(Model(network, tuple(content["names"]), Header(seen=content["images_seen"])), content)
        return Checkpoint(model, content["map50"], content["training"])
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path}: this checkpoint is damaged: its tensors do not match its cfg.") from error


def apply_metadata(model: Model, metadata: Mapping[str, Any]) -> Model:
    """Return `model` with the values of `Model.metadata` that `metadata` has."""
    hashes = frozenset(map(int, metadata.get("training_image_hashes", ())))
    best_conf = metadata.get("best_conf")
    return replace(model, training_image_hashes=hashes, best_conf=None if best_conf is None else float(best_conf))


def write_darknet_model(model: Model, path: Path) -> None:
    """Write `model` to the `.weights` file `path`, and its metadata, if it has any, to a sidecar file."""
    if any(model.metadata.values()):
        write_json(path.with_suffix(METADATA_SUFFIX), model.metadata)
    write_weights(model.network, model.header, path)


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is a checkpoint and not a `.weights` file. Reject a missing file or an ONNX file."""
    if not path.is_file():
        hint = f" Did you mean {path / 'best.pt'}?" if (path / "best.pt").is_file() else ""
        raise InputError(f"{path}: no such file.{hint}")
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path}: only the onnxruntime and openvino backends read ONNX. Pass the source model.")
    return path.suffix == ".pt" or zipfile.is_zipfile(path)


def read_model(
    weights: StrPath, cfg: StrPath | None = None, names: StrPath | None = None, check_names: bool = True
) -> Model:
    """Read `weights`: a checkpoint, or a complete Darknet file with its `cfg` and class `names` file.

    Both default to the sidecar files of `weights`. Without `check_names`, an invalid names sidecar is ignored.
    """
    path = resolve_weights_path(weights)
    if is_timm_name(path):
        raise InputError(f"{path}: an ImageNet backbone can only initialize training, with train.py --weights.")
    if is_checkpoint(path):
        if cfg:
            log_message(f"{path}: a checkpoint contains its cfg, so {cfg} is ignored.")
        model = read_checkpoint(path).model
        return replace(model, names=resolve_class_names(names, model.network.config)) if names else model
    file = WeightsFile(path)
    if not (cfg := cfg or find_sidecar_file(path, ".cfg")):
        raise InputError(f"{path}: a Darknet file does not describe its network. Pass its cfg with --cfg.")
    config = load_config(cfg)
    config.check_heads()
    if not config.net.has_running_statistics:
        raise InputError(
            config.net_section.format_error("norm", "a .weights file holds BN only. Use the run's best.pt.")
        )
    if (layer_count := file.count_layers(config)) < len(config.nodes):
        full_size = file.get_layer_offsets(config)[-1]
        raise InputError(
            f"{path}: holds only the first {layer_count} of {len(config.nodes)} layers ({file.size:,} bytes of "
            f"{full_size:,}). A backbone can only initialize training, with train.py --weights."
        )
    network = Network(config)
    load_weights(file, network)
    model = build_darknet_model(file, network)
    names = names or (find_sidecar_file(path, ".names") if check_names else None)
    return replace(model, names=resolve_class_names(names, config)) if names else model


def build_darknet_model(file: WeightsFile, network: Network) -> Model:
    """Return `network`, loaded from `file`, with the class names and metadata that its run saved beside it."""
    model = Model(network, make_placeholder_names(network.config.classes), file.header)
    # best.weights belongs to best.pt, and all backups of `cmbn detector train` to NAME_last.pt.
    checkpoint_name = re.sub(r"_(\d+|best|ema|final)$", "_last", file.path.stem) + ".pt"
    with suppress(Exception):  # The checkpoint may be absent, or another program's.
        content = torch.load(file.path.with_name(checkpoint_name), "cpu", weights_only=True, mmap=True)
        if len(content["names"]) == len(model.names):
            model = apply_metadata(replace(model, names=tuple(content["names"])), content)
    if (metadata_path := file.path.with_suffix(METADATA_SUFFIX)).is_file():
        try:
            model = apply_metadata(model, json.loads(read_text(metadata_path, MAX_IMAGE_LIST_MB)))
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{metadata_path}: this metadata is damaged. Export the model again.") from error
    if names_path := find_sidecar_file(file.path, ".names"):
        with suppress(InputError):
            model = replace(model, names=resolve_class_names(names_path, network.config))
    return model


def find_sidecar_file(weights: Path, suffix: str) -> Path | None:
    """Return the file with `suffix` that an export or a run directory stores beside `weights`, if it exists."""
    candidates = (weights.with_suffix(suffix), weights.with_name(f"model{suffix}"))
    return next((path for path in candidates if path.is_file()), None)


def resolve_class_names(path: StrPath | None, config: Config) -> tuple[str, ...]:
    """Return the names in the file `path`, or placeholders if it is None, for the classes of `config`."""
    if path is None:
        return make_placeholder_names(config.classes)
    names = read_names(Path(path))
    if len(names) != config.classes:
        raise InputError(f"{path}: has {len(names)} names, but the cfg has classes={config.classes}.")
    return names

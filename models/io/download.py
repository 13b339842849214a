"""Weights by name: Darknet's releases, cached in PyTorch's hub directory, and files of the Hugging Face Hub."""

from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from filelock import FileLock

from ...cfg import Config, load_config
from ...cfg.class_names import write_names
from ...cfg.overrides import override_size, to_darknet_config
from ...utils.errors import InputError
from ...utils.files import StrPath, write_text
from ...utils.logging import log_message
from .weights_file import WeightsFile

RELEASES_URL = "https://github.com/AlexeyAB/darknet/releases/download"
COCO_NAMES = (
    "person,bicycle,car,motorbike,aeroplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,sofa,"
    "pottedplant,bed,diningtable,toilet,tvmonitor,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)


class Release(NamedTuple):
    tag: str
    cfg: str  # the built-in cfg with the same layers and box decoding
    side: int  # the input size of Darknet's cfg
    layer_count: int | None = None  # None if the file has all layers


RELEASES = {
    "yolov4.weights": Release("darknet_yolo_v3_optimal", "yolov4-cmbn.cfg", 608),
    "yolov4.conv.137": Release("darknet_yolo_v3_optimal", "yolov4-cmbn.cfg", 608, 137),
    "yolov4-tiny.weights": Release("darknet_yolo_v4_pre", "yolov4-tiny-cmbn.cfg", 416),
    "yolov4-tiny.conv.29": Release("darknet_yolo_v4_pre", "yolov4-tiny-cmbn.cfg", 416, 29),
}


def resolve_weights_path(weights: StrPath) -> Path:
    """Return the path `weights`, or the cached file if it is the bare name of a release and no such file exists."""
    name = str(weights)
    if name not in RELEASES or Path(name).exists():
        return Path(weights)
    release = RELEASES[name]
    config = to_darknet_config(override_size(load_config(release.cfg), release.side))
    path = Path(torch.hub.get_dir(), "cmbn", name)
    sidecar_paths = [] if release.layer_count else [path.with_suffix(".cfg"), path.with_suffix(".names")]
    if all(each.is_file() for each in (path, *sidecar_paths)):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f"{name}.lock")):  # The processes of `torchrun` all arrive here.
        if not path.is_file():
            download_release(path, release, config)
        if sidecar_paths:
            write_text(sidecar_paths[0], config.text())
            write_names(sidecar_paths[1], COCO_NAMES.split(","))
    return path


def download_release(path: Path, release: Release, config: Config) -> None:
    """Download `release`, and move it to `path` if its size is that of its layers in `config`."""
    url = f"{RELEASES_URL}/{release.tag}/{path.name}"
    log_message(f"Downloading {url} to {path}.")
    try:
        with TemporaryDirectory(dir=path.parent) as directory:
            torch.hub.download_url_to_file(url, str(partial_path := Path(directory, path.name)))
            file = WeightsFile(partial_path)
            expected_size = file.get_layer_offsets(config)[(release.layer_count or len(config.nodes)) - 1]
            if file.size != expected_size:
                raise InputError(f"received {file.size:,} bytes, and {release.cfg} needs {expected_size:,}")
            partial_path.replace(path)
    except (OSError, HTTPException, InputError) as error:
        cause = str(error).rpartition(f"{path.name}: ")[2].rstrip(".")
        raise InputError(
            f"{path.name}: no such file, and its download failed: {cause}.\nDownload {url} and save it as {path}."
        ) from error


def is_timm_name(weights: Path) -> bool:
    """Return whether `weights` names one of timm's models on the Hub, and not a local file."""
    return weights.parent == Path("timm") and not weights.exists()


def download_hub_file(repository: str, file_name: str) -> Path:
    """Return the cached path of `file_name` in the Hub's `repository`, downloading it if necessary."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, file_name))
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{repository}: cannot download {file_name} from https://huggingface.co/{repository} "
            f"({type(error).__name__}). Check the name and the connection. To work offline, run "
            f"`hf download {repository}` on another machine, and copy its Hugging Face cache directory here."
        ) from error

"""Jobs that run the baseline packages through their public interfaces.

These need an older OpenCV, so they are installed in a separate directory. They use the same torch and NumPy as cmbn.
"""

import os
import subprocess
import sys
from itertools import chain, islice, repeat
from pathlib import Path

from .runner import Job

PACKAGES = "opencv-python-headless==4.14.0.94 pytorchyolo==1.8.0 ultralytics~=8.4.0"
DEPENDENCIES = (
    "certifi charset-normalizer idna imageio imgaug lazy-loader polars polars-runtime-32 psutil requests scikit-image"
    " scipy shapely six terminaltables torchvision ultralytics-thop urllib3"
)


def install_baselines(directory: Path) -> Path:
    """Install the baseline packages in `directory` unless they are there, and return it."""
    if not (marker := directory / "ready").exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory]
        subprocess.run([*command, *PACKAGES.split(), *DEPENDENCIES.split()], check=True)
        marker.touch()
    os.environ.update(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=str(directory))
    return directory


def make_opencv_detection_job(weights: Path, size: int, image_path: Path) -> Job:
    """Return a job that detects in the decoded `image_path`, with `weights` at `size` pixels."""
    import cv2

    model = cv2.dnn.DetectionModel(str(weights), str(weights.with_suffix(".cfg")))
    model.setInputParams(1 / 255, (size, size), swapRB=True)
    image = cv2.imread(str(image_path))
    return lambda: model.detect(image, 0.25, 0.45)


def make_pytorchyolo_training_job(
    cfg: Path, image_list: Path, size: int, mini_batch: int, step_count: int, batch: int
) -> Job:
    """Return a job that trains `cfg` for `step_count` steps with pytorchyolo's loader, model and loss.

    `image_list` names the images, `size` is in pixels, and `mini_batch` and `batch` count images.
    """
    import numpy as np
    import torch

    vars(np)["sctypes"] = {"float": [np.float32], "int": [np.int32], "uint": [np.uint8]}  # imgaug expects NumPy 1.
    from pytorchyolo.models import load_model
    from pytorchyolo.utils.augmentations import AUGMENTATION_TRANSFORMS
    from pytorchyolo.utils.datasets import ListDataset
    from pytorchyolo.utils.loss import compute_loss

    model = load_model(str(cfg)).train()
    device = next(model.parameters()).device
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)
    images = ListDataset(str(image_list), size, multiscale=False, transform=AUGMENTATION_TRANSFORMS)
    loader = torch.utils.data.DataLoader(
        images, mini_batch, True, num_workers=1, collate_fn=images.collate_fn, multiprocessing_context="fork"
    )

    stream = chain.from_iterable(repeat(loader))

    def run_steps() -> None:
        for index, (_, pixels, targets) in enumerate(islice(stream, step_count * batch // mini_batch), 1):
            compute_loss(model(pixels.to(device)), targets.to(device), model)[0].backward()
            if index * mini_batch % batch == 0:
                optimizer.step()
                optimizer.zero_grad()

    return run_steps


def make_ultralytics_loading_job(directory: Path, class_count: int, size: int) -> Job:
    """Return a job that loads the images in `directory` at `size` pixels, with the default mosaic augmentation."""
    import cv2
    import torch
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    data = {"names": dict(enumerate(map(str, range(class_count)))), "nc": class_count, "channels": 3}
    dataset = build_yolo_dataset(get_cfg(overrides={"imgsz": size}), str(directory), 16, data)
    return lambda: sum(1 for _ in map(dataset.__getitem__, range(len(dataset))))

"""The networks, batches and files that the benchmarks use."""

import shutil
from pathlib import Path

import cv2
import torch

import cmbn
from cmbn.cfg import Config, load_config
from cmbn.cfg.overrides import override_batch, override_net, override_size
from cmbn.data.loader import MiniBatch
from cmbn.data.reader import read_dataset
from cmbn.models.io.checkpoint import Checkpoint, Model, save_checkpoint
from cmbn.models.io.weights_file import Header
from cmbn.models.network import Network
from cmbn.utils.devices import init_training_device, select_precision

BATCH = 16
TINY = "yolov4-tiny-cmbn"
FULL = "yolov4-cmbn"
FASTEST = "darknet/trained/yolo-fastest-1.1"


def make_config(cfg: str | Path, size: int, mini_batch: int = 1) -> Config:
    """Load `cfg` at `size` pixels and `mini_batch`. Progressive resizing is off, as it is in the baselines."""
    return override_batch(
        override_size(override_net(load_config(cfg), grow_from=None), size), BATCH, BATCH // mini_batch
    )


def build_initialized_network(config: Config) -> Network:
    """Build the network of `config` with seeded random weights."""
    torch.manual_seed(0)
    network = Network(config)
    network.initialize_weights()
    return network


def init_device_and_precision(device: str, precision: str) -> tuple[torch.device, torch.dtype]:
    """Resolve the names `device` and `precision` as training does."""
    torch_device = init_training_device(device)
    return torch_device, select_precision(precision, torch_device)


def make_random_batch(config: Config) -> list[MiniBatch]:
    """Return one batch for `config` of random pixels, with 8 boxes per image."""
    net = config.net
    images = torch.randint(256, (net.batch, net.height, net.width, 3), dtype=torch.uint8)
    targets = torch.rand(net.batch, 8, 5) * torch.tensor([0, 1, 1, 0.4, 0.4])
    return list(map(MiniBatch, images.split(net.mini_batch), targets.split(net.mini_batch)))


def write_untrained_weights(cfg: str | Path, size: int) -> Path:
    """Write a checkpoint and Darknet files of `cfg` at `size`. They detect nothing, so NMS takes almost no time."""
    config = make_config(cfg, size)
    path = Path(f"{Path(cfg).stem}-{size}.pt").absolute()
    names = tuple(map(str, range(config.classes)))
    save_checkpoint(path, Checkpoint(Model(build_initialized_network(config), names, Header())))
    return cmbn.export_darknet(path, path.with_suffix(".weights"))[0]


def list_test_images(shared: Path) -> list[Path]:
    """Return the paths of the 50 COCO images in `shared`."""
    return sorted((shared / "datasets/coco50/val2017").iterdir())


def write_test_video(shared: Path, frame_count: int) -> Path:
    """Write a 640x480 video of `frame_count` frames that pans over the test images in `shared`."""
    images = [cv2.resize(cv2.imread(str(file)), (700, 480)) for file in list_test_images(shared)]
    path = Path(f"video-{frame_count}.mp4").absolute()
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, (640, 480))
    for scene, shift in (divmod(index, 10) for index in range(frame_count)):
        video.write(images[scene % len(images)][:, 6 * shift :][:, :640].copy())
    video.release()
    return path


def write_yolo_split(data: Path, split: str = "train") -> Path:
    """Copy `split` of `data` to images/, labels/ and train.txt, the layout that all baselines read."""
    directory = Path(data.name, split).absolute()
    (directory / "labels").mkdir(parents=True)
    (directory / "images").mkdir()
    for index, sample in enumerate(read_dataset(data, split, decode=False).splits[split]):
        shutil.copyfile(sample.image, directory / f"images/{index}.jpg")
        rows = (f"{int(class_id)} {x} {y} {w} {h}\n" for class_id, x, y, w, h in sample.labels.tolist())
        (directory / f"labels/{index}.txt").write_text("".join(rows))
    (directory / "train.txt").write_text("\n".join(map(str, sorted((directory / "images").iterdir()))))
    return directory

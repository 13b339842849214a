"""Compare training and detection with tiles, on 8x8 montages of BCCD, with the same on its single images.

    python -m benchmarks.tiles DIRECTORY [--size 192x160] [--iterations 250] [--sahi]

Each image is resized to --size, which is also the input and the tile size. Runs that DIRECTORY holds are reused.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
import yaml

import cmbn
from cmbn.data.dataset import Sample
from cmbn.data.reader import read_dataset
from cmbn.engine.evaluation.metrics import compute_mean_ap, match_detections
from cmbn.utils import cli
from cmbn.utils.boxes import Floats
from cmbn.utils.images import Image, read_image, write_image

SPLITS = ("train", "val", "test")
MONTAGE_SIDE = 8  # images


def write_montage(path: Path, samples: Sequence[Sample], side: int, size: tuple[int, int]) -> None:
    """Write `samples`, each resized to `size`, to `path` as a grid of `side` by `side`, with its label file."""
    images = [cv2.resize(read_image(sample.image), size, interpolation=cv2.INTER_AREA) for sample in samples]
    write_image(path, np.vstack([np.hstack(row) for row in batched(images, side)]))
    labels = [
        (sample.labels + np.array([0, index % side, index // side, 0, 0])) / (1, side, side, side, side)
        for index, sample in enumerate(samples)
    ]
    np.savetxt(path.with_suffix(".txt"), np.concatenate(labels), "%d %.7f %.7f %.7f %.7f")


def write_dataset(bccd: Path, directory: Path, side: int, size: tuple[int, int]) -> Path:
    """Write the images of `bccd` that fill whole montages to `directory`, as grids of `side` by `side`."""
    if not (path := directory / "data.yaml").exists():
        dataset = read_dataset(bccd, *SPLITS, decode=False)
        for split, samples in dataset.splits.items():
            used = samples[: len(samples) - len(samples) % MONTAGE_SIDE**2]
            for index, group in enumerate(batched(used, side**2)):
                write_montage(directory / split / f"{index}.png", group, side, size)
        path.write_text(yaml.safe_dump({**{split: split for split in SPLITS}, "names": list(dataset.names)}))
    return path


def make_sahi_function(
    detector: cmbn.Detector, conf: float, size: tuple[int, int], **options: object
) -> Callable[[Image], Floats]:
    """Return a function from a BGR image to rows, by SAHI with `options` around `detector`, in slices of `size`."""
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class WrappedModel(DetectionModel):
        def load_model(self) -> None:
            self.model = detector

        def perform_inference(self, image: Image) -> None:
            self._original_predictions = detector(image[..., ::-1], conf)

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: list, full_shape_list: list
        ) -> None:
            location = {"shift_amount": shift_amount_list[0], "full_shape": full_shape_list and full_shape_list[0]}
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction([max(x, 0) for x in row.xyxy], row.class_id, row.name, score=row.score, **location)
                    for row in self._original_predictions
                ]
            ]

    model = WrappedModel(confidence_threshold=conf, device="cpu")

    def predict_rows(image: Image) -> Floats:
        result = get_sliced_prediction(image[..., ::-1].copy(), model, size[1], size[0], verbose=0, **options)
        rows = np.float32([[*p.bbox.to_xyxy(), p.score.value, p.category.id] for p in result.object_prediction_list])
        rows = rows[np.argsort(-rows[:, 4])]
        rows[:, :4] /= image.shape[1::-1] * 2
        return rows

    return predict_rows


def compare_with_sahi(weights: Path, data: Path, size: tuple[int, int], round_count: int = 3) -> None:
    """Print the time and mAP50 of each implementation on the first test montage of `data`, with tiles of `size`."""
    dataset = read_dataset(data, "test")
    sample = dataset.splits["test"][0]
    image = read_image(sample.image)
    tiled, whole = (cmbn.load(weights, tile_size=tile_size, device="cpu") for tile_size in (size, 0))
    for conf in (0.25, 0.005):
        functions = {
            "cmbn": lambda image, conf=conf: tiled.predict_batch([image], conf, 0.45)[0],
            "SAHI": make_sahi_function(whole, conf, size),
            "SAHI, NMS": make_sahi_function(whole, conf, size, postprocess_type="NMS", postprocess_match_metric="IOU"),
        }
        seconds, scores = {name: [] for name in functions}, {}
        for name, function in [*functions.items()] * round_count:
            start = time.perf_counter()
            rows = function(image)
            seconds[name].append(time.perf_counter() - start)
            scores[name] = compute_mean_ap(match_detections([(rows, sample)], len(dataset.names)))
        for name in functions:
            print(f"conf {conf}, {name}: {min(seconds[name]):.2f} s, mAP50 {scores[name]:.3f}", flush=True)


def run_comparison(args: argparse.Namespace) -> int:
    """Train on single images and on montages, and print the test mAP50 of both models on both."""
    sides = {"single": 1, "montage": MONTAGE_SIDE}
    data = {name: write_dataset(args.bccd, args.directory / name, side, args.size) for name, side in sides.items()}
    tile_sizes = {"single": 0, "montage": args.size}
    for name in sides:
        if not (run_directory := args.directory / f"{name}-run").exists():
            options = {"img_size": args.size, "tile_size": tile_sizes[name], "iterations": args.iterations}
            cmbn.fit("yolov4-tiny-cmbn.cfg", data[name], out=run_directory, subdivisions=2, **options)
        for test_name, tile_size in (*tile_sizes.items(), ("montage", 0)):
            detector = cmbn.load(run_directory / "last.pt", tile_size=tile_size, precision="fp32")
            map50 = cmbn.evaluate(detector, data[test_name], "test").map50
            print(f"Trained on {name}, tested on {test_name} with tile size {tile_size}: mAP50 {map50:.3f}", flush=True)
    if args.sahi:
        compare_with_sahi(args.directory / "montage-run/last.pt", data["montage"], args.size)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--bccd", type=Path, default=Path("../shared/datasets/bccd"))
    parser.add_argument("--size", type=cli.parse_size, default=(192, 160))
    parser.add_argument("--iterations", type=cli.parse_count, default=250)
    parser.add_argument("--sahi", action="store_true", help="also compare with SAHI, which must be installed")
    raise SystemExit(cli.run_command(parser, run_comparison, None))

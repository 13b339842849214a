"""Detection in tiles."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

import cmbn
from cmbn.__main__ import main
from cmbn.data.reader import read_dataset
from cmbn.engine.inference.tiling import TileGrid
from cmbn.utils.extras import import_extra

from helpers import RECORDED

WEIGHTS = RECORDED / "format-1/best.pt"


@pytest.mark.parametrize("size", [(1000, 700), (100, 81), (30, 500), (101, 80)])
@pytest.mark.parametrize("overlap", [0.05, 0.2, 0.75])
def test_tile_grid_covers_image_with_overlap(size, overlap):
    tiles = TileGrid(size, (100, 80), overlap).tiles
    assert tiles.min(0)[:2].tolist() == [0, 0]
    assert tiles.max(0)[2:].tolist() == np.maximum(size, (100, 80)).tolist()
    for axis, side in enumerate((100, 80)):
        assert (np.diff(np.unique(tiles[:, axis])) <= side * (1 - overlap)).all()


def detect_visible_parts(grid, boxes, classes, rng):
    """Return the rows of an ideal detector for each tile: the visible part of each of `boxes`, with a random score."""
    tile_rows = []
    for tile in grid.tiles:
        parts = (boxes.clip(tile[[0, 1, 0, 1]], tile[[2, 3, 2, 3]]) - tile[[0, 1, 0, 1]]) / (grid.tile_size * 2)
        rows = np.column_stack((parts, rng.uniform(0.3, 1, len(boxes)), classes)).astype(np.float32)
        tile_rows.append(rows[(parts[:, 2:] > parts[:, :2]).all(1)])
    return tile_rows


@pytest.mark.parametrize("overlap", [0.05, 0.2, 0.6])
@pytest.mark.parametrize(("cell_side", "min_side"), [(20, 4), (70, 30), (330, 200)], ids=["small", "medium", "huge"])
def test_merge_detections_restores_each_object_once(overlap, cell_side, min_side):
    rng = np.random.default_rng(0)
    cells = np.mgrid[: 700 - cell_side : cell_side, : 680 - cell_side : cell_side].reshape(2, -1).T
    sizes = rng.uniform(min_side, cell_side, cells.shape)
    corners = cells + rng.random(cells.shape) * (cell_side - sizes)
    boxes = np.hstack((corners, corners + sizes))
    grid = TileGrid((700, 680), (100, 80), overlap)
    merged = grid.merge_detections(detect_visible_parts(grid, boxes, np.zeros(len(boxes)), rng))
    assert len(merged) == len(boxes)
    assert np.abs(merged[:, None, :4] * (700, 680, 700, 680) - boxes).max(2).min(0).max() < 0.01
    assert (np.diff(merged[:, 4]) <= 0).all()


def test_merge_detections_keeps_nested_objects_and_classes_apart():
    boxes = np.array([[50, 10, 130, 70], [84, 30, 96, 42], [50, 10, 130, 70]])
    grid = TileGrid((180, 80), (100, 80), 0.2)
    merged = grid.merge_detections(detect_visible_parts(grid, boxes, [0, 0, 1], np.random.default_rng(0)))
    actual = np.column_stack((merged[:, :4] * (180, 80, 180, 80), merged[:, 5])).round().tolist()
    assert sorted(actual) == sorted(np.column_stack((boxes, [0, 0, 1])).tolist())


def test_tiled_detector_returns_no_rows_above_all_scores():
    assert len(cmbn.load(WEIGHTS, tile_size=64)(np.zeros((150, 200, 3), np.uint8), conf=1)) == 0


def test_tiled_detector_pads_small_image():
    image = np.random.default_rng(0).integers(256, size=(60, 62, 3), dtype=np.uint8)
    padded = np.pad(image, ((0, 4), (0, 2), (0, 0)), constant_values=128)
    actual = cmbn.load(WEIGHTS, tile_size=64, precision="fp32")(image, conf=0.1)
    expected = cmbn.load(WEIGHTS, precision="fp32")(padded, conf=0.1)
    assert len(expected) > 0
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1e-3)


def test_val_with_tiles_finds_objects_in_montage(trained):
    paths = sorted(trained.example.parent.iterdir())[:25]
    Path("set").mkdir()
    cv2.imwrite("set/a.png", np.vstack([np.hstack([cv2.imread(str(p)) for p in paths[y::5]]) for y in range(5)]))
    samples = {sample.image.name: sample for sample in read_dataset(trained.data, "val").splits["val"]}
    labels = [
        (samples[p.name].labels + np.array([0, i // 5, i % 5, 0, 0])) / (1, 5, 5, 5, 5) for i, p in enumerate(paths)
    ]
    np.savetxt("set/a.txt", np.concatenate(labels), "%d %f %f %f %f")
    Path("data.yaml").write_text(json.dumps({"val": "set", "names": cmbn.load(trained.best).names}))
    scores = []
    for flags in ([], ["--tile-size", "64", "--tile-overlap", "0.3", "--batch", "5"]):
        assert main(["val", "--weights", str(trained.best), "--data", "data.yaml", "--json", "x.json", *flags]) == 0
        scores.append(json.loads(Path("x.json").read_text())["map50"])
    print(scores, trained.map50)
    assert scores[0] < 0.1 * trained.map50
    assert scores[1] > 0.8 * trained.map50


def test_checkpoint_and_exports_remember_tile_size(small_cfg, shapes_yaml):
    run = cmbn.fit(small_cfg, shapes_yaml, tile_size=32, iterations=2, workers=0)
    onnx_path = cmbn.export_onnx(run.best)
    for path in (run.best, onnx_path, cmbn.export_darknet(run.best)[0]):
        detector = cmbn.load(path)
        assert (detector.tile_size, detector.width) == ((32, 32), 32)
    metadata = {entry.key: entry.value for entry in import_extra("onnx", "onnx").load(onnx_path).metadata_props}
    assert json.loads(metadata["preprocessing"])["tile_size"] == [32, 32]
    assert [cmbn.load(path, tile_size=64).width for path in (run.best, onnx_path)] == [64, 32]

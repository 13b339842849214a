"""Detection and scoring, against Darknet's recorded outputs and OpenCV."""

import json

import cv2
import numpy as np
import pytest
import torch

import cmbn
from cmbn import detect
from cmbn.utils.boxes import to_xyxy
from cmbn.utils.nms import batched_nms

from helpers import assert_opencv_agrees, get_shared_path


def parse_darknet_json(frames):
    return {
        frame["filename"][-16:]: np.array(
            [[o["class_id"], *o["relative_coordinates"].values(), o["confidence"]] for o in frame["objects"]]
        ).reshape(-1, 6)
        for frame in frames
    }


def test_detect_matches_recorded_darknet_detections(tmp_path):
    trained = get_shared_path("darknet/trained")
    flags = {"weights": trained / "yolo-fastest-1.1.weights", "names": trained / "coco.names", "precision": "fp32"}
    flags |= {"source": get_shared_path("datasets/coco50/val2017"), "json": "result.json"}
    assert detect.main([f"--{name}={value}" for name, value in flags.items()]) == 0
    actual, expected = (
        json.loads(path.read_text())
        for path in (tmp_path / "result.json", get_shared_path("darknet/outputs/coco50-result.json"))
    )
    assert actual[0].keys() == expected[0].keys()
    assert actual[0]["objects"][0].keys() == expected[0]["objects"][0].keys()
    actual, expected = parse_darknet_json(actual), parse_darknet_json(expected)
    matched = sum((np.abs(actual[name] - row).max(1) <= 0.02).any() for name, rows in expected.items() for row in rows)
    total = sum(map(len, actual.values()))
    print(f"{matched} of Darknet's 279 matched, and {total - matched} others")
    assert matched >= 0.97 * 279
    assert total - matched <= 0.03 * 279


def test_export_darknet_matches_opencv_4(trained):
    assert_opencv_agrees(trained.best, sorted(trained.example.parent.iterdir()))


def generate_random_boxes(count):
    rng = np.random.default_rng(count)
    xywh = np.column_stack((rng.random((count, 2)), rng.uniform(0.1, 0.4, (count, 2)))).astype(np.float32)
    return xywh, rng.permutation(count).astype(np.float32) + 1, rng.integers(3, size=count)


@pytest.mark.parametrize("threshold", [0, 0.1, 0.45, 0.8, 1])
@pytest.mark.parametrize("count", [0, 1, 40, 900])
def test_batched_nms_matches_opencv(count, threshold):
    xywh, scores, classes = generate_random_boxes(count)
    corner_and_size = np.column_stack((to_xyxy(xywh)[:, :2], xywh[:, 2:])).tolist()
    expected = cv2.dnn.NMSBoxesBatched(corner_and_size, scores.tolist(), classes.tolist(), 0, threshold)
    assert batched_nms(to_xyxy(xywh), scores, classes, threshold, None).tolist() == list(expected)


def test_batched_nms_subtracts_center_distance():
    # The IoU is 0.6 and the penalty (0.25² / (1.25² + 1)) ** 0.6 = 0.108.
    pair = np.float32([[0, 0, 1, 1], [0.25, 0, 1.25, 1]]), np.float32([0.9, 0.8]), np.array([0, 0])
    assert [len(batched_nms(*pair, threshold, 0.6)) for threshold in (0.49, 0.5)] == [1, 2]
    assert len(batched_nms(*pair, 0.5, None)) == 1


@pytest.fixture
def detector(trained):
    return cmbn.load(trained.best, precision="fp32")


@pytest.fixture
def image(trained):
    return cv2.imread(str(trained.example))


def test_detector_path_and_array_give_same_boxes(trained, detector, image):
    detections = detector(trained.example)
    assert len(detections) > 0
    assert torch.equal(detections.xyxy, detector(image).xyxy)
    assert torch.equal(detections.xyxy, detector(image[..., ::-1].copy()[..., ::-1]).xyxy)


def test_detector_boxes_are_in_source_pixels(detector, image):
    detections = detector(image)
    stretched = detector(cv2.resize(image, (192, 64)))
    torch.testing.assert_close(stretched.xyxy[0], detections.xyxy[0] * torch.tensor([3, 1, 3, 1]), rtol=0, atol=4)


def test_detector_conf_1_returns_no_detections(detector, image):
    assert len(detector(image, conf=1)) == 0


def test_detector_rejects_float_image(detector, image):
    with pytest.raises(cmbn.InputError, match="uint8"):
        detector(image / 255)


def test_detector_reports_several_classes_per_box(trained):
    detections = cmbn.load(trained.best)(trained.example, conf=0.005)
    assert len(detections.xyxy.unique(dim=0)) < len(detections)


def test_torch_backend_falls_back_to_float32_on_nan(trained):
    half, full = (cmbn.load(trained.best, device="cpu", precision=each) for each in ("fp16", "fp32"))
    half.backend.network.layers[0].register_forward_hook(lambda _, __, x: x * torch.nan)
    assert torch.equal(half(trained.example).xyxy, full(trained.example).xyxy)


def test_detector_list_and_stream_match_single_call(trained, detector, image):
    ((_, streamed),) = detector.stream(trained.example, conf=0.01)
    expected = list(detector(image, conf=0.01))
    assert list(map(list, (*detector([trained.example, image], conf=0.01), streamed))) == [expected] * 3


def test_detections_iterate_as_python_values(detector, image):
    detections = detector(image)
    first = next(iter(detections))
    assert (first.name, first.xyxy) == (detector.names[first.class_id], tuple(detections.xyxy[0].tolist()))
    assert repr(detections[0]) == f"Detections({first.name} {first.score:.2f})"


def test_detections_only_filters_by_name(detector, image):
    detections = detector(image, conf=0.01)
    name = detections.names[0]
    assert detections.only(name).names == [name] * detections.names.count(name) != detections.names


def test_detections_only_suggests_nearest_name(detector, image):
    with pytest.raises(cmbn.InputError, match="Did you mean circle"):
        detector(image).only("circel")


def test_detections_draw_changes_image_unless_empty(detector, image):
    detections = detector(image)
    assert (detections.draw(image) != image).any()
    assert (detections[detections.scores > 1].only("square").draw(image) == image).all()

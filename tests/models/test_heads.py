"""The heads' decoding and initial biases."""

import pytest
import torch
from torch.testing import assert_close

from cmbn.cfg import load_config
from cmbn.cfg.heads import GaussianYolo
from cmbn.models.heads import GaussianHead

from helpers import build_initialized_network, get_shared_path


def get_decode_settings(config):
    return [(index, head.sizes, head.anchor_mask, head.scale_x_y, head.classes) for index, head in config.heads.items()]


@pytest.mark.parametrize("name", ["yolov4", "yolov4-tiny"])
def test_builtin_heads_have_darknet_decode_settings(name):
    actual = load_config(f"{name}-cmbn.cfg")
    reference = load_config(get_shared_path(f"darknet/cfg/{name}.cfg"))
    assert get_decode_settings(actual) == get_decode_settings(reference)
    assert actual.last_head.nms_kind == reference.last_head.nms_kind


def test_gaussian_class_scores_decrease_with_mean_deviation():
    head = GaussianHead(GaussianYolo(classes=3, num=2, anchors=(30, 50, 60, 30)))
    x = torch.randn(2, 2 * 12, 3, 4)
    p = x.view(2, 2, 12, 3, 4).permute(0, 3, 4, 1, 2).sigmoid()  # in Darknet's order
    assert_close(head.compute_class_scores(head(x)), p[..., 9:] * (1 - p[..., 1:8:2].mean(-1, keepdim=True)))


def test_initial_bias_gives_low_objectness():
    for logits in build_initialized_network(load_config("yolov4-tiny-cmbn.cfg"))(torch.rand(2, 3, 64, 64)):
        assert logits[..., 4].sigmoid().mean() < 0.01

"""Captions."""

import numpy as np

from cmbn.utils.drawing import draw_detections

IMAGE = np.zeros((480, 640, 3), np.uint8)


def find_caption_pixels(rows):
    captioned, plain = (draw_detections(IMAGE, np.float32(rows), ["platelet"], hide_labels=x) for x in (False, True))
    return (captioned != plain).any(2)


def test_captions_cover_under_a_tenth_of_crowded_image():
    corners = np.random.default_rng(0).random((500, 2))
    rows = np.column_stack((corners, corners + 0.05, np.linspace(1, 0.3, 500), np.zeros(500)))
    assert 0.05 < find_caption_pixels(rows).mean() < 0.1


def test_caption_is_skipped_only_where_it_would_overlap():
    first, near, far = [0.1, 0.3, 0.3, 0.5, 0.9, 0], [0.12, 0.31, 0.32, 0.51, 0.5, 0], [0.6, 0.6, 0.8, 0.8, 0.4, 0]
    expected = find_caption_pixels([first]) | find_caption_pixels([far])
    assert abs(int(find_caption_pixels([first, near, far]).sum()) - expected.sum()) < 0.02 * expected.sum()

"""Self-adversarial training."""

import torch
from torch.testing import assert_close

from cmbn.cfg.heads import Yolo
from cmbn.engine.training.adversarial import compute_adversarial_delta
from cmbn.models.heads import YoloHead


def test_adversarial_delta_changes_box_and_classes_of_confident_predictions_only():
    head = YoloHead(Yolo(classes=2, anchors=(8, 32), obj_normalizer=2))
    logits = torch.tensor([[0, 0, 0, 0, 0.8, 0.9, 0.1], [0, 0, 0, 0, 0.2, 0.9, 0.1]])
    logits[:, 4:] = logits[:, 4:].logit()
    expected = 0.5 * torch.tensor([[-0.5, -0.5, 0, 0, -1.6, -0.9, 0.9], [0, 0, 0, 0, -0.4, 0, 0]])
    assert_close(compute_adversarial_delta(head, logits.view(1, 1, 2, 1, 7), 32, 32).view(2, 7), expected)

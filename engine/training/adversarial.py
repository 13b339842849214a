"""Darknet's self-adversarial training."""

import torch
from torch import Tensor

from ...models.heads import OBJECTNESS, YoloHead
from ...models.loss.yolo import CLASS_CONFIDENCE_THRESHOLD
from ...models.network import Network


def perturb_images(network: Network, images: Tensor, precision: torch.dtype, rate: float) -> Tensor:
    """Return `images` after a gradient step of size `rate` against the detections of `network` in `precision`."""
    images = images.detach().requires_grad_()
    frozen_count = network.frozen_count
    network.frozen_count = 0  # The gradient must reach the images.
    outputs = network.eval()(images.to(precision))
    network.train().frozen_count = frozen_count
    heads = (head for head in network.heads if isinstance(head, YoloHead))
    deltas = [compute_adversarial_delta(h, z.detach(), *images.shape[2:]) for h, z in zip(heads, outputs, strict=True)]
    (gradient,) = torch.autograd.grad(outputs, images, deltas)
    return images.detach().add(gradient.nan_to_num_(0, 0, 0), alpha=rate).clamp_(0, 1)


def compute_adversarial_delta(head: YoloHead, logits: Tensor, height: int, width: int) -> Tensor:
    """Return the delta that lowers all objectness, and degrades the classes and boxes of confident predictions.

    `logits` is the output of `head` for images of `height` by `width`.
    """
    box_scale = head.decode_boxes(logits, height, width)[..., 2:].prod(-1, keepdim=True).sqrt()
    objectness, class_probabilities = head.to_probability(logits[..., OBJECTNESS:]).tensor_split([1], -1)
    class_mask = objectness * class_probabilities > CLASS_CONFIDENCE_THRESHOLD
    confident_mask = class_mask.any(-1, keepdim=True)
    box_delta = -torch.cat((head.decode_offsets(logits), logits[..., 2:4]), -1) * confident_mask
    class_delta = ((~class_mask).float() - class_probabilities) * confident_mask
    delta = torch.cat((box_delta, -head.settings.obj_normalizer * objectness, class_delta), -1)
    return (box_scale * delta).nan_to_num_(0, 0, 0)

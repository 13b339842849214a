"""timm's ImageNet ResNets, from the Hugging Face Hub, as the first layers of a detector."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F

from ...cfg import Config, load_config
from ...cfg.class_names import make_placeholder_names
from ...utils.errors import InputError
from ..layers import DENORMAL_THRESHOLD
from ..network import Network
from .checkpoint import Model
from .download import download_hub_file
from .resnet_cfg import ARCHITECTURES, build_resnet_config
from .weights_file import Header

RECIPE_CFG = "yolov4-tiny-cmbn.cfg"
# Adam's and Muon's steps do not grow with a weight, so its scale sets the layer's effective learning rate.
# New layers start about ten times smaller than this, which is the scale of timm's ResNet-18.
MIN_WEIGHT_RMS = 0.2


def build_timm_config(weights: Path) -> tuple[Config, dict[int, tuple[str, str]]]:
    """Return `build_resnet_config` for the timm model named `weights`."""
    if (architecture := weights.name.partition(".")[0]) not in ARCHITECTURES or not weights.suffix:
        names = ", ".join(f"timm/{name}.a1_in1k" for name in ARCHITECTURES)
        raise InputError(f"{weights}: no such file, and not a supported backbone. Use one of {names}.")
    return build_resnet_config(architecture, load_config(RECIPE_CFG))


@torch.no_grad()
def read_timm_backbone(weights: Path) -> tuple[Model, int]:
    """Return the detector on the timm model named `weights`, and the number of its layers that are loaded."""
    from safetensors.torch import load_file

    config, timm_modules = build_timm_config(weights)
    preprocessing = json.loads(download_hub_file(weights.as_posix(), "config.json").read_bytes())["pretrained_cfg"]
    tensors = load_file(download_hub_file(weights.as_posix(), "model.safetensors"))
    # The stem absorbs (image - mean) / std. Only its zero padding changes, from the mean color to black.
    mean, std = (torch.tensor(preprocessing[key])[:, None, None] for key in ("mean", "std"))
    tensors["conv1.weight"] = tensors["conv1.weight"] / std
    tensors["bn1.running_mean"] = tensors["bn1.running_mean"] + (tensors["conv1.weight"] * mean).sum((1, 2, 3))
    network = Network(config)
    for index, (conv_name, norm_name) in timm_modules.items():
        layer = network.convolutions[index]
        norm = network.norm_layers[index]
        for module, prefix in ((layer.conv, conv_name), (norm, norm_name)):
            for name, tensor in module.state_dict().items():
                if tensor.is_floating_point():  # Dead filters hold denormal numbers, which are slow on a CPU.
                    tensor.copy_(F.hardshrink(tensors[f"{prefix}.{name}"], DENORMAL_THRESHOLD))
        scale = (MIN_WEIGHT_RMS / layer.conv.weight.square().mean().sqrt()).clamp_min(1)
        layer.conv.weight.mul_(scale)
        norm.running_mean.mul_(scale)  # The norm cancels the scale exactly.
        norm.running_var.mul_(scale**2).add_(norm.eps * (scale**2 - 1))
    return Model(network, make_placeholder_names(config.classes), Header()), max(timm_modules) + 2

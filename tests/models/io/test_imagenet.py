"""timm's ResNets as backbones. These tests download them from the Hugging Face Hub."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cmbn
from cmbn.engine.training.setup.overrides import count_backbone_layers
from cmbn.models.io.checkpoint import Checkpoint, read_model, save_checkpoint
from cmbn.models.io.imagenet import read_timm_backbone

from helpers import assert_opencv_agrees, get_shared_path

RESNET18 = "timm/resnet18.a1_in1k"


@torch.no_grad()
def compute_stage_features(name, side, pad_with_black):
    """Return pairs of our output and timm's, for each stage."""
    import timm

    reference = timm.create_model(f"hf-hub:{name}", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4))
    mean, std = (torch.tensor(reference.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    images = padded = torch.rand(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    if pad_with_black:
        reference.conv1.padding = (0, 0)
        padded = F.pad(images, (3,) * 4)
    model, layer_count = read_timm_backbone(Path(name))
    network = model.network.eval()
    assert layer_count == count_backbone_layers(network.config)
    outputs = {-1: images}
    for index, node in enumerate(network.config.nodes[:layer_count]):
        outputs[index] = network.layers[index](*(outputs[source] for source in node.sources))
    last_by_side = {output.shape[-1]: output for output in outputs.values()}
    return [(last_by_side[expected.shape[-1]], expected) for expected in reference.eval()((padded - mean) / std)]


def test_features_equal_timm_away_from_border():
    for actual, expected in compute_stage_features(RESNET18, 512, pad_with_black=False):
        margin = actual.shape[-1] * 7 // 16  # half of the last stage's receptive field
        assert (actual - expected)[..., margin:-margin, margin:-margin].abs().max() < 1e-4


@pytest.mark.parametrize("depth", [18, 34, 50])
def test_features_equal_timm_everywhere_with_black_padding(depth):
    for actual, expected in compute_stage_features(f"timm/resnet{depth}.a1_in1k", 96, pad_with_black=True):
        assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()


def test_fine_tuned_resnet_exports_to_opencv(shapes_yaml):
    run = cmbn.fit(data=shapes_yaml, weights=RESNET18, img_size=64, iterations=1, batch=2, workers=0, precision="fp32")
    model = read_model(run.best)
    for index in model.network.config.heads:
        model.network.layers[index - 1].conv.bias.data.zero_()  # so that there are detections to compare
    save_checkpoint(Path("x.pt"), Checkpoint(model))
    assert_opencv_agrees("x.pt", sorted(get_shared_path("datasets/coco50/val2017").iterdir())[:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "timm/resnet18d.ra2_in1k"}, "Use one of timm/resnet18.a1_in1k"),
        ({"weights": RESNET18, "cfg": "yolov4-tiny-cmbn.cfg"}, "Remove --cfg"),
    ],
)
def test_fit_rejects_unsupported_combinations(options, message):
    with pytest.raises(cmbn.InputError, match=message):
        cmbn.fit(**options)


def test_load_rejects_backbone():
    with pytest.raises(cmbn.InputError, match="only initialize training"):
        cmbn.load(RESNET18)


def test_offline_message_names_the_repository(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(cmbn.InputError, match=f"hf download {RESNET18}"):
        read_timm_backbone(Path(RESNET18))

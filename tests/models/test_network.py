"""The network and its layers, against outputs recorded from Darknet."""

import copy
import json
import math
import struct

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import cmbn
from cmbn.cfg import layers
from cmbn.cfg.overrides import override_batch, override_size, resolve_norm
from cmbn.engine.training.trainer import Trainer
from cmbn.models.io.checkpoint import read_model
from cmbn.models.io.darknet_weights import iter_weight_tensors, write_weights
from cmbn.models.io.weights_file import Header
from cmbn.models.layers import Maxpool, Reorg
from cmbn.ops.activations import Mish

from helpers import (
    CPU,
    RECORDED,
    ROOT,
    SMALL_CFG,
    build_initialized_network,
    get_shared_path,
    make_random_batch,
    make_small_config,
)

RECORDINGS = json.loads((RECORDED / "layers.json").read_text())


def write_recorded_weights(path, convs):
    """Write the seeded file that produced the recordings. Its small variances expose a wrong epsilon."""
    sample_uniform = np.random.RandomState(0).uniform
    with path.open("wb") as file:
        file.write(struct.pack("<3iQ", 0, 2, 5, 0))
        for filters, channels, size, has_norm in convs:
            fan_in = channels * size**2
            gain = 0.03 if has_norm else 1.0
            ranges = [(-0.2, 0.2, 1), (0.6, 1.2, 1), (-0.2, 0.2, gain), (0.7, 1.3, gain**2)]
            for low, high, factor in ranges if has_norm else ranges[:1]:
                file.write((sample_uniform(low, high, filters) * factor).astype("<f4"))
            file.write((sample_uniform(-1, 1, filters * fan_in) * gain * (3 / fan_in) ** 0.5).astype("<f4"))


def record_layer_outputs(network, images):
    outputs = {}
    for index, layer in enumerate(network.layers):
        layer.register_forward_hook(lambda _, __, output, index=index: outputs.update({index: output.clone()}))
    with torch.no_grad():
        network.eval()(images)
    return outputs


def assert_matches_recording(cfg, recording, directory):
    write_recorded_weights(directory / "seeded.weights", recording["convs"])
    network = read_model(directory / "seeded.weights", cfg).network
    height, width = recording["height"], recording["width"]
    image = torch.from_numpy(np.random.RandomState(1).rand(1, 3, height, width).astype(np.float32))
    nodes = override_size(network.config, (width, height)).nodes
    assert len(recording["layers"]) == len(nodes) - len(network.heads)
    fused = network.fuse_conv_bn(torch.float32).to(memory_format=torch.channels_last)
    for outputs in (record_layer_outputs(network, image), record_layer_outputs(fused, image)):
        for layer in recording["layers"]:
            output = outputs[layer["layer"]][0]
            expected = torch.tensor(layer["values"])
            assert list(output.shape) == list(nodes[layer["layer"]].shape[:3]) == layer["shape"]
            sampled = output.flatten()[np.random.RandomState(2).randint(0, output.numel(), len(expected))]
            assert (sampled - expected).abs().max() <= 1e-4 * expected.abs().max(), layer["layer"]
    return network


@pytest.mark.parametrize(("name", "size"), [("yolov4", 257_717_640), ("yolov4-tiny", 24_251_276)])
def test_builtin_cfgs_match_darknet_outputs_and_weights_layout(name, size, tmp_path):
    assert_matches_recording(f"{name}-cmbn.cfg", RECORDINGS[f"{name}.cfg"], tmp_path)
    weights, cfg, _ = cmbn.export_darknet("seeded.weights", "out.weights", cfg=f"{name}-cmbn.cfg")
    assert weights.stat().st_size == size
    assert weights.read_bytes() == (tmp_path / "seeded.weights").read_bytes()
    assert "batch_normalize=2" not in cfg.read_text()


FAST_CFGS = ["enet-coco", "yolov3-tiny-prn", "yolov2", "yolov4-csp-s-mish", "yolov7-tiny"]
DARKNET_CFGS = sorted(path.stem for path in (ROOT.parent / "shared/darknet/cfg").glob("*.cfg"))
UNRECORDED_CFGS = {"yolov4-p5-frozen", "cspx-p7-mish_hp", "yolov4-sam-mish-csp-reorg-bfm"}


@pytest.mark.parametrize(
    "name",
    [
        *FAST_CFGS,
        *(pytest.param(n, marks=pytest.mark.slow) for n in DARKNET_CFGS if n not in {*FAST_CFGS, *UNRECORDED_CFGS}),
    ],
)
def test_darknet_cfgs_match_recorded_outputs_and_train(name, tmp_path):
    recording = json.loads(get_shared_path("darknet/outputs/layers.json").read_text())[f"{name}.cfg"]
    network = assert_matches_recording(get_shared_path(f"darknet/cfg/{name}.cfg"), recording, tmp_path)
    write_weights(network, Header(), path := tmp_path / "seeded.weights")
    assert path.stat().st_size == recording["weights_bytes"]
    path.unlink()

    # With two elements per channel, the first image gives gradients of 1e17, and the step is skipped.
    size = tuple(max(recording[side], 2 * network.config.stride) for side in ("width", "height"))
    config = resolve_norm(override_batch(override_size(network.config, size), 2, 2), None)
    config.check_trainable()
    trainer = Trainer(build_initialized_network(config), CPU, torch.float32)
    last = trainer.network.convolutions[max(config.heads) - 1].conv.bias
    before = last.detach().clone()
    batch = [
        each._replace(targets=each.targets * torch.tensor([0, 1, 1, 1, 1])) for each in make_random_batch(config.net)
    ]
    assert math.isfinite(trainer.train_step(config.net.max_batches // 2, batch))
    assert not torch.equal(last, before)


def test_reorg3d_moves_pixels_to_channels():
    x = torch.randn(2, 4, 6, 8)
    expected = torch.cat([x[..., dy::2, dx::2] for dy in range(2) for dx in range(2)], 1)
    assert torch.equal(Reorg(layers.Reorg3d(stride=2))(x), expected)


def test_sam_and_scale_channels_multiply_their_inputs():
    text = SMALL_CFG.replace(
        "[shortcut]\nfrom=-2", "[conv]\nfilters=1\n[scale_channels]\nfrom=-2\nscale_wh=1\n[sam]\nfrom=2"
    )
    outputs = record_layer_outputs(build_initialized_network(make_small_config(text)), torch.rand(1, 3, 64, 64))
    assert torch.equal(outputs[6], outputs[3] * outputs[4] * outputs[2])


def test_tied_weights_stay_tied_after_cast_copy_and_training():
    tied_section = (
        "[conv]\nshare_index=3\ndilation=2\nbatch_normalize=2\nfilters=32\nsize=3\npad=1\nactivation=leaky\n[shortcut]"
    )
    config = make_small_config(SMALL_CFG.replace("[shortcut]", tied_section))
    network = copy.deepcopy(build_initialized_network(config).double().float())
    trainer = Trainer(network, CPU, torch.bfloat16)
    trainer.train_step(10, make_random_batch(config.net))
    owner, sharer = network.layers[3], network.layers[4]
    assert sharer.conv.weight is owner.conv.weight
    assert sharer.norm.running_mean is owner.norm.running_mean
    (accumulator,) = trainer.runner.norm.accumulators
    assert accumulator.layout.layers[-2:] == [owner.norm, sharer.norm]  # Each accumulates its own statistics.
    assert sum(array.numel() for _, _, array in iter_weight_tensors(network)) == sum(
        n.parameters for n in make_small_config().nodes
    )


@pytest.mark.parametrize("size", range(1, 6))
@pytest.mark.parametrize("stride", range(1, 4))
@pytest.mark.parametrize("padding", [None, 0, 1])
def test_maxpool_puts_odd_padding_at_end(size, stride, padding):
    x = -torch.rand(1, 2, 7, 8)
    total = size - 1 if padding is None else padding
    padded = F.pad(x, (total // 2, total - total // 2) * 2, value=-torch.inf)
    layer = layers.Maxpool(size=size, stride=stride, padding=padding)
    assert torch.equal(Maxpool(layer)(x), F.max_pool2d(padded, size, stride))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.bfloat16, 0.03)])
def test_mish_matches_torch_forward_and_backward(dtype, tolerance):
    x = torch.cat((torch.linspace(-30, 30, 6001), torch.tensor([-1e4, -100, 100, 1e4]))).to(dtype).requires_grad_()
    actual = Mish()(x)
    reference = F.mish(x.double())
    assert_close(actual.double(), reference, rtol=tolerance, atol=1e-30)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, reference)), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("activation", "is_zero"), [("leaky", True), ("relu", False)])
def test_residual_norm_starts_at_zero_unless_gradient_would_vanish(activation, is_zero):
    network = build_initialized_network(make_small_config(SMALL_CFG.replace("leaky", activation)))
    network(torch.rand(2, 3, 64, 64))[0].square().sum().backward()
    zero_flags = [not layer.norm.weight.any() for layer in network.convolutions.values() if layer.norm]
    assert zero_flags == [False, False, is_zero]
    assert network.layers[3].norm.weight.grad.any()

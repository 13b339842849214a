"""The published methods against slow statements of their formulas, and all ten in a network."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import cmbn
from cmbn.cfg.net import NORMS
from cmbn.cfg.overrides import override_net
from cmbn.engine.training.trainer import Trainer
from cmbn.models.norm import METHODS, PER_IMAGE, CmBN, ImageNorm, NormController, Phase
from cmbn.models.recompute import enable_recompute

from blocks import EXACT, KERNELS, Block, flatten_channels, geometries, make_images
from helpers import CPU, SMALL_CFG, build_initialized_network, make_random_batch, make_small_config

pytestmark = pytest.mark.usefixtures("no_freeze_delay")


def flatten_parameters(conv):
    """Each channel's weight row and bias, side by side."""
    return torch.cat([parameter.detach().reshape(6, -1) for parameter in conv.parameters()], 1)


def compute_jacobian(values, conv):
    """Of each channel's value for its own row of `flatten_parameters`."""
    gradients = torch.autograd.grad(values.sum(), list(conv.parameters()), retain_graph=True)
    return torch.cat([gradient.reshape(6, -1) for gradient in gradients], 1)


@geometries
@pytest.mark.parametrize("method", ["cbn", "cbn-naive"])
@pytest.mark.parametrize(("mini_batch", "window"), [(1, 8), (3, 6), (8, 2)])
def test_cbn_follows_the_paper(geometry, method, mini_batch, window):
    block, past, clamped = Block(geometry, method=method, image_count=mini_batch), [], False
    conv, norm = block.conv, block.norm
    for step in range(12):
        inputs = make_images(mini_batch).requires_grad_()
        x = flatten_channels(conv(inputs))
        current = torch.stack((x.mean(1), x.square().mean(1)))
        compensated = [current]
        for seen, jacobians, weights in past[-(window - 1) :]:
            mean, square = seen + (method == "cbn") * (jacobians * (flatten_parameters(conv) - weights)).sum(2)
            clamped |= bool((square < mean**2).any())
            compensated.append(torch.stack((mean, square.maximum(mean**2))))
        past.append(
            (
                current.detach(),
                torch.stack([compute_jacobian(each, conv) for each in current]),
                flatten_parameters(conv),
            )
        )
        mean, square = torch.stack(compensated).mean(0)
        expected = ((x.T - mean) / (square - mean**2 + norm.eps).sqrt() * norm.weight + norm.bias).T

        dy, tensors = torch.randn_like(x), (inputs, *block.parameters())
        with block.run_pass(inputs) as output:
            flatten_channels(output).backward(dy)
        block.complete_gradients()
        assert_close(flatten_channels(output), expected, rtol=0, atol=1e-10)
        assert_close([each.grad for each in tensors], torch.autograd.grad(expected, tensors, dy), rtol=0, atol=1e-9)
        block.zero_grad(set_to_none=False)
        for parameter in conv.parameters():
            parameter.data += (0.5 if step == 6 else 0.02) * torch.randn_like(parameter)
        block.compensate_moments()
    assert clamped == (method == "cbn")


def test_darknet_cmbn_follows_darknet():
    block = Block(method="cmbn-darknet")
    norm = block.norm
    rolling = torch.stack((norm.running_mean, norm.running_var))
    for _ in range(3):
        average = torch.zeros(2, 6, dtype=torch.float64)
        for index in range(1, 5):
            inputs = make_images(2)
            with block.run_pass(inputs, x := block.conv(inputs).detach().requires_grad_()) as output:
                output.backward(dy := torch.randn_like(output))

            values, dy, n = flatten_channels(x.detach()).T, flatten_channels(dy).T * norm.weight.detach(), 2 * 56
            own_mean, raw = values.mean(0), values.square().sum(0) / (n - 1)
            average = torch.stack((own_mean, raw.maximum(own_mean**2))) / index + average * (index - 1) / index
            mean, variance = average[0], (average[1] - average[0] ** 2).clamp_min(0)
            rolling = 0.99 * rolling + 0.01 * torch.stack((mean, variance))
            sigma = (variance + norm.eps).sqrt()
            assert_close(flatten_channels(output).T, (values - mean) / sigma * norm.weight + norm.bias, **EXACT)
            d_mean, d_variance = -dy.sum(0) / sigma, -0.5 * (dy * (values - mean)).sum(0) / sigma**3
            assert_close(
                flatten_channels(x.grad).T, dy / sigma + 2 * d_variance * (values - mean) / n + d_mean / n, **EXACT
            )
        block.conv.weight.data += 0.1
        block.compensate_moments()
    assert_close(torch.stack((norm.running_mean, norm.running_var)), rolling, **EXACT)


@pytest.mark.parametrize(("method", "channels", "groups"), [("gn", 256, 32), ("gn", 24, 6), ("ln", 8, 1), ("in", 8, 8)])
def test_per_image_methods_use_their_group_counts(method, channels, groups):
    x = torch.randn(2, channels, 5, 5) + torch.randn(2, channels, 1, 1)
    expected = F.layer_norm(x.view(2, groups, -1), (channels // groups * 25,))
    assert_close(ImageNorm(method, channels)(x), expected.view_as(x))


def test_cfg_names_every_method():
    assert sorted(NORMS) == sorted([*METHODS, *PER_IMAGE])
    assert len(NORMS) == 10


def test_layers_select_their_method_unless_net_names_one():
    text = SMALL_CFG.replace("batch_normalize=2", "batch_normalize=1", 1).replace("batch_normalize=2", "cbn=1", 1)

    def list_methods(config):
        return [each.method for each in build_initialized_network(config).modules() if isinstance(each, CmBN)]

    assert list_methods(make_small_config(text)) == [METHODS["bn"], METHODS["cmbn"], METHODS["cmbn"]]
    assert list_methods(make_small_config(text.replace("[net]", "[net]\nnorm=cbn"))) == [METHODS["cbn"]] * 3


@pytest.mark.parametrize("method", NORMS)
def test_each_method_learns_the_same_with_recompute(method):
    config, states = override_net(make_small_config(), norm=method), []
    for recomputes in (False, True):
        trainer = Trainer(build_initialized_network(config), CPU, torch.float32, recomputes)
        losses = [trainer.train_step(iteration, make_random_batch(config.net)) for iteration in range(1, 21)]
        assert all(map(math.isfinite, losses))
        assert losses[-1] < losses[0]
        states.append(trainer.network.state_dict())
    assert_close(*states, rtol=1e-4, atol=1e-5)


def measure_saved_bytes(run_forward):
    """Return what a forward pass leaves allocated, which is what the backward pass has saved."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        outputs = run_forward()
    assert outputs[0].requires_grad
    return sum(event.self_cpu_memory_usage for event in profiler.events())


def test_recompute_keeps_under_60_percent_of_plain_bn_activations():
    network, images = build_initialized_network(cmbn.cfg.load_config("yolov4-cmbn.cfg")), torch.rand(1, 3, 192, 192)
    plain_bytes = measure_saved_bytes(lambda: network(images))  # Outside a controller's pass it is torch's BN.
    controller = NormController({str(index): layer for index, layer in network.norm_layers.items()}, 16)
    plans = [(plan.variant, ()) for plan in controller.plan_pass(Phase.WARMUP)]
    with controller.run_pass(plans, KERNELS), enable_recompute():
        assert measure_saved_bytes(lambda: network(images)) <= 0.6 * plain_bytes

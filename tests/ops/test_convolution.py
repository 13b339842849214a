"""The convolution algorithms, against torch's direct one in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cmbn.engine.training.trainer import Trainer
from cmbn.models.convolution import Conv2d, WeightCache
from cmbn.models.norm.source_layer import SourceLayer
from cmbn.models.prepacked import Prepacked
from cmbn.ops import winograd
from cmbn.ops.convolution import DirectConvolution, Im2colConvolution, WinogradConvolution

from helpers import CPU, build_initialized_network, make_random_batch, make_small_config

# Whole and partial tiles of both sizes, in one chunk and in several
SHAPES = [(1, 13, 13), (2, 13, 13), (1, 24, 24), (3, 9, 22), (2, 61, 66), (1, 1, 100), (30, 2, 1)]


def build_convolution(size=3, stride=1, padding=1):
    torch.manual_seed(0)
    conv = Conv2d(64, 72, size, stride, padding).to(memory_format=torch.channels_last)
    nn.Conv2d.reset_parameters(conv)
    return conv


def assert_near(actual, expected, tolerance=3e-5):
    assert (actual - expected).abs().max() < tolerance * expected.std()


def assert_batch_matches(conv, shape, algorithm, dtype=torch.float32, tolerance=3e-5):
    """Outputs and gradients over three mini-batches of `shape`."""
    xs = torch.randn(3, shape[0], 64, *shape[1:]).to(dtype).requires_grad_()
    exact = [each.detach().to(dtype).double().requires_grad_() for each in (xs, conv.weight, conv.bias)]
    expected = F.conv2d(exact[0].flatten(0, 1), *exact[1:], conv.stride, conv.padding).unflatten(0, (3, -1))
    expected.backward((dys := torch.randn_like(expected).to(dtype)).double())
    conv.cache = WeightCache(conv.weight.detach().to(dtype), torch.zeros_like(conv.weight))
    for index in range(3):
        assert_near(y := conv(xs[index]), expected[index], tolerance)
        y.backward(dys[index])
    assert [type(each) for each, _ in conv.cache.algorithms.values()] == [algorithm]
    conv.cache.flush_gradient()
    for actual, reference in zip((xs.grad, conv.cache.gradient, conv.bias.grad), exact, strict=True):
        assert_near(actual, reference.grad, tolerance)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_winograd_matches_over_a_batch(shape):
    assert_batch_matches(build_convolution(), shape, WinogradConvolution)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-5), (torch.bfloat16, 0.08)], ids=str)
@pytest.mark.parametrize("geometry", [(1, 1, 0), (3, 1, 1), (3, 2, 1), (2, 2, 0), (1, 2, 0), (5, 1, 1)], ids=str)
def test_im2col_matches_over_a_batch(geometry, dtype, tolerance):
    assert_batch_matches(build_convolution(*geometry), (2, 5, 6), Im2colConvolution, dtype, tolerance)


def test_direct_convolution_matches_over_a_batch():
    assert_batch_matches(build_convolution(stride=2), (2, 30, 31), DirectConvolution)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_winograd_matches_in_inference(shape):
    conv, x = build_convolution().requires_grad_(False), torch.randn(shape[0], 64, *shape[1:])
    assert winograd.select_winograd_transform(conv, x)
    expected = F.conv2d(x.double(), conv.weight.double(), conv.bias.double(), padding=1)
    assert_near(Prepacked(conv, nn.LeakyReLU(0.1, True))(x), F.leaky_relu(expected, 0.1))


@pytest.mark.parametrize("shape", [*SHAPES, (1, 4, 4)], ids=str)
def test_source_layer_weight_gradient_matches(shape):
    conv, x, dy = build_convolution(), *(torch.randn(shape[0], channels, *shape[1:]) for channels in (64, 72))
    expected = nn.grad.conv2d_weight(x.double(), conv.weight.shape, dy.double(), padding=1)
    assert_near(SourceLayer(conv).compute_weight_gradient(dy, x), expected)


def test_input_gradient_does_not_accumulate_weight_gradient():
    conv, x = build_convolution().eval(), torch.randn(2, 64, 16, 16, requires_grad=True)
    conv.cache = WeightCache(conv.weight.detach(), torch.zeros_like(conv.weight))
    torch.autograd.grad(conv(x).sum(), x)
    conv.cache.flush_gradient()
    assert not conv.cache.gradient.any()


def test_trainer_takes_the_same_steps_with_winograd(monkeypatch):
    def train_network():
        trainer = Trainer(build_initialized_network(make_small_config()), CPU, torch.float32)
        start = trainer.runner.parameters.data.clone()
        for iteration in (1, 10, 11, 19):
            trainer.train_step(iteration, make_random_batch(trainer.net, iteration))
        return trainer.runner.parameters.data - start

    direct = train_network()
    monkeypatch.setattr(winograd, "MIN_CHANNEL_COUNT", 1)
    assert 0 < (train_network() - direct).norm() < 1e-3 * direct.norm()

"""The operators' reference and Triton kernels, against autograd in float64. Without a GPU, Triton interprets."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cmbn.cfg import layers
from cmbn.ops.activations import ACTIVATIONS
from cmbn.ops.mean_patch import add_mean_patch
from cmbn.ops.norm_act import Mode, norm_act, norm_act_backward

from helpers import run_python

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
EPS, MOMENTUM, FRACTION = 1e-5, 0.1, 0.25
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
TORCH_ACTIVATIONS = {
    "linear": nn.Identity(),
    "leaky": nn.LeakyReLU(0.1),
    "relu": F.relu,
    "mish": F.mish,
    "swish": F.silu,
    "logistic": torch.sigmoid,
    "relu6": F.relu6,
    "elu": F.elu,
    "selu": F.selu,
    "gelu": nn.GELU("tanh"),
    "tanh": torch.tanh,
}
implementations = pytest.mark.parametrize("use_triton", [False, True], ids=["reference", "triton"])


def compute_expected(x, dy, weight, bias, prior, running, ema, mode, activation):
    """Autograd differentiates through the mini-batch's share of the statistics, and the EMA's term is added."""
    x, weight, bias = (each.detach().double().requires_grad_() for each in (x, weight, bias))
    prior, running, count = prior.double(), running.double(), x.numel() // x.shape[1]
    rows = x.movedim(1, -1).reshape(count, -1)
    variance, mean = torch.var_mean(rows, 0, correction=0)
    batch_moments = torch.stack((mean, variance)).detach()
    if mode == Mode.DARKNET:
        batch_moments[1] = rows.detach().square().sum(0) / max(count - 1, 1) - batch_moments[0] ** 2 if count > 1 else 0
    if mode == Mode.FIXED:
        mean, variance = batch_moments = prior
    elif mode != Mode.BATCH:
        square = torch.lerp(
            prior[1] + prior[0] ** 2, (batch_moments[1] if mode == Mode.DARKNET else variance) + mean**2, FRACTION
        )
        mean = torch.lerp(prior[0], mean, FRACTION)
        variance = square - mean**2
    if mode == Mode.DARKNET:
        mean, variance = mean.detach(), variance.detach()
    inverse_std = (variance + EPS).rsqrt()
    x_hat = (rows - mean) * inverse_std
    y = TORCH_ACTIVATIONS[activation](x_hat * weight + bias).view(x.movedim(1, -1).shape).movedim(-1, 1)
    dx, *sums = torch.autograd.grad(y, (x, weight, bias), dy.double())
    gradients, gain = torch.stack(sums), weight * inverse_std
    extra = gradients if mode == Mode.DARKNET else torch.zeros_like(gradients)
    if ema is not None:
        extra = (1 - FRACTION) * ema[:2] * (gradients.norm() / ema[2]).clamp_max(1)
    dx = dx - (gain * (extra[1] + x_hat * extra[0]) / count).view(x.movedim(1, -1).shape).movedim(-1, 1)
    if ema is not None:
        input_sums = (dx * x).sum((0, 2, 3)), dx.sum((0, 2, 3))
        gradients = torch.stack((*gradients, gradients.norm().expand_as(gain), *input_sums))
    estimate = variance * (1 + 1 / max(count - 1, 1)) if mode == Mode.BATCH else variance
    running = running.lerp(torch.stack((mean, estimate)), MOMENTUM)
    return y, torch.stack((*batch_moments, mean, variance, inverse_std)), running, dx, gradients


def assert_operator_matches(
    use_triton, shape, mode=Mode.MERGED, activation="mish", dtype=torch.float32, offset=0.0, ema_norm=None
):
    torch.manual_seed(0)
    channel_count = shape[1]
    x = (torch.randn(shape, device=DEVICE) + offset).to(dtype, memory_format=torch.channels_last)
    # A slice, as the gradient of one input of a concatenation is
    dy = (
        torch.randn(shape[0], *shape[2:], 3 * channel_count, device=DEVICE)
        .to(dtype)[..., channel_count:-channel_count]
        .movedim(-1, 1)
    )
    # Views of wider buffers, as the flat state's are
    buffers = torch.rand(13, 2 * channel_count, device=DEVICE)[:, channel_count:].add_(0.5)
    (weight, bias), prior, running, ema, *workspaces = buffers.split((2, 2, 2, 3, 2, 2))
    weight *= 3
    prior[0] += offset
    ema[2] = ema_norm or 0
    ema, fraction = (
        None if ema_norm is None else ema,
        torch.tensor(FRACTION, device=DEVICE) if mode in (Mode.MERGED, Mode.DARKNET) else None,
    )
    expected = compute_expected(x, dy, weight, bias, prior, running, ema, mode, activation)
    y, statistics = norm_act(
        use_triton, x, weight, bias, *prior, *running, fraction, workspaces[0].zero_(), mode, activation, MOMENTUM, EPS
    )
    dx, gradients = norm_act_backward(
        use_triton, dy, x, None, weight, bias, statistics, ema, fraction, workspaces[1].zero_(), mode, activation, EPS
    )
    assert y.dtype == dx.dtype == dtype
    tolerance = TOLERANCES[dtype] * (10 if offset else 1)  # At 300, float32 itself is 3e-5 apart.
    names = "y", "statistics", "running", "dx", "gradients"
    for name, actual, reference in zip(names, (y, statistics, running, dx, gradients), expected, strict=True):
        for row, reference_row in zip(
            *((each if each.ndim == 2 else [each]) for each in (actual, reference)), strict=True
        ):
            assert (row - reference_row).norm() <= tolerance * reference_row.norm() + 1e-6, name


@implementations
@pytest.mark.parametrize("mode", Mode)
def test_norm_act_matches_autograd_in_each_mode(use_triton, mode):
    assert_operator_matches(use_triton, (2, 40, 9, 7), mode)


@implementations
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_norm_act_matches_autograd_for_each_activation(use_triton, activation):
    assert_operator_matches(use_triton, (1, 16, 6, 5), activation=activation, ema_norm=100)


@implementations
@pytest.mark.parametrize(
    "shape", [(1, 7, 13, 13), (1, 1, 5, 3), (1, 33, 1, 1), (3, 128, 4, 3), (1, 600, 2, 2)], ids=str
)
def test_norm_act_handles_odd_shapes(use_triton, shape):
    assert_operator_matches(use_triton, shape, ema_norm=100)


@implementations
@pytest.mark.parametrize("mode", [Mode.BATCH, Mode.MERGED])
def test_norm_act_is_accurate_at_mean_300(use_triton, mode):
    assert_operator_matches(use_triton, (2, 64, 9, 20), mode, offset=300)


@implementations
@pytest.mark.parametrize("ema_norm", [0, 0.1])
def test_norm_act_limits_the_gradient_ratio(use_triton, ema_norm):
    assert_operator_matches(use_triton, (2, 40, 9, 7), ema_norm=ema_norm)


@implementations
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_norm_act_handles_half_precision(use_triton, dtype):
    assert_operator_matches(use_triton, (2, 40, 9, 7), dtype=dtype, ema_norm=100)


def test_norm_act_kernels_loop_over_tiles(monkeypatch):
    for name in ("MAX_SUM_PROGRAMS", "MAX_APPLY_PROGRAMS"):
        monkeypatch.setattr(f"cmbn.ops.triton_kernels.{name}", 2)
    assert_operator_matches(True, (1, 20, 19, 21), ema_norm=100)


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
@pytest.mark.parametrize("shape", [(1, 32, 416, 416), (16, 1024, 13, 13)], ids=str)
def test_norm_act_kernels_handle_full_size_layers(shape):
    assert_operator_matches(True, shape, ema_norm=100)


def test_activations_cover_the_cfg():
    with pytest.raises(ValueError, match="linear") as error:
        layers.parse_activation("none")
    names = set(re.findall(r"\w+", str(error.value))) - {"expected", "one", "of", "or"}
    assert ACTIVATIONS.keys() == TORCH_ACTIVATIONS.keys() == names


@implementations
@pytest.mark.parametrize(
    "geometry", [(1, 1, 0, 1), (3, 1, 1, 1), (3, 2, 1, 1), (3, 1, 2, 2), (5, 2, 0, 1), (2, 3, 1, 1)], ids=str
)
@pytest.mark.parametrize("shape", [(2, 3, 7, 70), (1, 64, 6, 5)], ids=str)
def test_add_mean_patch_matches_unfold(use_triton, geometry, shape):
    torch.manual_seed(0)
    inputs, (size, stride, padding, dilation) = torch.randn(shape, device=DEVICE) + 1, geometry
    expected = F.unfold(inputs.double(), size, dilation, padding, stride).mean((0, 2)).view(shape[1], -1).T.flatten()
    actual = torch.ones_like(expected, dtype=torch.float32)
    add_mean_patch(use_triton, inputs, actual, *((each, each) for each in geometry))
    assert (actual - 1 - expected).abs().max() < 1e-5


@pytest.mark.parametrize("capability", [75, 86, 90])
def test_kernels_compile_for_each_architecture_and_precision(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = run_python(Path(__file__).with_name("compile_kernels.py"), capability, env=environment)
    assert result.stdout.split() == ["15"], result.stderr

"""The default rule, against BatchNorm and autograd."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from cmbn.models.norm import METHODS, NormController, Phase

from blocks import EXACT, Block, flatten_channels, geometries, make_images
from helpers import assert_same_state


@geometries
def test_output_within_a_batch_is_bn_over_the_mini_batches_so_far(geometry):
    block, seen = Block(geometry), []
    for inputs in (make_images(1), make_images(3), make_images(2)):
        seen.append(block.conv(inputs))
        assert_close(block(inputs), block.normalize_plainly(torch.cat(seen))[-len(inputs) :], **EXACT)


@geometries
def test_gradients_are_those_of_bn_over_the_whole_window(geometry):
    block, earlier, current = Block(geometry), make_images(5), make_images(2).requires_grad_()
    conv, norm, accumulator = block.conv, block.norm, block.accumulator
    norm.eps = accumulator.layout.eps = 1e-30  # With eps, BN depends slightly on the weight's norm.
    output = F.batch_norm(conv(torch.cat((earlier, current))), None, None, norm.weight, norm.bias, True, eps=1e-30)[5:]
    tensors = (current, conv.weight, norm.weight, norm.bias)
    expected = torch.autograd.grad(output, tensors, dy := torch.randn_like(output))

    # The exact m and R of the earlier inputs, by autograd: the state stands for their Jacobians.
    variance, mean = torch.var_mean(conv(earlier), (0, 2, 3), correction=0)
    (patches,) = torch.autograd.grad(mean.sum(), conv.weight, retain_graph=True)
    (covariance,) = torch.autograd.grad(variance.sum() / 2, conv.weight)
    block(earlier)
    (patch,) = accumulator.split_state()["current_moments.patch"]
    assert_close(patch, patches[:: 6 // conv.groups], **EXACT)
    earlier_moments = accumulator.current.data.clone()
    with block.run_pass(current) as output:
        output.backward(dy)
    accumulator.current.data.copy_(earlier_moments)
    accumulator.covariance[0].copy_(covariance)
    accumulator.weight_projection.copy_(variance.detach())
    block.complete_gradients()
    largest = max(gradient.abs().max().item() for gradient in expected)
    for tensor, gradient in zip(tensors, expected, strict=True):
        assert_close(tensor.grad, gradient, rtol=0, atol=1e-14 * largest)


def test_deferring_the_weight_gradient_changes_nothing_while_the_window_is_constant():
    inputs, gradients = make_images(1), []
    for defers in (False, True):
        block = Block()
        for index in range(4):
            with block.run_pass(inputs) as y:
                (y * index).sin().sum().backward()
            if not defers or index == 3:
                block.complete_gradients()
        gradients.append([parameter.grad for parameter in block.parameters()])
    assert_close(*gradients, **EXACT)


@pytest.mark.parametrize("phase", Phase)
def test_mini_batch_that_fills_the_window_is_batchnorm(phase):
    block = Block(image_count=16)
    block.phase = phase
    conv, reference = copy.deepcopy(block.conv), nn.BatchNorm2d(6, dtype=torch.float64)
    reference.load_state_dict(block.norm.state_dict())
    for inputs in (make_images(16), make_images(20)):
        with block.run_pass(inputs) as actual:
            assert_close(actual, expected := reference(conv(inputs)), **EXACT)
            (actual.sin().sum() + expected.sin().sum()).backward()
    block.complete_gradients()
    for a, b in zip(block.parameters(), [*conv.parameters(), *reference.parameters()], strict=True):
        assert_close(a.grad, b.grad, **EXACT)
    assert_close(list(block.norm.buffers())[:2], list(reference.buffers())[:2], **EXACT)


def measure_compensation_errors(geometry, step):
    block, inputs = Block(geometry), make_images(3)
    block(inputs)
    before = block.accumulator.current.variance.clone()
    for parameter in block.conv.parameters():
        parameter.data += step * torch.randn_like(parameter)
    block.compensate_moments()
    variance, mean = torch.var_mean(block.conv(inputs).detach(), (0, 2, 3), correction=0)
    compensated = block.accumulator.previous
    assert_close(compensated.mean, mean, **EXACT)
    return torch.stack(((compensated.variance - variance).norm(), (before - variance).norm()))


@geometries
def test_compensation_is_exact_for_the_mean_and_second_order_for_the_variance(geometry):
    compensated, uncompensated = measure_compensation_errors(geometry, 1e-3) / measure_compensation_errors(
        geometry, 1e-4
    )
    assert compensated == pytest.approx(100, rel=0.05)
    assert uncompensated == pytest.approx(10, rel=0.05)


def test_compensation_is_exact_under_rescaling():
    block, inputs = Block(), make_images(3)
    block(inputs)
    for factor in (3.0, 0.5, 0.2, -2.0):
        block.conv.weight.data *= factor
        block.compensate_moments()
        assert_close(block.accumulator.previous.variance, block.conv(inputs).var((0, 2, 3), correction=0), **EXACT)


@pytest.mark.parametrize(("batch", "previous_counts"), [(1, [5, 4, 3, 3, 3]), (2, [6] * 5), (4, [12] * 5)])
def test_previous_moments_fill_the_window_and_weigh_at_least_three_batches(batch, previous_counts):
    block, first, second = Block(window=6), make_images(batch), make_images(5)
    for _ in range(6):
        block.train_step([first], learning_rate=0)
    previous = flatten_channels(block.conv(first))
    for count, previous_count in enumerate(previous_counts, 1):
        # Repeating each set gives it the weight of its images: `count` against `previous_count`.
        window = torch.cat((previous.tile(previous_count), flatten_channels(block.conv(second[:count])).tile(batch)), 1)
        expected = block.normalize_plainly(window[None])[0, :, -56:]
        assert_close(flatten_channels(block(second[count - 1 : count])), expected, **EXACT)


@pytest.mark.parametrize(("batch", "history_length"), [(1, 5), (2, 6), (4, 12), (6, 18), (9, 18)])
def test_previous_moments_weigh_three_batches_of_at_most_a_window(batch, history_length):
    block, count, mean = Block(window=6), 0, 0
    for _ in range(8):
        block.train_step((images := make_images(batch)).split(1), learning_rate=0)
        count = min(count, history_length) + batch
        mean += (block.conv(images).mean((0, 2, 3)) - mean) * batch / count
        assert_close(block.accumulator.previous.mean, mean, **EXACT)
    assert block.accumulator.counts["previous_image_count"] == history_length + batch


def test_stacked_layers_do_not_amplify_a_fluctuation_of_the_mean():
    """Each layer subtracts a moving average, and one that merely fills the window has a gain of 1.07 at this period."""
    period, images = 28, torch.arange(16 * 12, dtype=torch.float64)
    offsets = 1e-3 * (2 * torch.pi * images / period).sin()
    x = torch.tensor([-1.0, 1.0]).repeat(len(images), 4, 1, 1) + offsets.view(-1, 1, 1, 1)
    for _ in range(5):
        block = Block({"kernel_size": 1, "bias": False})
        block.conv.weight.data.fill_(1)
        block.norm.reset_parameters()
        x = torch.cat([block.train_step(batch.split(1), learning_rate=0) for batch in x.split(16)])[:, :4]
    assert x[-2 * period :].mean((1, 2, 3)).std() < offsets.std()


def test_backward_pass_follows_its_formulas_with_a_gradient_ema():
    block, inputs = Block(), make_images(2)
    block.train_step([make_images(2), make_images(2)])
    norm, accumulator, gamma = block.norm, block.accumulator, block.norm.weight.detach()
    ema, ema_norm = accumulator.gradient_ema.clone().split((2, 1))
    assert ema.abs().min() > 0
    with block.run_pass(inputs, x := block.conv(inputs).detach().requires_grad_()) as output:
        output.backward(dy := torch.randn_like(output))
    block.complete_gradients()

    s, n, sigma = 2 / 6, 2 * 56, (accumulator.merged.variance + norm.eps).sqrt()
    x_hat, dy = (flatten_channels(output.detach()).T - norm.bias.detach()) / gamma, flatten_channels(dy).T
    sums = torch.stack(((dy * x_hat).sum(0), dy.sum(0)))
    applied = s * sums + (1 - s) * ema
    assert_close(flatten_channels(x.grad).T, gamma / sigma * (dy - applied[1] / n - x_hat * applied[0] / n), **EXACT)
    expected = torch.cat((ema.lerp(sums, 0.3 * 2 / 16), torch.zeros_like(ema_norm)))
    assert_close(accumulator.gradient_ema, expected, **EXACT)
    a = x.grad.sum((0, 2, 3))
    b = (x.grad * x.detach()).sum((0, 2, 3)) - a * accumulator.merged.mean
    jacobian = (
        accumulator.covariance[0].flatten(1) * (accumulator.covariance_scale / accumulator.weight_projection)[:, None]
    )
    expected = -a[:, None] * accumulator.merged_patches[0].flatten() - b[:, None] * jacobian
    assert_close(block.conv.weight.grad.flatten(1), expected, **EXACT)


@geometries
def test_weight_projection_stays_consistent_through_sampling_and_blending(geometry):
    block = Block(geometry)
    for sizes in ([1], [1], [1, 1, 1], [2] * 9, [1], [3, 1]):
        block.train_step([make_images(size) for size in sizes])
        state = block.accumulator
        assert_close(
            (state.covariance[0] * block.conv.weight).sum((1, 2, 3)) * state.covariance_scale,
            state.weight_projection,
            **EXACT,
        )


def test_jacobian_stays_bounded_when_steps_are_as_large_as_the_weight():
    """A channel whose compensated variance once comes out near zero must not amplify that error."""
    block = Block()
    state = block.accumulator
    for _ in range(200):
        block(make_images(1))
        block.conv.weight.data.normal_(std=0.1)
        block.compensate_moments()
        length = (
            state.covariance[0].flatten(1).norm(dim=1)
            * state.covariance_scale.abs()
            / state.compute_divisor(state.previous.variance)
        )
        assert (length * block.conv.weight.flatten(1).norm(dim=1)).max() < 1000
    inputs = make_images(16)
    outputs = [block.train_step(inputs.split(8), learning_rate=0) for _ in range(120)]
    assert_close(outputs[-1][8:], block.normalize_plainly(block.conv(inputs))[8:], **EXACT)


@pytest.mark.parametrize("min_fraction", [0, 0.5])
def test_weight_gradient_has_no_part_that_only_rescales_or_shifts_the_output(min_fraction):
    """BN's output depends neither on the weight's norm, nor on its part for a constant input channel."""
    block = Block({"kernel_size": 1, "bias": False})
    block.min_fraction, weight = min_fraction, block.conv.weight
    batches = [make_images(16).index_fill_(1, torch.tensor(0), 3).split(2) for _ in range(3)]
    for batch in batches[:2]:
        block.train_step(batch, learning_rate=0)
    for inputs in batches[2]:
        with block.run_pass(inputs) as y:
            y.sin().sum().backward()
    assert (weight.grad * weight).sum(1).abs().min() > 0.01
    block.complete_gradients()
    assert (weight.grad * weight).sum(1).abs().max() < 1e-10
    assert weight.grad[:, 0].abs().max() < 1e-10


def test_channel_with_mean_300_and_deviation_1_stays_accurate():
    block = Block({"kernel_size": 1, "bias": False}, dtype=torch.float32)
    block.conv.weight.data.fill_(0.5)
    inputs = 150 + torch.randn(12, 4, 16, 16)
    for part in inputs.split(4):
        last = block.train_step(part.split(1), learning_rate=0)[-1]
    x = block.conv(inputs).double()
    expected = F.batch_norm(x, None, None, block.norm.weight.double(), block.norm.bias.double(), training=True)
    assert x.mean().item() == pytest.approx(300, abs=0.1)
    assert_close(last.double(), expected[-1], rtol=0, atol=2e-3)


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("inputs", [torch.zeros(1, 4, 5, 5), torch.ones(1, 4, 1, 1)], ids=["black", "one value"])
@pytest.mark.parametrize("method", ["cmbn", "cmbn-darknet", "cbn", "cbn-naive"])
def test_degenerate_inputs_leave_everything_finite(method, phase, inputs):
    block = Block(dtype=torch.float32, method=method)
    block.phase = phase
    for each in [inputs] * 3 + [torch.randn_like(inputs)] * 3:
        assert block.train_step([each, each], learning_rate=1e-4).isfinite().all()
    assert all(value.isfinite().all() for value in block.clone_state().values())


def test_warmup_is_bn_with_a_slow_running_average():
    block, inputs = Block(), make_images(2)
    block.phase, x = Phase.WARMUP, block.conv(inputs)
    assert_close(block(inputs), block.normalize_plainly(x), **EXACT)
    assert_close(block.norm.running_mean, 0.02 * x.mean((0, 2, 3)), **EXACT)


def test_frozen_phase_uses_the_running_statistics_and_changes_nothing():
    block, inputs = Block(), make_images(2)
    block.norm.running_mean.normal_()
    block.phase, before = Phase.FROZEN, block.clone_state()
    assert_close(block(inputs), block.norm.eval()(block.conv(inputs)), **EXACT)
    assert_same_state(block.clone_state(), before)


def test_running_statistics_move_toward_the_window():
    block, inputs = Block(), make_images(4)
    block(inputs[:1])
    mean, variance = block.norm.running_mean.clone(), block.norm.running_var.clone()
    block(inputs[1:])
    x = flatten_channels(block.conv(inputs))
    assert_close(block.norm.running_mean, mean.lerp(x.mean(1), 0.03), **EXACT)
    assert_close(block.norm.running_var, variance.lerp(x.var(1, correction=0), 0.03), **EXACT)


@pytest.mark.parametrize("method", METHODS)
def test_saving_and_loading_in_mid_batch_changes_nothing(method):
    block, clone = Block(method=method), Block(method=method)
    for _ in range(3):
        block.train_step([make_images(1), make_images(1)])
    block(make_images(1))
    torch.save((block.state_dict(), block.controller.state_dict()), file := io.BytesIO())
    state, norm_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    clone.load_state_dict(state)
    clone.norm.has_pretrained_statistics = False
    clone.controller.load_state_dict(norm_state)
    for _ in range(4):
        batch = [make_images(1), make_images(1)]
        assert torch.equal(block.train_step(batch), clone.train_step(batch))
    assert_same_state(block.clone_state(), clone.clone_state())


@pytest.mark.parametrize("method", ["cmbn", "cmbn-darknet", "cbn"])
def test_restore_state_leaves_no_trace_of_a_batch(method):
    block = Block(method=method)
    for count in (0, 1, 1, 3):
        for _ in range(count):
            block.train_step([make_images(1), make_images(1)])
        block.controller.commit_state()
        before, counts = block.clone_state(), block.controller.get_counts()
        for _ in range(8):
            with block.run_pass(make_images(1) * torch.nan) as y:
                y.sum().backward()
        block.compensate_moments()
        block.controller.commit_state(is_rejected=torch.tensor(True))
        block.controller.restore_state(counts)
        block.zero_grad(set_to_none=False)
        assert_same_state(block.clone_state(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("side", [12, 200])
def test_half_precision_activations_give_float32_statistics(dtype, side):
    """At the larger side, an unscaled sum of squares would overflow float16."""
    full, half = Block(dtype=torch.float32), Block(dtype=torch.float32)
    inputs = 5 * make_images(1, side, side).float()
    full(inputs)
    with half.run_pass(inputs.to(dtype), half.conv(inputs).to(dtype)):
        pass
    actual, expected = half.accumulator, full.accumulator
    assert_close(actual.current.data, expected.current.data, rtol=0.01, atol=0.03)
    assert_close(actual.covariance, expected.covariance, rtol=0, atol=0.02 * expected.covariance[0].abs().max().item())


@pytest.mark.parametrize("window", [4, 64])
def test_state_is_one_weight_and_a_few_vectors_whatever_the_window(window):
    block = Block(window=window)
    for _ in range(5):
        block.train_step([make_images(1) for _ in range(20)])
    sizes = [value.numel() for value in block.controller.state_dict()["norm"].values()]
    assert sum(size >= block.conv.weight.numel() for size in sizes) == 1


def test_pretrained_layer_skips_the_warmup_and_keeps_its_statistics():
    block, inputs = Block(), make_images(64)
    variance, mean = torch.var_mean(block.conv(inputs).detach(), (0, 2, 3))
    block.load_state_dict({"norm.running_mean": mean, "norm.running_var": variance}, strict=False)
    block.phase, x = Phase.WARMUP, block.conv(inputs[:1])
    expected = copy.deepcopy(block.norm).eval()(x)
    assert (block(inputs[:1]) - expected).norm() < 0.15 * (block.normalize_plainly(x) - expected).norm()


def test_controller_separates_layers_that_are_in_different_phases():
    layers = {name: Block().norm for name in "abcd"}
    layers["b"].has_pretrained_statistics = True
    controller = NormController(layers, 1, single_value_names=["c"])
    plans = zip(controller.groups, controller.plan_pass(Phase.WARMUP), strict=True)
    assert {"".join(group.names): plan.variant.is_accumulating for group, plan in plans} == {
        "ad": False,
        "b": True,
        "c": True,
    }

"""Training on each backend, against the eager reference."""

import math

import pytest
import torch
from torch.testing import assert_close

from cmbn.cfg.overrides import override_net
from cmbn.engine.training.step import Backend
from cmbn.engine.training.trainer import Trainer

from helpers import SMALL_CFG, build_initialized_network, make_random_batch, make_small_config

pytestmark = pytest.mark.usefixtures("no_freeze_delay")


def build_trainers(config, device, backend, precision=torch.float32, recompute=False):
    expected, actual = (Trainer(build_initialized_network(config), device, precision, recompute) for _ in range(2))
    actual.runner.set_backend(backend)
    return expected, actual


def assert_same_change(actual, expected, config, tolerance):
    """Of the parameters, and of the running statistics."""
    for get_tensors in (torch.nn.Module.parameters, torch.nn.Module.buffers):
        networks = build_initialized_network(config), actual.network, expected.network
        start, *ends = (torch.cat([x.detach().cpu().flatten() for x in get_tensors(each)]) for each in networks)
        assert (ends[0] - ends[1]).norm() <= tolerance * (ends[1] - start).norm()


@pytest.mark.parametrize(
    ("keys", "precision", "recompute"),
    [
        ({}, torch.float32, False),
        ({"adam": 1, "muon": 1, "ema_alpha": 0.8}, torch.float32, True),
        ({"adam": 1}, torch.bfloat16, False),
        ({"norm": "cmbn-exact"}, torch.float32, False),
        ({"norm": "cbn"}, torch.float32, False),
        ({"norm": "cmbn-darknet"}, torch.float32, False),
        ({"norm": "gn"}, torch.float32, False),
    ],
    ids=str,
)
def test_graphs_train_as_eager_steps_do(graph_device, monkeypatch, keys, precision, recompute):
    monkeypatch.setattr("cmbn.cfg.net.EMA_ENDS_BEFORE", 5)
    text = SMALL_CFG.replace("activation=mish", "activation=mish\nstopbackward=3")
    config = override_net(make_small_config(text), norm_settle=0.2, learning_rate=1e-4, **keys)
    is_gpu = graph_device.type == "cuda"
    expected, actual = build_trainers(config, graph_device, Backend(is_gpu, True), precision, recompute)
    tolerance = 1e-4 if not is_gpu else 0.03 if precision == torch.float32 else 0.3
    for seed, iteration in enumerate([1, 2, 3, 4, *[7] * 10, *range(8, 21)]):
        side = 32 if seed % 8 < 4 else 64
        batch = make_random_batch(override_net(config, width=side, height=side).net, seed)
        assert actual.train_step(iteration, batch) == pytest.approx(
            expected.train_step(iteration, batch), rel=tolerance
        )
    assert_same_change(actual, expected, config, tolerance)


def test_graph_count_is_bounded_over_sizes_and_box_counts(graph_device, monkeypatch):
    config, captures = make_small_config(), []
    trainer = build_trainers(config, graph_device, Backend(False, True))[1]
    graphs = trainer.runner.graphs
    monkeypatch.setattr(
        graphs, "capture_graph", lambda *args, real=graphs.capture_graph: captures.append(seed) or real(*args)
    )
    for seed in range(48):
        side = (32, 64, 48)[seed % 3]
        batch = make_random_batch(override_net(config, width=side, height=side).net, seed)
        trainer.train_step(10, [each._replace(targets=each.targets[:, : 3 + seed % 5]) for each in batch])
    assert 0 < max(captures) < 36
    assert len(graphs.graphs) == 3 * 2 + 2  # passes and updates, with and without a covariance sample


def test_triton_kernels_train_as_the_reference_does():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = override_net(make_small_config(), width=16, height=16, norm_settle=0.2)
    expected, actual = build_trainers(config, device, Backend(True, False))
    for iteration in (1, 10, 11, 19):
        for trainer in (expected, actual):
            trainer.train_step(iteration, make_random_batch(config.net, iteration))
    assert_same_change(actual, expected, config, 1e-4 if device.type == "cpu" else 1e-2)


@pytest.mark.parametrize("overlaps", [False, True])
def test_skipped_step_leaves_no_trace_in_a_replay(graph_device, overlaps):
    config = override_net(make_small_config(), batch=16, subdivisions=8, adam=1, muon=1)
    expected, actual = build_trainers(config, graph_device, Backend(False, True))
    losses = []
    for seed in range(7):
        batch = make_random_batch(config.net, seed)
        if seed == 4:
            scale = actual.scaler.scale
            actual.scaler.scale = math.nan  # It reaches the graph as an input, and makes every gradient NaN.
            actual.launch_step(10, batch)
            actual.scaler.scale = scale
        else:
            expected.train_step(10, batch)
            actual.launch_step(10, batch)
        losses += [output.loss for output in actual.finish_steps(wait=seed == 6 or not overlaps)]
    assert [math.isnan(loss) for loss in losses] == [seed == 4 for seed in range(7)]
    tolerance = 1e-4 if graph_device.type == "cpu" else 2e-2
    assert_same_change(actual, expected, config, tolerance)
    assert_close(actual.copy_norm_state(), expected.copy_norm_state(), rtol=10 * tolerance, atol=10 * tolerance)

"""The self-test's fallbacks: Triton with graphs, then the reference with graphs, then eager."""

import pytest
import torch

from cmbn.cfg.overrides import override_net
from cmbn.engine.training import builder, self_test
from cmbn.engine.training.step import Backend, StepRunner
from cmbn.ops import mean_patch, norm_act, triton_kernels

from helpers import (
    SMALL_CFG,
    assert_same_state,
    build_initialized_network,
    clone_state,
    make_random_batch,
    make_small_config,
)

CUDA = torch.device("cuda")


@pytest.fixture
def select_backend(graph_device, monkeypatch, capsys):
    """Returns the backend that a run gets and the lines that it logs, once it has taken a step there."""
    if graph_device.type == "cpu":  # The interpreter is slow, and the kernels have tests of their own.
        monkeypatch.setattr(triton_kernels, "norm_act", norm_act.compute_forward)
        monkeypatch.setattr(triton_kernels, "norm_act_backward", norm_act.compute_backward)
        monkeypatch.setattr(triton_kernels, "add_mean_patch", mean_patch.accumulate_patch)

    def build_and_step(**options):
        monkeypatch.setattr(
            builder, "list_backends", lambda config, _, graphs: self_test.list_backends(config, CUDA, graphs)
        )
        monkeypatch.setattr(self_test, "SHALLOW_SIDE", 16)
        monkeypatch.setattr("cmbn.engine.training.autobatch.fits_in_memory", lambda *_: True)  # to save time
        config = override_net(make_small_config(), width=16, height=16, subdivisions=4, norm_burn_in=0)
        trainer = builder.build_trainer(build_initialized_network(config), graph_device, torch.float32, **options)
        assert_same_state(
            {key: value.cpu() for key, value in clone_state(trainer.network).items()},
            clone_state(build_initialized_network(config)),
        )
        assert trainer.train_step(1, make_random_batch(config.net)[:1]) > 0
        return trainer.runner.backend, capsys.readouterr().err.splitlines()

    return build_and_step


def raise_error(*_):
    raise RuntimeError("Failed to find C compiler.\nPlease specify via CC")


def test_self_test_keeps_a_working_fast_path(select_backend):
    assert select_backend() == (Backend(True, True), [])


def test_no_cuda_graphs_keeps_triton(select_backend):
    assert select_backend(cuda_graphs=False) == (Backend(True, False), [])


def test_self_test_falls_back_when_triton_raises(select_backend, monkeypatch):
    monkeypatch.setattr(triton_kernels, "norm_act", raise_error)
    backend, (line,) = select_backend()
    assert backend == Backend(False, True)
    assert "Failed to find C compiler" in line


def test_self_test_falls_back_when_triton_is_missing(select_backend, monkeypatch):
    monkeypatch.setattr(self_test, "find_spec", lambda _: None)
    backend, (line,) = select_backend()
    assert backend == Backend(False, True)
    assert "triton-windows" in line


@pytest.mark.parametrize("factor", [-1.0, torch.nan])
def test_self_test_falls_back_when_triton_is_wrong(select_backend, monkeypatch, factor):
    def run_backward(*args, real=triton_kernels.norm_act_backward):
        dx, gradients = real(*args)
        return dx * factor, gradients

    monkeypatch.setattr(triton_kernels, "norm_act_backward", run_backward)
    backend, (line,) = select_backend()
    assert backend == Backend(False, True)
    assert "differs from the reference" in line


@pytest.mark.parametrize("replay", [raise_error, lambda _: None], ids=["raises", "does nothing"])
def test_self_test_falls_back_to_eager_when_graphs_fail(select_backend, monkeypatch, replay):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    backend, lines = select_backend()
    assert backend == Backend(False, False)
    assert [line.rpartition("to ")[2] for line in lines] == [
        "torch kernels with CUDA graphs.",
        "torch kernels without CUDA graphs.",
    ]


def test_self_test_falls_back_when_a_graph_keeps_its_first_learning_rate(select_backend, monkeypatch):
    def update_weights(self, settings, *args, real=StepRunner.update_weights):
        real(self, settings, *args[:-2], torch.full_like(args[-2], settings.learning_rate), args[-1])

    monkeypatch.setattr(self_test, "find_spec", lambda _: None)
    monkeypatch.setattr(StepRunner, "update_weights", update_weights)
    backend, lines = select_backend()
    assert backend == Backend(False, False)
    assert "the weight change differs" in lines[1]


def test_option_that_cannot_be_captured_runs_eagerly(capsys):
    config = make_small_config(SMALL_CFG.replace("[net]", "[net]\nadversarial_lr=.1"))
    assert self_test.list_backends(config, CUDA, True) == [Backend(True, False), Backend()]
    assert "adversarial_lr" in capsys.readouterr().err

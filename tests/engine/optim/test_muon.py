"""The optimizer of the normalized weights."""

import pytest
import torch
from torch.testing import assert_close

from cmbn.cfg.overrides import override_net
from cmbn.engine.optim.muon import Muon, orthogonalize_matrix
from cmbn.ops.streams import SideStreams

from helpers import build_initialized_network, make_small_config


@pytest.mark.parametrize("shape", [(16, 144), (48, 32), (32, 32), (1, 9)])
def test_orthogonalize_matrix_keeps_directions_and_equalizes_singular_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    lengths = torch.logspace(-4, -5.3, min(shape))
    result = left.T @ orthogonalize_matrix(left * lengths @ right) @ right.T
    assert_close(result, result.diagonal().diag(), atol=2e-3, rtol=0)
    assert 0.6 < result.diagonal().min() <= result.diagonal().max() < 1.3
    assert not orthogonalize_matrix(torch.zeros(shape)).any()


def test_step_matches_torch_muon_and_ignores_a_rejected_gradient():
    muon = Muon(build_initialized_network(override_net(make_small_config(), muon=1, decay=0)))
    weight = muon.weights[1]
    start = weight.detach().flatten(1).clone()
    matrix = start.clone().requires_grad_()
    expected = torch.optim.Muon([matrix], 0.01, 0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        weight.grad = torch.full_like(weight, torch.nan)
        muon.step(0.01, torch.tensor(True), torch.tensor(8.0), SideStreams())
        matrix.grad = torch.randn_like(matrix)
        weight.grad = 8 * matrix.grad.view_as(weight)
        muon.step(0.01, torch.tensor(False), torch.tensor(8.0), SideStreams())
        expected.step()
    actual, reference = (weight.flatten(1) - start).flatten(), (matrix - start).flatten()
    assert torch.cosine_similarity(actual, reference, 0) > 0.95
    assert 0.8 < actual.norm() / reference.norm() < 1.25

"""The trainer at mini-batch 1, against the benchmark's independent, vectorized form of each rule."""

import pytest
import torch
from torch.testing import assert_close

from cmbn.benchmarks.accuracy.detector import train_simulated
from cmbn.cfg.overrides import override_net
from cmbn.data.loader import MiniBatch
from cmbn.engine.training.trainer import Trainer

from helpers import CPU, build_initialized_network, make_random_batch, make_small_config


@pytest.mark.parametrize("method", ["cmbn", "cmbn-exact", "cmbn-darknet", "cbn", "bn"])
def test_simulation_reaches_the_trainers_weights_through_every_phase(method):
    config = override_net(make_small_config(), batch=16, subdivisions=1, max_batches=10, steps=(8, 9), norm="bn")
    batches = [make_random_batch(config.net, seed) for seed in range(10)]
    simulated = build_initialized_network(config)
    network = build_initialized_network(override_net(config, subdivisions=16, norm=method))
    initial = {key: value.clone() for key, value in network.state_dict().items()}
    trainer = Trainer(network, CPU, torch.float32)
    losses = [
        trainer.train_step(step, list(map(MiniBatch, images.split(1), targets.split(1))))
        for step, ((images, targets),) in enumerate(batches, 1)
    ]

    assert_close(train_simulated(simulated, method, batches, CPU), losses, rtol=1e-4, atol=0)
    for key, value in network.state_dict().items():
        error, change = simulated.state_dict()[key] - value, value - initial[key]
        assert error.double().norm() <= 2e-3 * change.double().norm(), key

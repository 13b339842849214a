"""One weight update, and the schedule."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from cmbn.cfg import Net, load_config
from cmbn.cfg.overrides import override_batch, override_net, override_size, to_darknet_config
from cmbn.data.loader import MiniBatch
from cmbn.engine.optim.schedule import Schedule
from cmbn.engine.training.trainer import Trainer
from cmbn.models.loss import compute_loss
from cmbn.models.network import Network
from cmbn.models.norm import METHODS, Phase

from helpers import CPU, assert_same_state, build_initialized_network, clone_state, make_random_batch, make_small_config

pytestmark = pytest.mark.usefixtures("no_freeze_delay")

RULES = [{}, {"adam": 1}, {"adam": 1, "muon": 1}]
PHASES = {Phase.WARMUP: 1, Phase.ACCUMULATE: 10, Phase.FROZEN: 19}  # an iteration of the small cfg in each


def make_schedule(**keys):
    return Schedule(Net(width=32, height=32, max_batches=100, learning_rate=1.0, **keys))


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"burn_in": 10}, {1: 1e-4, 5: 0.0625, 10: 1, 100: 1}),
        ({"policy": "steps", "steps": (-1, 50, 20), "scales": (0.5, 0.1, 0.1)}, {1: 0.5, 49: 0.5, 50: 0.005}),
        ({"policy": "step", "step": 30, "scale": 0.5}, {29: 1, 30: 0.5, 95: 0.125}),
        ({"policy": "exp", "gamma": 0.5}, {3: 0.125}),
        ({"policy": "poly", "power": 2}, {50: 0.25, 100: 0}),
        ({"policy": "sgdr", "sgdr_cycle": 10, "learning_rate_min": 0.2}, {5: 0.6, 10: 0.2, 20: 0.6, 30: 0.2}),
    ],
)
def test_learning_rates_match_darknet(keys, rates):
    assert {iteration: make_schedule(**keys).get_learning_rate(iteration) for iteration in rates} == pytest.approx(
        rates
    )


@pytest.mark.parametrize(("step", "lengths"), [(50, [25, 55, 20]), (91, [25, 65, 10]), (200, [25, 75, 0])])
def test_freezing_waits_for_a_tenfold_lower_learning_rate(step, lengths):
    net = make_schedule(policy="steps", steps=(step,), scales=(0.1,), norm_settle=0.2).net
    phases = [Schedule(net, METHODS["cbn"]).get_norm_phase(iteration) for iteration in range(1, 101)]
    assert phases == sorted(phases)
    assert [phases.count(phase) for phase in Phase] == lengths


def test_step_applies_darknets_rule_to_the_summed_deltas():
    network = build_initialized_network(to_darknet_config(make_small_config()))
    reference, net = copy.deepcopy(network), network.config.net
    trainer, velocity = Trainer(network, CPU, torch.float32), {}
    for iteration in (1, 2, 3):
        batch = make_random_batch(net, iteration)
        trainer.train_step(iteration, batch)
        for images, targets in batch:
            (logits,) = reference(images.permute(0, 3, 1, 2) / 255)
            (-compute_loss(reference.heads, [logits], targets, 64, 64)[0][0] * logits).sum().backward()
        for name, value in reference.named_parameters():
            decay = net.decay * value.data if name.endswith("conv.weight") else 0
            velocity[name] = net.momentum * velocity.get(name, 0) + value.grad / net.batch + decay
            value.data -= trainer.schedule.get_learning_rate(iteration) * velocity[name]
        reference.zero_grad()
    assert_close(network.state_dict(), reference.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
@pytest.mark.parametrize("cfg", ["yolov4-cmbn.cfg", "yolov4-tiny-cmbn.cfg"])
def test_step_runs_on_the_meta_device(cfg, precision):
    """Meta tensors hold no values, so anything that read one back to the host would raise."""
    config = override_batch(override_size(load_config(cfg), 64), 2, 2)
    trainer, length = Trainer(Network(config), torch.device("meta"), precision), config.net.max_batches
    for iteration, phase in ((1, Phase.ACCUMULATE), (length, Phase.FROZEN)):
        settings = trainer.get_settings(iteration)
        assert settings.phase == phase
        trainer.runner.launch_step(settings, make_random_batch(config.net))
        assert trainer.runner.totals.is_meta


class NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) or (
            func == torch.ops.aten.index.Tensor and all(i is None or i.dtype == torch.int64 for i in args[1])
        ), func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_launch_step_reads_nothing_from_the_device(rule):
    """The meta device has no fused optimizers or BN reduction, so those are watched on the CPU."""
    trainer = Trainer(build_initialized_network(override_net(make_small_config(), **rule)), CPU, torch.float32)
    batch = make_random_batch(trainer.net)
    with NoHostReads():
        for iteration in (1, 10, 11, 19):
            trainer.launch_step(iteration, batch)
        with pytest.raises(AssertionError):
            trainer.runner.totals[0].item()


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("iteration", PHASES.values(), ids=[phase.name for phase in PHASES])
@pytest.mark.parametrize("warm", [0, 2])
def test_non_finite_batch_leaves_no_trace(iteration, rule, warm):
    config = override_net(make_small_config(), **rule)
    clean, faulty = (Trainer(build_initialized_network(config), CPU, torch.float32) for _ in range(2))
    for trainer in (clean, faulty):
        for seed in range(warm):
            trainer.train_step(iteration, make_random_batch(config.net, seed))
    bad = make_random_batch(config.net, 9)
    bad[1] = bad[1]._replace(images=bad[1].images * torch.nan)
    assert math.isnan(faulty.train_step(iteration, bad))
    for trainer in (clean, faulty):
        assert math.isfinite(trainer.train_step(iteration, make_random_batch(config.net, 5)))
    assert_same_state(faulty.network.state_dict(), clean.network.state_dict())
    assert_close(faulty.copy_norm_state(), clean.copy_norm_state(), rtol=0, atol=0)


def measure_change(trainer, iterations=(10, 11, 12)):
    before = torch.cat([value.detach().flatten() for value in trainer.network.parameters()])
    for iteration in iterations:
        trainer.train_step(iteration, make_random_batch(trainer.net, iteration))
    return torch.cat([value.detach().flatten() for value in trainer.network.parameters()]) - before


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_half_precision_changes_the_weights_as_float32_does(precision):
    half, full = (
        measure_change(Trainer(build_initialized_network(make_small_config()), CPU, each))
        for each in (precision, torch.float32)
    )
    assert (half - full).norm() < 0.25 * full.norm()


def test_gradient_ema_follows_a_change_of_loss_scale():
    steady, changed = (Trainer(build_initialized_network(make_small_config()), CPU, torch.float32) for _ in range(2))
    assert torch.equal(measure_change(steady), measure_change(changed))
    with changed.follow_loss_scale():
        changed.scaler.scale = 256.0
    assert_close(measure_change(changed), measure_change(steady), rtol=0, atol=1e-7)


def test_gradient_overflow_lowers_the_loss_scale_and_loses_no_batch():
    trainer = Trainer(build_initialized_network(make_small_config()), CPU, torch.float16)
    trainer.scaler.scale = 2.0**24
    assert measure_change(trainer, [10]).norm() > 0
    assert trainer.precision == torch.float16
    assert 1 < trainer.scaler.scale < 2**24


def test_nan_in_half_precision_falls_back_to_float32(capsys):
    half, full = (
        Trainer(build_initialized_network(make_small_config()), CPU, each) for each in (torch.float16, torch.float32)
    )
    # What a GTX 16 GPU does.
    half.network.layers[0].register_forward_hook(lambda _, __, x: x * torch.nan if x.dtype == torch.float16 else x)
    assert torch.equal(measure_change(half), measure_change(full))
    assert_same_state(clone_state(half.network), clone_state(full.network))
    assert capsys.readouterr().err.count("Continuing in float32") == 1


def test_overlapped_steps_recover_from_overflows_as_synchronous_ones_do():
    trainers, results = (
        [Trainer(build_initialized_network(make_small_config()), CPU, torch.float16) for _ in range(2)],
        [],
    )
    for trainer, overlaps in zip(trainers, (False, True), strict=True):
        trainer.scaler.scale, outputs = 2.0**22, []
        for iteration in range(8, 13):
            trainer.launch_step(iteration, make_random_batch(trainer.net, iteration))
            outputs += trainer.finish_steps(wait=iteration == 12 or not overlaps)
        results.append((outputs, trainer.scaler.scale))
    assert results[0] == results[1]
    assert results[0][1] < 2**22
    assert_same_state(*(trainer.network.state_dict() for trainer in trainers))


def test_cmbn_exact_forward_pass_equals_bn_on_the_whole_batch():
    config = override_net(make_small_config(), norm="cmbn-exact", batch=16, subdivisions=16)
    trainer, outputs = Trainer(build_initialized_network(config), CPU, torch.float32), []
    for iteration in (1, 2, 3):
        batch, reference = (
            make_random_batch(config.net, iteration),
            build_initialized_network(override_net(config, norm="bn")),
        )
        reference.load_state_dict(trainer.network.state_dict())
        (expected,) = reference(torch.cat([images for images, _ in batch]).permute(0, 3, 1, 2) / 255)
        with trainer.network.register_forward_hook(lambda _, __, logits: outputs.append(logits[0].detach())):
            trainer.train_step(iteration, batch)
        assert_close(torch.cat(outputs[-16:]), expected, rtol=1e-5, atol=1e-5)
        assert_close(list(trainer.network.buffers()), list(reference.buffers()))


def test_cmbn_exact_gradient_is_closer_to_bn_than_that_of_cmbn():
    changes = {}
    for norm, subdivisions in (("bn", 1), ("cmbn-exact", 16), ("cmbn", 16)):
        config = override_net(
            make_small_config(), norm=norm, batch=16, subdivisions=subdivisions, norm_burn_in=0, learning_rate=1e-6
        )
        trainer = Trainer(build_initialized_network(config), CPU, torch.float32)
        for iteration in range(8):
            (whole,) = make_random_batch(override_net(config, subdivisions=1).net, iteration)
            shaded = whole.images // torch.randint(
                1, 5, (16, 1, 1, 3), generator=torch.Generator().manual_seed(iteration)
            )
            trainer.train_step(
                5, list(map(MiniBatch, shaded.byte().chunk(subdivisions), whole.targets.chunk(subdivisions)))
            )
        changes[norm] = trainer.runner.parameters.gradient
    exact_error, error = (
        (changes[norm] - changes["bn"]).norm() / changes["bn"].norm() for norm in ("cmbn-exact", "cmbn")
    )
    assert exact_error < min(error, 0.3)

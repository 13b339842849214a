"""Training on a GPU."""

import math

import pytest
import torch

import cmbn
from cmbn.cfg import load_config
from cmbn.cfg.overrides import override_batch, override_net
from cmbn.engine.training.builder import build_trainer
from cmbn.engine.training.step import Backend
from cmbn.utils.devices import select_device

from helpers import CPU, build_initialized_network, make_random_batch, make_small_config

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.usefixtures("no_freeze_delay"),
]
ITERATIONS = (1, 2, 10, 11, 12, 13, 19, 20)  # through all phases


@pytest.mark.parametrize("precision", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_steps_agree_with_the_cpu(precision):
    if precision == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("the GPU has no bfloat16")

    def flatten_parameters(network):
        return torch.cat([value.detach().cpu().flatten() for value in network.parameters()])

    start, changes = flatten_parameters(build_initialized_network(make_small_config())), []
    for device, dtype in ((select_device("cuda"), precision), (CPU, torch.float32)):
        trainer = build_trainer(build_initialized_network(make_small_config()), device, dtype)
        assert trainer.runner.backend == Backend(device != CPU, device != CPU)
        for iteration in ITERATIONS:
            trainer.train_step(iteration, make_random_batch(trainer.net, iteration))
        changes.append(flatten_parameters(trainer.network) - start)
    assert (changes[0] - changes[1]).norm() < (0.05 if precision == torch.float32 else 0.25) * changes[1].norm()


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_launching_a_step_never_waits_for_the_gpu(cuda_graphs):
    network = build_initialized_network(override_net(make_small_config(), adam=1, muon=1))
    trainer = build_trainer(network, select_device("cuda"), torch.float16, cuda_graphs=cuda_graphs)
    batch = [each._make(part.pin_memory() for part in each) for each in make_random_batch(trainer.net)]
    for _ in range(16):  # until every graph is captured
        trainer.train_step(10, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(8):
            trainer.launch_step(10, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(math.isfinite(output.loss) for output in trainer.finish_steps(wait=True))


def test_float32_convolution_is_not_tf32():
    x, weight = torch.randn(2, 2, 64, 32, 32, device=select_device("cuda"), dtype=torch.float64)
    weight = weight[..., :3, :3].repeat(32, 1, 1, 1)
    expected = torch.conv2d(x, weight)
    assert (torch.conv2d(x.float(), weight.float()) - expected).norm() < 2e-5 * expected.norm()


def test_memory_search_accounts_for_the_graph_pool():
    device, config = select_device("cuda"), override_batch(load_config("yolov4-cmbn"), 16, 1)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3.6e9 / torch.cuda.mem_get_info(device)[1], device)
    try:
        trainer = build_trainer(build_initialized_network(config), device, torch.float16)
        assert trainer.runner.backend == Backend(True, True)
        assert trainer.net.subdivisions > 1
        for iteration in [1] * 3 + [5000] * 5:
            assert math.isfinite(trainer.train_step(iteration, make_random_batch(trainer.net)))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def test_fit_uses_the_gpu_and_its_result_works_on_the_cpu(small_cfg, shapes_yaml, capsys):
    run = cmbn.fit(small_cfg, shapes_yaml, iterations=800)
    stderr = capsys.readouterr().err
    assert torch.cuda.get_device_name() in stderr
    assert "Falling back" not in stderr
    assert run.map50 > 0.3
    for device in ("cuda", "cpu"):
        assert cmbn.evaluate(cmbn.load(run.best, device=device), shapes_yaml).map50 == pytest.approx(
            run.map50, abs=0.03
        )

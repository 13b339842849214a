"""Images per second on a GPU, beside the same network in eager `BatchNorm2d` with autocast and channels-last.

    python -m benchmarks.speed.gpu_step [--case TEXT] [--all] [--profile]

Both get the same loss, Adam, and batches that are already on the device. cmbn is in its accumulation phase.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from cmbn.cfg import Config
from cmbn.cfg.overrides import override_net
from cmbn.data.loader import MiniBatch
from cmbn.engine.training.step import Backend
from cmbn.engine.training.trainer import Trainer
from cmbn.utils.devices import describe_device, init_training_device, select_precision

from .inputs import BATCH, FULL, TINY, build_initialized_network, make_config, make_random_batch
from .plain import build_plain_network, make_plain_step

CASES = [(FULL, 416, 1), (TINY, 416, 2), (FULL, 416, 16), (TINY, 416, 16)]  # cfg, side, mini-batch
ROUND_COUNT, WARMUP_STEPS, ROUND_SECONDS = 5, 4, 0.3


def make_step(config: Config, device: torch.device, backend: Backend, batch: list[MiniBatch]) -> Callable[[], object]:
    trainer = Trainer(build_initialized_network(config), device, select_precision("auto", device))
    trainer.runner.set_backend(backend)

    def run_step() -> None:
        trainer.launch_step(config.net.max_batches * 3 // 4, batch)
        assert all(output.loss > 0 for output in trainer.finish_steps(wait=False))

    return run_step


def measure_throughput(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start, step_count = time.perf_counter(), 0
    while time.perf_counter() - start < ROUND_SECONDS:
        step()
        step_count += 1
    torch.cuda.synchronize()
    return step_count * BATCH / (time.perf_counter() - start)


def run_case(config: Config, device: torch.device, args: argparse.Namespace) -> None:
    batch = [MiniBatch(*(part.to(device) for part in each)) for each in make_random_batch(config)]
    adam, baseline = override_net(config, muon=0), build_plain_network(config, device, is_tuned=True)
    steps = {
        "BatchNorm2d": partial(make_plain_step(baseline, device, select_precision("auto", device)), batch),
        "cmbn": make_step(adam, device, Backend(True, True), batch),
    }
    if config.net.muon:
        steps["cmbn with Muon"] = make_step(config, device, Backend(True, True), batch)
    if args.all:
        steps["cmbn without Triton"] = make_step(adam, device, Backend(False, True), batch)
        steps["cmbn without graphs"] = make_step(adam, device, Backend(True, False), batch)
    for step in [*steps.values()] * WARMUP_STEPS:
        step()
    rounds = [list(map(measure_throughput, steps.values())) for _ in range(ROUND_COUNT)]
    for index, name in enumerate(steps):
        ratios = sorted(each[index] / each[0] for each in rounds)
        speed = statistics.median(each[index] for each in rounds)
        ratio = f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"  {name:20} {speed:6.0f} images/s, {ratio}")
    if args.profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            steps["cmbn"]()
            torch.cuda.synchronize()
        for event in sorted(profiler.key_averages(), key=lambda each: -each.device_time_total)[:40]:
            print(f"    {event.device_time_total:8.0f} µs {event.count:5} calls  {event.key[:130]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", default="", metavar="TEXT", help="only the cases with this in their title")
    parser.add_argument("--all", action="store_true", help="also time the fallbacks")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of one step")
    args, device = parser.parse_args(), init_training_device("cuda")
    print(f"On {describe_device(device, select_precision('auto', device))}, with torch {torch.__version__}.")
    for cfg, side, mini_batch in CASES:
        if args.case in (title := f"{cfg} at {side}, mini-batch {mini_batch}:"):
            print(title)
            run_case(override_net(make_config(cfg, side, mini_batch), learning_rate=1e-6), device, args)

"""Check and time the whole GPU path, within 8 minutes.

    python -m benchmarks.gpu [PART ...] [--data DATA] [--out DIRECTORY]

Each part writes its log to the output directory as it runs, and a failing part does not stop the others.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

TIMEOUT = 470  # seconds
ROOT = Path(__file__).parents[1]
PYTEST = "-m pytest -q --tb=short -p no:cacheprovider"
TESTS = "tests/engine/training"
# The parts of a stage run side by side. Whatever is timed has a stage of its own.
STAGES = (
    {
        "kernels": f"{PYTEST} tests/ops/test_norm_act.py -k not(compile)",
        "graphs": f"{PYTEST} {TESTS}/test_cuda_graphs.py {TESTS}/test_self_test.py -k not(cpu)",
        "detection": f"{PYTEST} tests/engine/inference/test_graph_runner.py -k not(cpu)",
        "cuda": f"{PYTEST} {TESTS}/test_cuda.py",
    },
    {"speed": "-m benchmarks.speed.gpu_step"},
    {"training": "train.py --cfg yolov4-cmbn.cfg --data {data} --subdivisions 16 --iterations 600 --out {scratch}"},
    {"batches": "-m benchmarks.speed batches"},
)


def run_part(args: argparse.Namespace, deadline: float, name: str, command: str) -> bool:
    """Run Python with the arguments in `command`, and return whether it passed."""
    start, path = time.monotonic(), args.out / f"{name}.log"
    with tempfile.TemporaryDirectory() as scratch, path.open("w") as log:
        words = [
            sys.executable,
            "-u",
            *(word.format(data=args.data.resolve(), scratch=scratch) for word in command.split()),
        ]
        try:
            status = subprocess.run(words, cwd=ROOT, stdout=log, stderr=log, timeout=deadline - start).returncode
        except subprocess.TimeoutExpired:
            status = "timeout"
    tail = "\n".join(path.read_text().splitlines()[-20:])
    print(f"## {name}: status {status}, in {time.monotonic() - start:.0f} s\n{tail}\n", flush=True)
    return status == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[name for stage in STAGES for name in stage], help="(default: all)")
    parser.add_argument("--data", type=Path, default=Path("../shared/datasets/aquarium"))
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device.")
    args.out.mkdir(parents=True, exist_ok=True)
    run, results = partial(run_part, args, time.monotonic() + TIMEOUT), []
    for stage in STAGES:
        parts = {name: command for name, command in stage.items() if name in (args.parts or stage)}
        with ThreadPoolExecutor() as pool:
            results += pool.map(run, parts, parts.values())
    raise SystemExit(not all(results))

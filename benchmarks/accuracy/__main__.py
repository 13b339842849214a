"""Train the norm methods at a batch of 16, and print a table of every finished trial.

    python -m benchmarks.accuracy [TASK] [METHOD@MINI_BATCH ...] [--seeds N] [--images N] [--simulate]

The trials are appended to the results file, so the same command resumes. Each runs on one thread.
"""

import argparse
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
from tabulate import tabulate

from cmbn.models.norm import METHODS

from .runner import run_trial
from .simulated_methods import SIMULATED_METHODS
from .trial import TASKS, Result, Trial, append_result, read_results

DEFAULT_METHODS = ["bn@16", "gn@16", *(f"{name}@1" for name in SIMULATED_METHODS)]  # GN has no mini-batch.


def select_engine(method: str, mini_batch: int, simulates: bool) -> str:
    is_simulated = method in SIMULATED_METHODS and mini_batch == 1 and (simulates or method not in METHODS)
    return "simulation" if is_simulated else "product"


def format_table(results: dict[Trial, Result]) -> str:
    groups = defaultdict(list)
    for trial, result in sorted(results.items()):
        groups[
            trial.task, trial.settings, trial.image_count, result.device, trial.method, trial.mini_batch, trial.engine
        ].append(result[:3])
    rows = []
    for key, values in groups.items():
        scores, losses, seconds = np.array(values).T
        spread = f"{scores.min():.3f} to {scores.max():.3f}" if len(values) > 1 else ""
        rows.append((*key, len(values), f"{scores.mean():.3f}", spread, f"{losses.mean():.3f}", round(seconds.mean())))
    headers = (
        "task",
        "settings",
        "images",
        "device",
        "method",
        "mini-batch",
        "engine",
        "seeds",
        "score",
        "range",
        "loss",
        "seconds",
    )
    return tabulate(rows, headers, "github", disable_numparse=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("task", nargs="?", choices=TASKS, help="without one, only the table is printed")
    add("methods", nargs="*", default=DEFAULT_METHODS, help="renorm and mabn are always simulated")
    add("--simulate", action="store_true", help="run mini-batch 1 at a whole batch's speed; see simulation.py")
    add("--seeds", type=int, default=3)
    add("--images", type=int, help="images to train on (default: the task's)")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="a detector's [net] or head keys")
    add("--cifar", type=Path, metavar="DIRECTORY", help="holds train/CLASS/ and test/CLASS/")
    add("--shared", type=Path, default=Path("../shared"), help="holds datasets/")
    add("--results", type=Path, default=Path("runs/accuracy.csv"))
    add("--jobs", type=int, default=1, help="trials at a time")
    add("--device", default="auto")
    args = parser.parse_args()
    if args.task == "cifar" and not args.cifar:
        parser.error("cifar needs --cifar DIRECTORY")
    pairs, finished = [each.split("@") for each in args.methods if args.task], read_results(args.results)
    image_count, settings = args.images or (args.task and TASKS[args.task].image_count), " ".join(args.set)
    trials = [
        Trial(args.task, name, int(size), select_engine(name, int(size), args.simulate), image_count, seed, settings)
        for seed in range(args.seeds)
        for name, size in pairs
    ]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = {pool.submit(run_trial, trial, args): trial for trial in trials if trial not in finished}
        for future in as_completed(futures):
            append_result(args.results, futures[future], future.result())
    print(format_table(read_results(args.results)))

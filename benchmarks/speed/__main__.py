"""Time cmbn and its baselines, on Linux.

    python -m benchmarks.speed [BENCHMARK ...] [--peers DIRECTORY]

For each implementation, prints the median time, its ratio to the first implementation's (with the range over the
rounds), and the peak memory.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

from cmbn.utils import cli
from cmbn.utils.devices import describe_device, select_device, select_precision
from cmbn.utils.errors import InputError

from . import baselines, commands, detection, features, scale, training
from .harness import BenchmarkContext, compare_implementations

BENCHMARKS = {  # The function that builds the cases, and the default round count.
    "training": (training.build_training_cases, 3),
    "methods": (training.build_methods_cases, 3),
    "convert": (training.build_convert_cases, 5),
    "loading": (training.build_loading_cases, 5),
    "augmentation": (features.build_augmentation_cases, 3),
    "heads": (features.build_loss_cases, 15),
    "recipe": (features.build_training_option_cases, 3),
    "scores": (features.build_coco_ap_cases, 1),
    "detection": (detection.build_detection_cases, 15),
    "batches": (detection.build_batch_cases, 3),
    "backends": (detection.build_backend_cases, 3),
    "startup": (commands.build_startup_cases, 9),
    "interfaces": (commands.build_interface_cases, 1),
    "darknet": (commands.build_darknet_cases, 1),
    "check": (scale.build_check_cases, 1),
}


def run_benchmarks(args: argparse.Namespace) -> int:
    """Run the benchmarks that the command-line `args` select, and print a table for each case."""
    if unknown := set(args.benchmarks) - BENCHMARKS.keys():
        raise InputError(f"{unknown.pop()}: unknown benchmark. Choose from {', '.join(BENCHMARKS)}.")
    device = select_device(args.device)
    precision = select_precision("auto", device)
    context = BenchmarkContext(
        device=str(device),
        alternate_precision="bf16" if precision == torch.float32 else "fp32",
        shared=args.shared.resolve(),
        baseline_directory=args.peers and baselines.install_baselines(args.peers.resolve()),
        trained=[(weights.resolve(), image.resolve()) for weights, image in args.trained],
    )
    print(f"{describe_device(device, precision)}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name in args.benchmarks or BENCHMARKS:
        build_cases, round_count = BENCHMARKS[name]
        print(f"\n## {name}: {build_cases.__doc__}")
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            for title, implementations in build_cases(context).items():
                if args.case in title:
                    selected = {key: value for key, value in implementations.items() if key not in args.without}
                    rows = compare_implementations(
                        selected, args.rounds or round_count, context.baseline_directory, args.profile
                    )
                    print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}", flush=True)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("benchmarks", nargs="*", metavar="BENCHMARK", help=f"{', '.join(BENCHMARKS)} (default: all)")
    add("--peers", type=Path, metavar="DIRECTORY", help="install the baseline packages here, and time them too")
    help_text = "time `detection` and `interfaces` with these Darknet weights, on this image; repeatable"
    add("--trained", nargs=2, type=Path, action="append", default=[], metavar=("WEIGHTS", "IMAGE"), help=help_text)
    add("--case", default="", metavar="TEXT", help="run only the cases whose title contains TEXT")
    add("--without", nargs="+", default=[], metavar="IMPLEMENTATION", help="skip these implementations")
    add("--rounds", type=cli.parse_count, help="timed runs per implementation")
    add("--shared", type=Path, default=Path("../shared"), help="the directory that contains datasets/ and darknet/")
    add("--device", default="auto")
    add("--profile", action="store_true", help="also print an operator profile of the first implementation")
    raise SystemExit(cli.run_command(parser, run_benchmarks, None))

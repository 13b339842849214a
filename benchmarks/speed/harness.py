"""Implementations are interleaved within each round, so that their time ratios hold on a noisy machine."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .runner import Job

ROOT = Path(__file__).parents[2]


class BenchmarkContext(NamedTuple):
    device: str
    alternate_precision: str  # the precision that is not the default on `device`
    shared: Path  # contains datasets/ and darknet/
    baseline_directory: Path | None  # where the baseline packages are installed
    trained: Sequence[tuple[Path, Path]] = ()  # Darknet weights, each with an image that it finds objects in


class Baseline(NamedTuple):
    """An implementation that imports the baseline packages."""

    make_job: Callable[[], Job]


Implementation = Callable[[], Job] | Baseline  # Builds its job in a separate process.
Cases = dict[str, Mapping[str, Implementation]]


class RunnerProcess:
    """A child process that builds the job of one implementation, and times it on request."""

    def __init__(self, implementation: Implementation, baseline_directory: Path | None, stack: ExitStack) -> None:
        paths = [str(ROOT), os.environ.get("PYTHONPATH")]
        if isinstance(implementation, Baseline):
            paths.insert(0, str(baseline_directory))
            implementation = implementation.make_job
        self.log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log, "bufsize": 0}
        command = [sys.executable, "-m", f"{__package__}.runner"]
        self.child = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        self.send_request(pickle.dumps(implementation))  # Concurrent warm-ups would contend in spinning thread pools.

    def send_request(self, request: bytes) -> Any:
        """Write `request` to the child, and return its reply."""
        self.child.stdin.write(request)
        try:
            return pickle.load(self.child.stdout)
        except EOFError:
            self.log.seek(0)
            hint = "\nThe process was killed, probably for lack of memory. Skip implementations with --without."
            raise SystemExit(self.log.read().decode()[-4000:] + hint * (self.child.wait() < 0)) from None


def compare_implementations(
    implementations: Mapping[str, Implementation], round_count: int, baseline_directory: Path | None, profile: bool
) -> list[dict[str, str]]:
    """Return a table row for each of `implementations`: median time over `round_count`, ratio and peak memory.

    Baselines are skipped without a `baseline_directory`. With `profile`, the first implementation's is printed.
    """
    names = [name for name, value in implementations.items() if baseline_directory or not isinstance(value, Baseline)]
    with ExitStack() as stack:
        processes = [RunnerProcess(implementations[name], baseline_directory, stack) for name in names]
        replies = [[process.send_request(b"\n") for process in processes] for _ in range(round_count)]
        if profile:
            print(processes[0].send_request(b"profile\n"))
    seconds, megabytes = np.array(replies).T
    return [
        {
            "": name,
            "ms": f"{1000 * np.median(times):,.{int(times.max() < 0.1)}f}",
            "ratio": f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})",
            "MB": f"{peaks.max():,.0f}",
        }
        for name, times, ratios, peaks in zip(names, seconds, seconds / seconds[0], megabytes, strict=True)
    ]

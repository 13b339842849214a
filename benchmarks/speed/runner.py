"""The process of one implementation. It imports only the standard library, so that cmbn adds nothing to a baseline."""

import os
import pickle
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

Job = Callable[[], object]


def make_command_job(*arguments: object, stdin: str = "", status: int = 0) -> Job:
    """Return a job that runs Python with `arguments` and `stdin`, and expects the exit `status`.

    Each run replaces `{}` in an argument with a unique id.
    """
    run_indices = count()

    def run_command() -> None:
        run_id = f"{os.getpid()}-{next(run_indices)}"
        command = [sys.executable, *(str(argument).replace("{}", run_id) for argument in arguments)]
        assert subprocess.run(command, input=stdin.encode()).returncode == status, command

    return run_command


def bind_subcommand(*arguments: object, **options: object) -> partial[Job]:
    """Return `make_command_job` bound to `cmbn` with `arguments`, and to `options`."""
    return partial(make_command_job, "-m", "cmbn", *arguments, **options)


def is_cuda_initialized() -> bool:
    """Return whether this process uses a GPU, without importing torch."""
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


def get_peak_megabytes() -> int:
    """Return the peak reserved GPU memory, or without a GPU the peak resident size of this process or a child."""
    if is_cuda_initialized():
        return sys.modules["torch"].cuda.max_memory_reserved() >> 20
    # This process's `ru_maxrss` starts at its parent's value.
    kilobytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return max(kilobytes, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) >> 10


def profile_job(job: Job) -> str:
    """Run `job`, and return the table of its 25 slowest operators."""
    import torch

    with torch.profiler.profile() as profiler:
        job()
    return profiler.key_averages().table(f"self_{'cuda' if is_cuda_initialized() else 'cpu'}_time_total", row_limit=25)


def time_job(job: Job) -> tuple[float, int]:
    """Run `job`, and return its seconds and the peak megabytes."""
    start = time.perf_counter()
    job()
    if is_cuda_initialized():
        sys.modules["torch"].cuda.synchronize()
    return time.perf_counter() - start, get_peak_megabytes()


def serve_requests() -> None:
    """Build the job that is pickled on standard input, then time or profile it for each further line."""
    replies = os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)
    job = pickle.load(sys.stdin.buffer)()
    pickle.dump(time_job(job), replies)  # warm-up
    for request in sys.stdin.buffer:
        pickle.dump(profile_job(job) if request.strip() else time_job(job), replies)


if __name__ == "__main__":
    serve_requests()

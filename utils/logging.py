"""Messages and progress go to standard error, which leaves standard output to results."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm

MESSAGE_LISTENERS: list[Callable[[str], None]] = []  # Each also receives the messages of `log_message`.


def is_main_process() -> bool:
    """Return False in every `torchrun` process except rank 0."""
    return os.environ.get("RANK", "0") == "0"


def log_message(message: str) -> None:
    if is_main_process():
        tqdm.write(message, file=sys.stderr)
        for listener in MESSAGE_LISTENERS:
            listener(message)


def print_result(result: str) -> None:
    """Print `result` without breaking a progress bar."""
    tqdm.write(result, file=sys.stdout)


def show_progress[T](items: Iterable[T], label: str, **options: Any) -> "tqdm[T]":
    """Wrap `items` in a tqdm bar with `label` and `options`. It appears only on a terminal, after one second."""
    return tqdm(
        items, label, disable=None if is_main_process() else True, delay=1, leave=False, dynamic_ncols=True, **options
    )


def format_duration(seconds: float) -> str:
    return tqdm.format_interval(seconds)

"""A run's log file: how it was started, with which versions, and every message."""

import platform
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import cv2
import numpy as np
import torch

from .... import __version__
from ....utils.logging import MESSAGE_LISTENERS, is_main_process

LOG_FILE_NAME = "train.log"


class RunLog:
    """Buffers messages until the run directory exists, and while its disk is full."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.pending_lines: list[str] = []

    def set_directory(self, directory: Path) -> None:
        self.path = directory / LOG_FILE_NAME if is_main_process() else None
        self.flush_lines()

    def append_message(self, message: str) -> None:
        self.pending_lines.append(f"{message}\n")
        self.flush_lines()

    def flush_lines(self) -> None:
        if self.path:
            with suppress(OSError):
                with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(self.pending_lines)
                self.pending_lines.clear()


@contextmanager
def open_run_log(function_name: str, arguments: Mapping[str, object]) -> Iterator[RunLog]:
    """Record the call of `function_name` with `arguments`, then every message, and the error that ends the block."""
    log = RunLog()
    versions = {"cmbn": __version__, "Python": platform.python_version(), "torch": torch.__version__}
    versions |= {"CUDA": torch.version.cuda or "none", "NumPy": np.__version__, "OpenCV": cv2.__version__}
    call = ", ".join(f"{name}={value!r}" for name, value in arguments.items() if value is not None)
    log.append_message(
        f"# Started: {datetime.now().astimezone().isoformat(timespec='seconds')}, in {Path.cwd()}\n"
        f"# Command: {shlex.join(sys.orig_argv)}\n"
        f"# Call: cmbn.{function_name}({call})\n"
        f"# Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}, {platform.platform()}"
    )
    MESSAGE_LISTENERS.append(log.append_message)
    try:
        yield log
    except Exception as error:
        log.append_message(f"{type(error).__name__}: {error}")
        raise
    finally:
        MESSAGE_LISTENERS.remove(log.append_message)

"""Exclusive access to a run's output directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ....utils.errors import InputError
from ....utils.files import iter_numbered_paths
from ..callbacks.run_log import LOG_FILE_NAME

LOCK_FILE_NAME = "run.lock"


@contextmanager
def lock_directory(directory: Path, file_name: str = LOCK_FILE_NAME) -> Iterator[None]:
    """Hold the lock `file_name` in `directory`. The operating system releases it if the process is killed."""
    try:
        lock = FileLock(directory / file_name).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{directory}: another run is writing to it. Stop that run, or wait for it to end.") from None
    with lock:
        yield


def check_output_directory(directory: Path) -> None:
    """Reject `directory` unless it is absent or empty, apart from the lock and the log of a run that saved nothing."""
    if directory.exists() and (
        not directory.is_dir() or any(path.name not in (LOCK_FILE_NAME, LOG_FILE_NAME) for path in directory.iterdir())
    ):
        hint = f", or resume with --resume {directory}" if (directory / "last.pt").is_file() else ""
        raise InputError(f"--out {directory}: the output directory is not empty. Pass a new directory{hint}.")


@contextmanager
def create_run_directory(out: Path | None, name: str) -> Iterator[Path]:
    """Create and lock `out`, or else the first unused one of `runs/<name>`, `runs/<name>-2` and so on."""
    directory = out or create_numbered_directory(Path("runs", name.replace(".", "-")))
    directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory):
        check_output_directory(directory)  # Another run may have used it since the arguments were validated.
        yield directory


def create_numbered_directory(path: Path) -> Path:
    """Create the first unused numbered variant of `path`. `mkdir` is atomic, so concurrent runs never share one."""
    path.parent.mkdir(exist_ok=True)
    candidates = iter_numbered_paths(path)
    while True:
        with suppress(FileExistsError):
            (directory := next(candidates)).mkdir()
            return directory
